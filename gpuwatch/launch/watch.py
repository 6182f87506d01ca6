"""Watches the command on its GPUs, through the agent's own pipeline."""

import logging
import os
import threading
import time
from collections.abc import Sequence

from msgspec import Struct

from gpuwatch.collect.sampler import Sampler
from gpuwatch.config.settings import Settings
from gpuwatch.launch.grants import Slot
from gpuwatch.launch.quick_look import QuickLook
from gpuwatch.model.finding import SEVERITY_RANK, Finding
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.tenants import ancestors_of
from gpuwatch.pipeline.node import Pipeline

log = logging.getLogger(__name__)

# Often at first, so that a short command is seen at all, and then no more often than the agent looks.
_PACE = ((10, 0.2), (60, 0.5))  # (until this many seconds, seconds between samples)
_GUARD_INTERVAL = 0.5  # a CI guard must not miss what a test does late in a long run
_LAST_SAMPLE_SECONDS = 5
_MAX_REMEMBERED = 4096  # pids


class Seen(Struct):
    before: Snapshot  # the last in which the command was on a GPU, or else the one from before its start
    latest: Snapshot
    pids: dict[int, None] = {}  # in the order in which they were last seen
    peaks: dict[str, int] = {}  # bytes, by the UUID of a GPU or MIG instance
    findings: dict[tuple[str, tuple[str, ...]], Finding] = {}
    could_see: bool = False  # the latest sample showed the processes on all of the command's GPUs
    broke_down: bool = False


class Watch:
    def __init__(
        self, sampler: Sampler, settings: Settings, slots: Sequence[Slot], snapshot: Snapshot, *, guarding: bool
    ) -> None:
        self._sampler = sampler
        self._slots = slots
        self._gpu_uuids = {slot.gpu.uuid for slot in slots}
        self._slowest = _GUARD_INTERVAL if guarding else settings.agent.interval
        self._pipeline = Pipeline(settings.agent.node_name, settings)
        self._quick_look = QuickLook(settings.agent.node_name, settings)
        self._there_before = {a.pid for gpu in snapshot.gpus for a in gpu.allocations or ()}
        self._seen = Seen(snapshot, snapshot)
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)

    def start(self, pid: int) -> None:
        self._seen.pids[pid] = None
        self._thread.start()

    def finish(self) -> Seen:
        """After one more sample, which shows the Xid that killed the command, and what it left on the card."""
        self._stopping.set()
        self._thread.join(_LAST_SAMPLE_SECONDS)
        self._lock.acquire()  # for good: a sample that comes too late is not taken in
        for finding in self._quick_look.findings():
            self._note(finding)
        return self._seen

    def _run(self) -> None:
        started, is_last = time.monotonic(), False
        try:
            while not is_last:
                is_last = self._stopping.is_set()
                snapshot = self._sampler.sample()
                with self._lock:
                    self._take_in(snapshot)
                pace = next((pause for until, pause in _PACE if time.monotonic() - started < until), self._slowest)
                self._stopping.wait(min(pace, self._slowest))
        except Exception:
            self._seen.broke_down = True
            log.exception("watching the GPUs failed; the command goes on")

    def _take_in(self, snapshot: Snapshot) -> None:
        seen, ours = self._seen, self._our_pids(snapshot)
        seen.latest = snapshot
        readable = {gpu.uuid for gpu in snapshot.gpus if gpu.allocations is not None}
        seen.could_see = readable >= self._gpu_uuids
        if ours:
            seen.before = snapshot
            seen.pids = dict.fromkeys([*(pid for pid in seen.pids if pid not in ours), *ours][-_MAX_REMEMBERED:])
        for uuid, size in self._memory(snapshot, ours).items():
            seen.peaks[uuid] = max(size, seen.peaks.get(uuid, 0))
        for finding in self._pipeline.step(snapshot).firing:
            self._note(finding)
        self._quick_look.observe(snapshot, ours)

    def _note(self, finding: Finding) -> None:
        """Each kind of finding on each GPU is kept as it was at its worst."""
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
        leased = {slot.uuid for slot in self._slots}
        ours = set()
        for gpu in snapshot.gpus:
            for allocation in gpu.allocations or ():
                if process := processes.get(allocation.pid):
                    if any(one.ppid == os.getpid() for one in (process, *ancestors_of(process, processes))):
                        ours.add(allocation.pid)
                # In a container NVML may give the host's pids. A newcomer on a leased GPU is then taken for ours.
                elif snapshot.hidden_by.pid_namespace and (allocation.mig_uuid or gpu.uuid) in leased:
                    ours |= {allocation.pid} - self._there_before
        return ours

    def _memory(self, snapshot: Snapshot, ours: set[int]) -> dict[str, int]:
        used: dict[str, int] = {}
        for gpu in snapshot.gpus:
            for allocation in gpu.allocations or ():
                if allocation.pid in ours and allocation.memory_used is not None:
                    uuid = allocation.mig_uuid or gpu.uuid
                    used[uuid] = used.get(uuid, 0) + allocation.memory_used
        return used
