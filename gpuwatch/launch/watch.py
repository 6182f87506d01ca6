"""Watches the command on its GPUs, through the agent's own pipeline."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from gpuwatch.collect.sampler import Sampler
from gpuwatch.config.settings import Settings
from gpuwatch.launch.grants import Leasable
from gpuwatch.launch.short_lived import ShortLivedFindings
from gpuwatch.model.finding import SEVERITY_RANK, Finding
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.gpu_processes import ancestors_of
from gpuwatch.pipeline.node import Pipeline

log = logging.getLogger(__name__)

# Samples are frequent at first, so that a short command is seen at all. After these they come at `agent.interval`.
_EARLY_INTERVALS = ((10, 0.2), (60, 0.5))  # (until this many seconds, seconds between samples)
# With --fail-on, samples stay frequent, so that what a test does late in a long run is not missed.
_MAX_GUARD_INTERVAL_SECONDS = 0.5
_LAST_SAMPLE_TIMEOUT_SECONDS = 5
_MAX_REMEMBERED_PIDS = 4096


class TimeAverage(Struct):
    """Weighs each sample by the time since the one before, because the early samples are more frequent."""

    weighted_sum: float = 0
    seconds: float = 0


class Observations(Struct):
    last_active: Snapshot  # the last in which the command was on a GPU, or else the one from before its start
    latest: Snapshot
    pids: dict[int, None] = {}  # in the order in which they were last seen
    peaks: dict[str, int] = {}  # bytes, by the UUID of a GPU or MIG instance
    utilization: dict[str, TimeAverage] = {}  # percent, by the UUID of each whole GPU that it was given
    findings: dict[tuple[str, tuple[str, ...]], Finding] = {}
    gpus_readable: bool = False  # the latest sample showed the processes on all of the command's GPUs
    watch_failed: bool = False


class RunMonitor:
    def __init__(
        self, sampler: Sampler, settings: Settings, slots: Sequence[Leasable], snapshot: Snapshot, *, guarding: bool
    ) -> None:
        self._sampler = sampler
        self._leased = {slot.uuid for slot in slots}
        self._gpu_uuids = {slot.gpu.uuid for slot in slots}
        self._max_interval = _MAX_GUARD_INTERVAL_SECONDS if guarding else settings.agent.interval
        self._pipeline = Pipeline(settings.agent.node_name, settings)
        self._short_lived = ShortLivedFindings(settings)
        self._pids_before_start = {a.pid for gpu in snapshot.gpus for a in gpu.allocations or ()}
        self._seen = Observations(snapshot, snapshot)
        self._sampled_at = time.monotonic()
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)

    def start(self, pid: int) -> None:
        self._seen.pids[pid], self._sampled_at = None, time.monotonic()
        self._thread.start()

    def finish(self) -> Observations:
        """Takes one more sample first, which shows any Xid that killed the command, and what it left on the card."""
        self._stopping.set()
        if self._thread.ident is not None:  # it cannot start if the command has used up the user's threads
            self._thread.join(_LAST_SAMPLE_TIMEOUT_SECONDS)
        # The lock is never released, so that a late sample cannot change what is returned.
        if not self._lock.acquire(timeout=_LAST_SAMPLE_TIMEOUT_SECONDS):
            raise TimeoutError("the thread that watches the GPUs is stuck")
        for finding in self._short_lived.findings():
            self._record_finding(finding)
        return self._seen

    def _run(self) -> None:
        started, is_last = time.monotonic(), False
        try:
            while not is_last:
                is_last = self._stopping.is_set()
                snapshot = self._sampler.sample()
                with self._lock:
                    self._record_sample(snapshot)
                    if not self._stopping.is_set():  # a sample from after the end says nothing of the command's work
                        self._record_utilization(snapshot)
                elapsed = time.monotonic() - started
                early = [interval for until, interval in _EARLY_INTERVALS if elapsed < until]
                self._stopping.wait(min([*early, self._max_interval]))
        except Exception:
            self._seen.watch_failed = True
            log.exception("watching the GPUs failed; the command goes on")

    def _record_sample(self, snapshot: Snapshot) -> None:
        seen, ours = self._seen, self._our_pids(snapshot)
        seen.latest = snapshot
        readable = {gpu.uuid for gpu in snapshot.gpus if gpu.allocations is not None}
        seen.gpus_readable = readable >= self._gpu_uuids
        if ours:
            seen.last_active = snapshot
            gone = [pid for pid in seen.pids if pid not in ours]
            seen.pids = dict.fromkeys([*gone, *ours][-_MAX_REMEMBERED_PIDS:])
        for uuid, size in self._memory(snapshot, ours).items():
            seen.peaks[uuid] = max(size, seen.peaks.get(uuid, 0))
        for finding in self._pipeline.step(snapshot).firing:
            self._record_finding(finding)
        self._short_lived.observe(snapshot, ours)

    def _record_utilization(self, snapshot: Snapshot) -> None:
        """A MIG instance is left out, since a card's utilization is not one instance's."""
        previous, self._sampled_at = self._sampled_at, time.monotonic()
        for gpu in snapshot.gpus:
            if gpu.uuid in self._leased and gpu.utilization is not None and 0 <= gpu.utilization <= 100:
                average = self._seen.utilization.setdefault(gpu.uuid, TimeAverage())
                average.weighted_sum += gpu.utilization * (self._sampled_at - previous)
                average.seconds += self._sampled_at - previous

    def _record_finding(self, finding: Finding) -> None:
        """Keeps the most severe finding of each kind on each GPU, if it concerns the command."""
        if finding.pids:
            is_ours = not self._seen.pids.keys().isdisjoint(finding.pids)
        else:
            is_ours = bool(self._gpu_uuids.intersection(finding.gpu_uuids)) or finding.kind == "driver_mismatch"
        key = finding.kind, finding.gpu_uuids
        known = self._seen.findings.get(key)
        if is_ours and (not known or SEVERITY_RANK[finding.severity] >= SEVERITY_RANK[known.severity]):
            self._seen.findings[key] = finding

    def _our_pids(self, snapshot: Snapshot) -> set[int]:
        processes = {process.pid: process for process in snapshot.processes}
        ours = set()
        for gpu in snapshot.gpus:
            for allocation in gpu.allocations or ():
                if process := processes.get(allocation.pid):
                    if any(one.ppid == os.getpid() for one in (process, *ancestors_of(process, processes))):
                        ours.add(allocation.pid)
                # In a container NVML may give the host's pids. A newcomer on a leased GPU is then taken for ours.
                elif snapshot.hidden_by.pid_namespace and (allocation.mig_uuid or gpu.uuid) in self._leased:
                    ours |= {allocation.pid} - self._pids_before_start
        return ours

    def _memory(self, snapshot: Snapshot, ours: set[int]) -> dict[str, int]:
        used: Counter[str] = Counter()
        for gpu in snapshot.gpus:
            for allocation in gpu.allocations or ():
                if allocation.pid in ours and allocation.memory_used is not None:
                    used[allocation.mig_uuid or gpu.uuid] += allocation.memory_used
        return used
