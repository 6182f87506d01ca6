"""A silence's GPUs and jobs as people know them, in place of the UUIDs and internal ids that it matches."""

import re
from contextlib import suppress
from functools import cached_property, lru_cache

from gpuwatch.alerts.search import Search
from gpuwatch.alerts.silences import Silence
from gpuwatch.cards.registry import CardRegistry
from gpuwatch.errors import StorageError
from gpuwatch.model.cards import Card
from gpuwatch.model.finding import Alert
from gpuwatch.model.job import Job
from gpuwatch.notify.manager import AlertManager
from gpuwatch.patterns import node_matches, split_terms
from gpuwatch.store.history import History
from gpuwatch.store.user_jobs import find_job

# The first eight digits of a UUID are enough to tell a node's GPUs apart.
_UUID = re.compile(r"(?i)(gpu|mig)-([0-9a-f]{8})-[0-9a-f-]+")
_ESCAPED = re.compile(r"\[([*?\[,])\]")  # as `patterns.escape` writes it


class SilenceLabels:
    """Serves one request. It looks in the records of cards, jobs and alerts, which outlast the GPU and the job."""

    def __init__(self, alerts: AlertManager, cards: CardRegistry, history: History) -> None:
        self._alerts, self._registry, self._history = alerts, cards, history

    def gpu(self, silence: Silence) -> str | None:
        return silence.gpu and ",".join(self._gpu(term, silence) for term in split_terms(silence.gpu))

    def job(self, silence: Silence) -> str | None:
        return silence.job and ",".join(self._job(_ESCAPED.sub(r"\1", term)) for term in split_terms(silence.job))

    @cached_property
    def _cards(self) -> dict[str, Card]:
        return {card.uuid.lower(): card for card in self._registry.cards()}

    @cached_property
    def _firing_by_uuid(self) -> dict[str, Alert]:
        firing = self._alerts.firing()
        return {uuid.lower(): alert for alert in firing for uuid in (*alert.gpu_uuids, alert.mig_uuid) if uuid}

    @cached_property
    def _firing_jobs(self) -> dict[str, Job]:
        return {alert.job.id: alert.job for alert in self._alerts.firing() if alert.job}

    def _gpu(self, term: str, silence: Silence) -> str:
        uuid = _UUID.fullmatch(term)
        place = self._place(term.lower(), silence) if term.lower().startswith(("gpu-", "mig-")) else None
        if place is None:
            return f"{uuid[1]}-{uuid[2]}" if uuid else re.sub(r"^\[([0-9,-]+)\]$", r"\1", term)
        node, index = place
        label = str(index) if node.lower() == (silence.node or "").lower() else f"{index} of {node}"
        return f"{label} (MIG instance {uuid[2] if uuid else term[4:]})" if term.lower().startswith("mig-") else label

    def _place(self, uuid: str, silence: Silence) -> tuple[str, int] | None:
        if card := self._cards.get(uuid):
            # A card that has been moved keeps the index that it had on the silence's node.
            there = [place for place in card.locations if node_matches(place.node, silence.node or "*")]
            latest = (there or card.locations)[-1]
            return latest.node, latest.gpu
        alert = self._firing_by_uuid.get(uuid)
        if not alert and silence.created_at and _UUID.fullmatch(uuid):
            alert = _past_alert(self._alerts, uuid, silence.created_at)
        if not (alert and alert.gpus):
            return None
        indices = dict(zip(map(str.lower, alert.gpu_uuids), alert.gpus, strict=False))
        return alert.node, indices.get(uuid, alert.gpus[0])

    def _job(self, term: str) -> str:
        job = self._firing_jobs.get(term) or self._recorded_job(term)
        if job is None or job.pod:  # a pod's id is its namespace and name
            return term
        name = job.name or job.container or job.program
        if job.kind == "slurm":
            return f"{job.array_id or job.id} ({name})" if name else job.array_id or job.id
        return name or term

    def _recorded_job(self, job_id: str) -> Job | None:
        with suppress(StorageError), self._history.database.reading() as db:
            return next((row.job for row in reversed(find_job(db, job_id)) if row.job.id == job_id), None)
        return None


@lru_cache(maxsize=1024)
def _past_alert(alerts: AlertManager, uuid: str, time: float) -> Alert | None:
    """Only the alert that was silenced says where a MIG instance was. The search scans, so it is cached."""
    found = alerts.search(Search(gpu=uuid, since=time, until=time), "resolved", limit=1).alerts
    return found[0] if found else None
