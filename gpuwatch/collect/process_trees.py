"""Reads what trees of processes use of the host, from /proc. Data loaders are the children of a GPU process."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gpuwatch.collect import procfs
from gpuwatch.collect.process_scan import ProcessScan

# These bound the cost of one reading, at some tens of microseconds for each file.
_MAX_PROCESSES = 2048
_MAX_THREADS = 256
# A thread that waits for the GPU driver or for a lock has the same state as one that waits for storage.
_NOT_IO = re.compile(rb"_?nv|os_|uvm|rm_|rwsem|_*down|_*mutex|kernel_clone|wait_for_vfork|_*refrigerator")


class _Counters(NamedTuple):
    start_ticks: int
    ppid: int
    cpu_seconds: float
    reaped_cpu_seconds: float  # of the children that it has waited for
    queued_seconds: float | None  # for which its main thread was ready to run, and had no CPU


class ProcessUse(NamedTuple):
    """The seconds are those since the previous reading."""

    pid: int
    cpu_seconds: float
    reaped_cpu_seconds: float  # of children that have ended, as data loaders do after each epoch
    queued_seconds: float | None
    is_blocked_on_io: bool
    ram: int | None
    cpus: set[int]  # that it may run on


class ProcessTrees:
    def __init__(self) -> None:
        self._parents = ProcessScan(lambda pid: (stat := procfs.read_stat(pid)) and (pid, stat.ppid))
        self._counters: dict[int, _Counters] = {}
        self._threads_left = 0

    def read(self, roots: Collection[int], on_gpu: Collection[int], since_ticks: int) -> dict[int, list[ProcessUse]]:
        """Returns each root with its descendants, down to any other root. The last call was at `since_ticks`."""
        children = defaultdict(list)
        for pid, ppid in self._parents.scan():
            children[ppid].append(pid)
        earlier, self._counters = self._counters, {}
        self._threads_left = _MAX_THREADS
        trees: dict[int, list[tuple[int, list[bytes]]]] = {root: [] for root in roots}
        queue = [(root, root) for root in roots]
        for root, pid in queue:  # the queue grows level by level, so a huge tree cannot crowd the other roots out
            if len(self._counters) >= _MAX_PROCESSES:
                break
            if pid not in self._counters and (fields := _stat_fields(f"{pid}")):
                self._counters[pid] = _counters(pid, fields)
                trees[root].append((pid, fields))
                queue += [(root, child) for child in children[pid] if child not in trees]
        counted = self._already_counted(earlier)

        def use(pid: int, fields: list[bytes]) -> ProcessUse:
            now, before = self._counters[pid], earlier.get(pid)
            if before is None or before.start_ticks != now.start_ticks:
                before = _Counters(0, 0, 0, 0, 0) if now.start_ticks >= since_ticks else now
            queued = None if now.queued_seconds is None else now.queued_seconds - (before.queued_seconds or 0)
            return ProcessUse(
                pid,
                now.cpu_seconds - before.cpu_seconds,
                max(now.reaped_cpu_seconds - before.reaped_cpu_seconds - counted[pid], 0),
                queued,
                _is_blocked(f"{pid}", fields) or (pid in on_gpu and self._has_blocked_thread(pid, int(fields[17]))),
                _anonymous_bytes(pid),
                _allowed_cpus(pid),
            )

        return {root: [use(*member) for member in members] for root, members in trees.items()}

    def _already_counted(self, earlier: Mapping[int, _Counters]) -> defaultdict[int, float]:
        """The kernel adds an ended process's whole CPU time to its parent, though earlier readings counted most."""
        counted = defaultdict[int, float](float)
        ended = earlier.keys() - self._counters.keys()
        for pid in ended:
            heir = earlier[pid].ppid
            for _ in ended:
                if heir not in ended:
                    break
                heir = earlier[heir].ppid
            counted[heir] += earlier[pid].cpu_seconds + earlier[pid].reaped_cpu_seconds
        return counted

    def _has_blocked_thread(self, pid: int, thread_count: int) -> bool:
        """TensorFlow and DALI load data on threads of the GPU process itself."""
        if not 1 < thread_count <= self._threads_left:
            return False
        self._threads_left -= thread_count
        try:
            with os.scandir(f"{procfs.PROC}/{pid}/task") as entries:
                threads = [f"{pid}/task/{entry.name}" for entry in entries]
        except OSError:
            return False
        return any(_is_blocked(thread, _stat_fields(thread)) for thread in threads)


def _stat_fields(task: str) -> list[bytes]:
    """The fields after the name, or none if the task has gone."""
    fields = (procfs.read_file(f"{procfs.PROC}/{task}/stat") or b"").rpartition(b") ")[2].split(maxsplit=20)
    return fields if len(fields) > 20 else []


def _counters(pid: int, fields: list[bytes]) -> _Counters:
    user, system, children_user, children_system = (int(ticks) / procfs.TICKS_PER_SECOND for ticks in fields[11:15])
    schedstat = (procfs.read_file(f"{procfs.PROC}/{pid}/schedstat") or b"").split()
    queued = int(schedstat[1]) / 1e9 if len(schedstat) > 1 else None
    return _Counters(int(fields[19]), int(fields[1]), user + system, children_user + children_system, queued)


def _is_blocked(task: str, fields: list[bytes]) -> bool:
    """The state is sampled, since the kernel's delay accounting is off by default and misses network file systems."""
    return fields[:1] == [b"D"] and not _NOT_IO.match(procfs.read_file(f"{procfs.PROC}/{task}/wchan") or b"")


def _anonymous_bytes(pid: int) -> int | None:
    """Pages that a forked child still shares count in both. Dividing them would need a walk of the page tables."""
    pages = (procfs.read_file(f"{procfs.PROC}/{pid}/statm") or b"").split()
    return max(int(pages[1]) - int(pages[2]), 0) * procfs.MEMORY_PAGE_BYTES if len(pages) > 2 else None


def _allowed_cpus(pid: int) -> set[int]:
    try:
        return os.sched_getaffinity(pid)
    except OSError:
        return set()
