"""Pushes this node to the hub, and catches up after the hub was away."""

import gzip
import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
from msgspec import structs

from gpuwatch.agent.hub_client import HubClient, HubError
from gpuwatch.agent.hub_overrides import HubOverrides
from gpuwatch.agent.latest import LatestSample
from gpuwatch.agent.spool import Spool, SpoolEntry
from gpuwatch.config.settings import CurrentSettings, Settings
from gpuwatch.model.batch import MAX_BATCH_BYTES, MAX_SPOOL_RECORDS, Batch, Sender, SpoolRecord
from gpuwatch.model.maintenance import Maintenance
from gpuwatch.server.status import Notices

log = logging.getLogger(__name__)

_MAX_RECORD_BYTES_PER_BATCH = MAX_BATCH_BYTES // 8
_MAX_RECORDS_PER_BATCH = MAX_SPOOL_RECORDS // 4  # one agent's backlog must not hold up the others
_CATCH_UP_PAUSE_SECONDS = (0.2, 1.5)
_MAX_RETRY_AFTER_SECONDS = 60
_BAD_BATCH_STATUSES = (400, 413, 500)  # a record in the batch may be the cause of these
_MAX_ATTEMPTS_PER_RECORD = 3  # a refusal may be a passing fault of the hub or of a proxy


class Uplink:
    def __init__(
        self,
        sender: Sender,
        settings: CurrentSettings,
        data_dir: Path,
        latest: LatestSample,
        notices: Notices,
        clock: Callable[[], float] = time.time,
        jitter: Callable[[float, float], float] = random.uniform,
        on_maintenance: Callable[[Sequence[Maintenance]], None] = lambda _: None,
    ) -> None:
        self._sender, self._settings, self._latest, self._notices = sender, settings, latest, notices
        self._clock, self._jitter, self._on_maintenance = clock, jitter, on_maintenance
        self._client = HubClient(settings.value)
        self.spool = Spool(data_dir / "spool", settings.value.agent.spool_size)
        self.overrides = HubOverrides(data_dir)
        self._problem: str | None = None
        self.connected = False
        self._failures = 0
        self._logged_status: int | None = None
        self._refusals: Counter[SpoolEntry] = Counter()
        self._one_at_a_time = 0  # for this many batches, to find a spool record that the hub cannot take
        self._urgent, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="uplink", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Tries one last push. What does not get through waits in the spool."""
        self._stopping.set()
        self._urgent.set()
        self._thread.join(1)

    def reconfigure(self, settings: Settings) -> None:
        self._client = HubClient(settings)
        self.spool.max_bytes = settings.agent.spool_size

    def send(self, spool_record: SpoolRecord) -> None:
        for part, urgent in (
            (SpoolRecord(changes=spool_record.changes), True),
            (structs.replace(spool_record, changes=()), False),
        ):
            if part != SpoolRecord():
                self.spool.add(msgspec.msgpack.encode(part), urgent)
        # A spool record with a post-mortem is what a Slurm epilog is about to ask the hub for.
        if spool_record.changes or spool_record.postmortems or spool_record.requests:
            self.wake()

    def wake(self) -> None:
        self._urgent.set()

    def push(self) -> float:
        """Sends one batch, and returns the seconds to wait before the next."""
        interval = float(self._settings.value.agent.push_interval)
        entries = self.spool.peek(1 if self._one_at_a_time else _MAX_RECORDS_PER_BATCH, _MAX_RECORD_BYTES_PER_BATCH)
        try:
            stored = self._offer(entries)
        except HubError as error:
            self._set_problem(str(error), error.status)
            self._failures += 1
            # The back-off stays under about one push interval, or a restarted hub would count this node as down.
            back_off = min(2 ** min(self._failures, 10) / 2, interval) * self._jitter(0.5, 1.2)
            return max(back_off, min(error.retry_after, _MAX_RETRY_AFTER_SECONDS) * self._jitter(1, 1.5))
        self._failures = 0
        self._set_problem(None if stored else "it cannot write to its disk, so this node keeps its history", 200)
        if stored and len(self.spool) > 1:
            return min(self._jitter(*_CATCH_UP_PAUSE_SECONDS), interval)
        return interval * self._jitter(0.9, 1)

    def _offer(self, entries: dict[SpoolEntry, bytes]) -> bool:
        """Returns whether the hub has dealt with the entries."""
        self._one_at_a_time = max(self._one_at_a_time - 1, 0)
        try:
            receipt = self._client.post(self._encode(entries))
        except HubError as error:
            if error.status not in _BAD_BATCH_STATUSES or not entries:
                raise
            # The records are at fault only if the hub takes a batch without them. Otherwise this raises again.
            self._client.post(self._encode({}))
            if len(entries) > 1:
                self._one_at_a_time = len(entries)
            else:
                self._count_refusal(next(iter(entries)), error)
            return True
        self._on_maintenance(receipt.maintenance)
        self.overrides.take(receipt.overrides)
        self._latest.cluster_gpu_sizes = receipt.gpu_sizes
        if receipt.stored:
            self._refusals.clear()
            for reason in receipt.refused:
                log.warning("the hub refused a spool record: %s", reason)
            self.spool.dropped += len(receipt.refused)
            for entry in entries:
                self.spool.remove(entry)
        return receipt.stored

    def _count_refusal(self, entry: SpoolEntry, error: HubError) -> None:
        self._refusals[entry] += 1
        if self._refusals[entry] < _MAX_ATTEMPTS_PER_RECORD:
            self._one_at_a_time += 1
            return
        log.warning("dropped a spool record that the hub cannot take: %s", error)
        del self._refusals[entry]
        self.spool.remove(entry, delivered=False)

    def _encode(self, entries: dict[SpoolEntry, bytes]) -> bytes:
        live = self._latest.get()
        # With changes still in the spool, the hub would make up for them with the wrong times.
        is_complete = live and self.spool.urgent_count <= sum(entry.urgent for entry in entries)
        batch = Batch(
            sender=structs.replace(self._sender, push_interval=float(self._settings.value.agent.push_interval)),
            sent_at=self._clock(),
            report=live.report if live and not self._latest.is_stale() else None,
            firing=tuple(live.firing) if live and is_complete else None,
            spool_records=tuple(map(msgspec.Raw, entries.values())),
        )
        return gzip.compress(msgspec.msgpack.encode(batch), compresslevel=3, mtime=0)

    def _set_problem(self, problem: str | None, status: int | None) -> None:
        """Logs a problem when it begins or its status changes, as when a hub comes back and refuses the token."""
        if problem and (not self._problem or status != self._logged_status):
            log.warning("cannot push to the hub: %s", problem)
        elif not problem and (self._problem or not self.connected):
            log.info("pushing to the hub")
        self._problem, self.connected, self._logged_status = problem, status == 200, status
        if problem:
            self._notices["hub"] = f"This node cannot push to its hub: {problem}"
        else:
            self._notices.pop("hub", None)

    def _run(self) -> None:
        self._urgent.wait(self._settings.value.agent.push_interval)  # for the first sample
        while True:
            self._urgent.clear()
            is_last, pause = self._stopping.is_set(), 10.0
            try:
                pause = self.push()
            except Exception:
                log.exception("a push failed unexpectedly, and will be tried again")
            if is_last:
                return
            # An alert cuts the wait short, unless the hub is away or has asked for a pause.
            (self._stopping if self._failures else self._urgent).wait(pause)
