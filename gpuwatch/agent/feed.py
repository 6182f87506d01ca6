"""Publishes each step of a node's pipeline to the pages, the alert manager, history, the cards' records and the hub."""

import logging
from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from gpuwatch.cards.registry import CardRegistry
from gpuwatch.cards.updates import xid_events
from gpuwatch.model.batch import SpoolRecord
from gpuwatch.model.cards import XidEvent
from gpuwatch.model.history import Rollup
from gpuwatch.model.postmortem import PostMortemRecord
from gpuwatch.notify.manager import AlertManager
from gpuwatch.pipeline.node import Step
from gpuwatch.rollups import RollupBuilder
from gpuwatch.server.cluster import Cluster, LiveNode
from gpuwatch.store.history import History

log = logging.getLogger(__name__)

_ROLLUP_SECONDS = 10
# While the disk is full, up to half an hour of history waits in memory.
_MAX_WAITING_ROLLUPS, _MAX_WAITING_POSTMORTEMS = 180, 8
_USAGE_PARTS = ("held", "used", "idle", "stalled", "stray")
# Each Kubernetes Job has a name of its own, so a workload's counters end once it has held no GPU for this long.
_KEEP_WORKLOAD_SECONDS = 3600


class UsageOwner(NamedTuple):
    user: str | None
    namespace: str | None
    workload: str | None


class Feed:
    def __init__(
        self,
        alerts: AlertManager,
        history: History,
        cards: CardRegistry,
        cluster: Cluster,
        push_interval: float,
        forward: Callable[[SpoolRecord], None] | None = None,
    ) -> None:
        self._alerts, self._history, self._cluster, self._forward = alerts, history, cluster, forward
        self._cards = cards
        self._unsent_xids: list[XidEvent] = []  # they go with the next spool record
        self._rollup_builder = RollupBuilder(min(_ROLLUP_SECONDS, push_interval))
        self._rollups: deque[Rollup] = deque(maxlen=_MAX_WAITING_ROLLUPS)
        self._postmortems: deque[PostMortemRecord] = deque(maxlen=_MAX_WAITING_POSTMORTEMS)
        # These counters run from the agent's start, and are exported in /metrics.
        self.xids: Counter[tuple[str, int]] = Counter()  # by UUID and code
        self.last_xids: dict[str, int] = {}
        self.milliseconds: Counter[tuple[UsageOwner, str]] = Counter()  # by owner and one of _USAGE_PARTS
        self._workloads_last_seen: dict[UsageOwner, float] = {}

    def publish(self, step: Step) -> None:
        report = step.report
        self._cluster.put(LiveNode(report.node, report, step.firing, report.time))
        self._alerts.update(report.node, step.changes, step.firing)
        self._alerts.queue_failure_notices([record.postmortem for record in step.postmortems])
        xids = list(xid_events(report))
        self._unsent_xids += xids
        self._cards.observe(report)
        self._cards.update(report.node, report.time, step.changes, step.firing, xids)
        for gpu in report.gpus:
            for code in gpu.xids:
                self.xids[gpu.uuid, code] += 1
                self.last_xids[gpu.uuid] = code
        rollup = self._rollup_builder.add(report, step.firing)
        rollups = (rollup,) if rollup else ()
        if rollups or step.changes or step.postmortems:
            self._keep(SpoolRecord(changes=tuple(step.changes), rollups=rollups, postmortems=tuple(step.postmortems)))

    def flush(self) -> None:
        if rollup := self._rollup_builder.flush():
            self._keep(SpoolRecord(rollups=(rollup,)))

    def _keep(self, spool_record: SpoolRecord) -> None:
        if self._forward:
            self._forward(structs.replace(spool_record, xids=tuple(self._unsent_xids)))
        self._unsent_xids.clear()
        for rollup in spool_record.rollups:
            self._count_usage(rollup)
        self._rollups += spool_record.rollups
        self._postmortems += spool_record.postmortems
        history = self._history
        while self._rollups and _is_done(lambda: history.add([self._rollups[0]])):
            self._rollups.popleft()
        while self._postmortems and _is_done(lambda: history.add_postmortem(self._postmortems[0])):
            self._postmortems.popleft()

    def _count_usage(self, rollup: Rollup) -> None:
        for usage in rollup.usage:
            user, job = rollup.user_jobs[usage.user_job].user, rollup.user_jobs[usage.user_job].job
            owner = UsageOwner(user or None, job.namespace if job else None, job.workload if job else None)
            for part in _USAGE_PARTS:
                self.milliseconds[owner, part] += getattr(usage, part)
            if owner.workload:
                self._workloads_last_seen[owner] = rollup.end
        for owner, last_seen in list(self._workloads_last_seen.items()):
            if rollup.end - last_seen > _KEEP_WORKLOAD_SECONDS:
                del self._workloads_last_seen[owner]
                for part in _USAGE_PARTS:
                    del self.milliseconds[owner, part]


def _is_done(write: Callable[[], bool]) -> bool:
    """A record that history refuses as malformed counts as done, so that it does not block the rest."""
    try:
        return write()
    except ValueError as error:
        log.warning("history refused a record: %s", error)
        return True
