"""Pushes this node to the hub, and catches up after the hub was away."""

import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
from msgspec import structs

from gpuwatch.agent.batches import SIZE_LIMITS, BatchBuilder, CurrentState
from gpuwatch.agent.hub_client import HubClient, HubError
from gpuwatch.agent.hub_overrides import HubOverrides
from gpuwatch.agent.latest import LatestSample
from gpuwatch.agent.spool import Spool, SpoolEntry
from gpuwatch.agent.spool_records import divided, refused_for_their_date, renamed, smaller_records, sorts_in
from gpuwatch.config.settings import CurrentSettings, Settings
from gpuwatch.model.batch import MAX_BATCH_BYTES, MAX_SPOOL_RECORDS, Receipt, Sender, SpoolRecord
from gpuwatch.model.maintenance import Maintenance
from gpuwatch.server.status import DaemonNotices

log = logging.getLogger(__name__)

_MAX_RECORD_BYTES_PER_BATCH = MAX_BATCH_BYTES // 8
_MAX_RECORDS_PER_BATCH = MAX_SPOOL_RECORDS // 4  # one agent's backlog must not hold up the others
_CATCH_UP_PAUSE_SECONDS = (0.2, 1.5)
_MAX_RETRY_AFTER_SECONDS = 60
_TOO_LARGE = 413
_HUB_FAILED = 500
_BAD_BATCH_STATUSES = (400, _TOO_LARGE, _HUB_FAILED)  # something in the batch may be the cause of these
# A proxy may hang up on a large body before its 413 can be read, and on a slow link such a body times out.
_CUT_OFF_STATUSES = (None, 408)
_MIN_LARGE_BATCH_BYTES = 64 << 10
# After one of these the next push has no spool records, since a busy hub may have room for the alerts and no more.
_BUSY_STATUSES = (429, 502, 503, 504)
_PUSHES_BEFORE_RETRYING_FULL_SIZE = 30  # since the proxy's limit may have been raised, or the node become less busy
_MAX_ATTEMPTS_PER_RECORD = 3  # a refusal may be a passing fault of the hub or of a proxy
_TRIMMED_NOTICE = (
    "This node's pushes are too large for the hub or a proxy before it, so the hub is not shown every process and"
    " detail. Its GPUs and its most important alerts still get through."
)
_CLOCK_NOTICE = (
    "The hub's clock differs by days from the dates of some of this node's history, which waits in the spool until the"
    " hub can take it. Check both clocks with `timedatectl`."
)
_FAILURE_NOTICE = "The hub fails on some of this node's history, which waits in the spool. The hub's log has the error."


class Uplink:
    def __init__(
        self,
        sender: Sender,
        settings: CurrentSettings,
        data_dir: Path,
        latest: LatestSample,
        notices: DaemonNotices,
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
        self._last_status: int | None = None
        self._refusals: Counter[SpoolEntry] = Counter()
        self._failed: set[SpoolEntry] = set()  # the records that were deferred because the hub failed on them
        self._stored_since_failure: set[frozenset[str]] = set()  # the sorts in each record that it has stored since
        self._one_at_a_time = 0  # for this many batches, to find a spool record that the hub cannot take
        self._batches = BatchBuilder(latest, clock)
        self._size_level = 0  # a position in SIZE_LIMITS
        self._pushes_at_size_level = 0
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
        self._batches.note_changes(spool_record.changes)
        for part in divided(spool_record):
            self._add_to_spool(part)
        # A spool record with a post-mortem is what a Slurm epilog is about to ask the hub for.
        if spool_record.changes or spool_record.postmortems or spool_record.requests:
            self.wake()

    def wake(self) -> None:
        self._urgent.set()

    def push(self) -> float:
        """Sends one batch, and returns the seconds to wait before the next."""
        interval = float(self._settings.value.agent.push_interval)
        max_records = 0 if self._last_status in _BUSY_STATUSES else 1 if self._one_at_a_time else _MAX_RECORDS_PER_BATCH
        entries = self.spool.peek(max_records, _MAX_RECORD_BYTES_PER_BATCH)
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
        self._failed = {entry for entry in self._failed if entry in self.spool}
        self._set_notice("hub_failure", _FAILURE_NOTICE if self._failed else None)
        self._set_notice("hub_clock", _CLOCK_NOTICE if self.spool.deferred_count > len(self._failed) else None)
        is_spool_readable = bool(entries) or not max_records
        if stored and is_spool_readable and len(self.spool) - self.spool.deferred_count > 1:
            return min(self._jitter(*_CATCH_UP_PAUSE_SECONDS), interval)
        return interval * self._jitter(0.9, 1)

    def _offer(self, entries: dict[SpoolEntry, bytes]) -> bool:
        """Returns whether the hub has dealt with the entries."""
        self._one_at_a_time = max(self._one_at_a_time - 1, 0)
        self._pushes_at_size_level += 1
        if self._pushes_at_size_level > _PUSHES_BEFORE_RETRYING_FULL_SIZE:
            self._set_size_level(0)
        node, is_old = self._sender.node, self.spool.is_from_earlier_run
        contents = [renamed(content, node) if is_old(entry) else content for entry, content in entries.items()]
        state = self._batches.current_state(SIZE_LIMITS[self._size_level])
        body = self._encode(state, contents)
        try:
            receipt = self._post(state, body)
        except HubError as error:
            if not _may_be_caused_by(body, error):
                raise
            return self._recover(entries, error)
        if not receipt.stored and not receipt.deferred:
            return False
        deferred, reasons = set(receipt.deferred), list(receipt.refused)
        if receipt.version == "0.1.0" and not deferred:  # that release refuses what later ones defer
            deferred, reasons = refused_for_their_date(contents, reasons)
        self._refusals.clear()
        for reason in reasons:
            log.warning("the hub refused a spool record: %s", reason)
            self.spool.dropped += 1
        for position, entry in enumerate(entries):
            if position in deferred:
                self.spool.defer(entry)
            else:
                self.spool.remove(entry)
        if self._failed:
            self._stored_since_failure |= {sorts_in(entries[entry]) for entry in entries if entry not in self.spool}
        return True

    def _recover(self, entries: dict[SpoolEntry, bytes], error: HubError) -> bool:
        """After a refused batch, gets the alerts and the report through alone, and then deals with the cause."""
        level, receipt = self._post_alone(error)
        if level != self._size_level:  # the report or the alerts were at fault, and not the records
            self._set_size_level(level)
        elif len(entries) > 1:
            self._one_at_a_time = len(entries)
        elif entries:
            ((entry, content),) = entries.items()
            self._handle_refused_record(entry, content, error)
        return receipt.stored

    def _post_alone(self, error: HubError) -> tuple[int, Receipt]:
        """Tries ever smaller batches with no records. Returns the size level and the receipt of the one taken."""
        refused: CurrentState | None = None
        for level in range(self._size_level, len(SIZE_LIMITS)):
            state = self._batches.current_state(SIZE_LIMITS[level])
            if state == refused:
                continue
            body = self._encode(state)
            try:
                return level, self._post(state, body)
            except HubError as again:
                if not _may_be_caused_by(body, again):
                    raise
                refused, error = state, again
        raise error

    def _handle_refused_record(self, entry: SpoolEntry, content: bytes, error: HubError) -> None:
        self._refusals[entry] += 1
        if self._refusals[entry] < _MAX_ATTEMPTS_PER_RECORD:
            self._one_at_a_time += 1
            return
        del self._refusals[entry]
        stored, self._stored_since_failure = self._stored_since_failure, set()
        # The fault may be the hub's, unless the record fails again after one of the same sort has been stored.
        is_to_blame = entry in self._failed and any(map(sorts_in(content).issubset, stored))
        is_about_size = error.status in (_TOO_LARGE, *_CUT_OFF_STATUSES)
        if is_about_size and (smaller := smaller_records(renamed(content, self._sender.node))):
            for part in smaller:
                self._add_to_spool(part)
            self.spool.remove(entry)
        elif is_about_size and self._size_level + 1 < len(SIZE_LIMITS):
            self._set_size_level(self._size_level + 1)  # the record may fit beside a smaller report
        elif error.status == _HUB_FAILED and not is_to_blame:
            self._failed.add(entry)
            self.spool.defer(entry)
        elif error.status in _BAD_BATCH_STATUSES:  # otherwise nobody has said that the record is bad
            log.warning("dropped a spool record that the hub cannot take: %s", error)
            self.spool.remove(entry, delivered=False)
            self._set_size_level(0)

    def _add_to_spool(self, record: SpoolRecord) -> None:
        self.spool.add(msgspec.msgpack.encode(record), urgent=bool(record.changes))

    def _set_size_level(self, level: int) -> None:
        self._size_level, self._pushes_at_size_level = level, 0

    def _encode(self, state: CurrentState, contents: Sequence[bytes] = ()) -> bytes:
        sender = structs.replace(self._sender, push_interval=float(self._settings.value.agent.push_interval))
        return self._batches.encode(sender, state, contents)

    def _post(self, state: CurrentState, body: bytes) -> Receipt:
        receipt = self._client.post(body)
        self._batches.note_received(state)
        self._set_notice("hub_size", _TRIMMED_NOTICE if state.is_trimmed else None)
        self._on_maintenance(receipt.maintenance)
        self.overrides.take(receipt.overrides)
        self._latest.cluster_gpu_sizes = receipt.gpu_sizes
        return receipt

    def _set_notice(self, key: str, notice: str | None) -> None:
        if not notice:
            self._notices.pop(key, None)
        elif key not in self._notices:
            log.warning("%s", notice)
            self._notices[key] = notice

    def _set_problem(self, problem: str | None, status: int | None) -> None:
        """Logs a problem when it begins or its status changes, as when a hub comes back and refuses the token."""
        if problem and (not self._problem or status != self._last_status):
            log.warning("cannot push to the hub: %s", problem)
        elif not problem and (self._problem or not self.connected):
            log.info("pushing to the hub")
        self._problem, self.connected, self._last_status = problem, status == 200, status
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


def _may_be_caused_by(body: bytes, error: HubError) -> bool:
    if error.status in _CUT_OFF_STATUSES:
        return len(body) >= _MIN_LARGE_BATCH_BYTES
    return error.status in _BAD_BATCH_STATUSES
