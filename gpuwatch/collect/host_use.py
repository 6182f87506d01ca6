"""Reads each job's use of the host: from its cgroup where it has one, and otherwise from its processes."""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from gpuwatch.collect import procfs
from gpuwatch.collect.cgroup_files import CgroupCounters, CgroupFiles, job_key
from gpuwatch.collect.process_trees import ProcessTrees, ProcessUse
from gpuwatch.config.collection import CollectSettings
from gpuwatch.model.host_use import HostReading
from gpuwatch.model.process import Process
from gpuwatch.ownership.gpu_processes import ancestors_of
from gpuwatch.ownership.launchers import step_daemon_job

# A loader that keeps up sleeps on its full queue. One that runs or waits for a CPU this much of the time is behind.
_MIN_BUSY_WORKER_FRACTION = 0.75


class _ProcessGroup(NamedTuple):
    """GPU processes that are read together, and the tops of the trees that hold them."""

    pids: list[int]
    roots: set[int]


class _Earlier(NamedTuple):
    files: CgroupFiles | None
    counters: CgroupCounters


class HostUseReader:
    def __init__(self) -> None:
        self._trees = ProcessTrees()
        self._earlier: dict[str | int, _Earlier] = {}  # by the job's key, or by pid for a process with no job
        self._read_at: float | None = None
        self._readings: tuple[HostReading, ...] = ()

    def read(
        self, settings: CollectSettings, gpu_pids: Collection[int], processes: Sequence[Process], own_cgroup: str | None
    ) -> tuple[HostReading, ...]:
        """Repeats the last readings until the next are due. A job's first reading has no rates yet."""
        now, before = time.clock_gettime(time.CLOCK_BOOTTIME), self._read_at
        if not settings.host_interval or not gpu_pids:
            self._read_at, self._readings, self._earlier = None, (), {}
        # The reading is due a little early, so that jitter does not put it off until the sample after.
        elif before is None or now - before >= 0.98 * settings.host_interval:
            self._read_at, self._readings = now, ()
            groups = _groups(gpu_pids, {process.pid: process for process in processes}, job_key(own_cgroup))
            roots = {root for group in groups.values() for root in group.roots}
            trees = self._trees.read(roots, gpu_pids, int((before or now) * procfs.TICKS_PER_SECOND))
            earlier, self._earlier = self._earlier, {}
            for key, group in groups.items():
                files = earlier[key].files if key in earlier else None
                if files is None and isinstance(key, str) and settings.sysfs:
                    files = CgroupFiles(Path(settings.sysfs, "fs/cgroup"), group.pids[0], key)
                counters = files.read() if files else CgroupCounters()
                self._earlier[key] = _Earlier(files, counters)
                if members := [member for root in group.roots for member in trees[root]]:
                    rates = {}
                    if before and key in earlier:
                        rates = _rates(members, gpu_pids, earlier[key].counters, counters, now - before)
                    self._readings += (_reading(group.pids, members, counters, rates),)
        return self._readings


def _groups(
    gpu_pids: Collection[int], processes: Mapping[int, Process], own_key: str | None
) -> dict[str | int, _ProcessGroup]:
    groups: dict[str | int, _ProcessGroup] = defaultdict(lambda: _ProcessGroup([], set()))
    for pid in sorted(processes.keys() & gpu_pids):
        lineage = [processes[pid], *ancestors_of(processes[pid], processes)]
        key, root = job_key(lineage[0].cgroup), pid
        if key is not None and key == own_key:  # the collector's own container may hold any number of jobs
            key = None
        elif key:
            root = [process for process in lineage if job_key(process.cgroup) == key][-1].pid
        else:  # Slurm without cgroups: the job is all that its step daemon started
            for child, parent in pairwise(lineage):
                if key := step_daemon_job(" ".join(parent.command or ())):
                    root = child.pid
                    break
        groups[key or pid].pids.append(pid)
        groups[key or pid].roots.add(root)
    return groups


def _rates(
    members: Sequence[ProcessUse], on_gpu: Collection[int], before: CgroupCounters, now: CgroupCounters, seconds: float
) -> dict[str, float | None]:
    def rise(old: float | None, new: float | None) -> float | None:
        return None if old is None or new is None or new < old else new - old

    def percent_of_time(spent: float | None) -> float | None:
        return None if spent is None else round(min(max(100 * spent / seconds, 0), 100), 1)

    cpu_seconds = rise(before.cpu_seconds, now.cpu_seconds)
    if cpu_seconds is None:
        cpu_seconds = sum(member.cpu_seconds + member.reaped_cpu_seconds for member in members)
    queued = rise(before.cpu_stall_seconds, now.cpu_stall_seconds)
    if queued is None:
        queued = max((member.queued_seconds for member in members if member.queued_seconds is not None), default=None)
    workers = (member for member in members if member.pid not in on_gpu)
    return {
        "cpus_used": round(cpu_seconds / seconds, 2),
        "busiest_process_cpu": round(100 * max(member.cpu_seconds for member in members) / seconds, 1),
        "io_wait": 100 if any(member.is_blocked_on_io for member in members) else 0,
        "io_pressure": percent_of_time(rise(before.io_stall_seconds, now.io_stall_seconds)),
        "cpu_pressure": percent_of_time(queued),
        "busy_workers": sum(
            each.cpu_seconds + (each.queued_seconds or 0) >= _MIN_BUSY_WORKER_FRACTION * seconds for each in workers
        ),
    }


def _reading(
    pids: list[int], members: Sequence[ProcessUse], counters: CgroupCounters, rates: Mapping[str, Any]
) -> HostReading:
    cpus = set().union(*(member.cpus for member in members))
    resident = [member.ram for member in members if member.ram is not None]
    return HostReading(
        pids=tuple(pids),
        cpus_granted=counters.cpu_quota,
        cpu_mask=f"{sum(1 << cpu for cpu in cpus):x}" if 0 < len(cpus) < (os.cpu_count() or 0) else None,
        ram_used=sum(resident) if counters.ram_used is None and resident else counters.ram_used,
        ram_limit=counters.ram_limit,
        **rates,
    )
