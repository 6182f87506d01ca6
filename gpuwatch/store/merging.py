"""Merges one node's rollups into a longer one that keeps their peaks."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from gpuwatch.model.history import (
    MAX_GPUS,
    MAX_VALUE,
    UNKNOWN_USER_JOB,
    GpuRollup,
    HostRollup,
    ProcessRollup,
    Rollup,
    UserJob,
)
from gpuwatch.store.columns import extremes, weighted_means
from gpuwatch.store.host_rollups import limit_hosts, merge_host

# A sweep of short processes would otherwise make an hour's row grow without bound.
MAX_PROCESSES_PER_GPU = 32
OTHER_PROCESSES = "other processes"

Key = TypeVar("Key")
Number = TypeVar("Number", int, float)


class Positions(dict[Key, int]):
    """Gives each new key the next position. A defaultdict would need a reference to itself, and be freed late."""

    def __missing__(self, key: Key) -> int:
        return self.setdefault(key, len(self))


class JobShare(NamedTuple):
    """All of one user and job's processes on one GPU."""

    milliseconds: int  # for which any of them was there
    peak_memory_mib: int | None


def job_shares(rollup: Rollup) -> dict[tuple[int, int], JobShare]:
    """By the positions of the GPU and of the user and job."""
    shares: dict[tuple[int, int], JobShare] = {}
    for row in rollup.processes:
        key, peak = (row.gpu, row.user_job), row.job_peak_memory_mib
        if peak is None:
            peak = row.peak_memory_mib
            if key in shares and (others := shares[key].peak_memory_mib) is not None:
                peak = min(others + (peak or 0), MAX_VALUE)
        whole = _weight(rollup.gpus[row.gpu])
        shares[key] = JobShare(min(row.job_milliseconds or whole, whole), peak)
    return shares


def merge(rollups: Sequence[Rollup]) -> Rollup:
    """Usage is left out: it is counted once, as rollups arrive."""
    if len(rollups) == 1:
        return rollups[0]
    parts: dict[str, list[GpuRollup]] = defaultdict(list)
    user_jobs = Positions[UserJob]()
    processes: dict[tuple[str, int, int | None, str], list[tuple[ProcessRollup, int]]] = defaultdict(list)
    hosts: dict[int, list[HostRollup]] = defaultdict(list)
    for rollup in sorted(rollups, key=lambda rollup: rollup.end):
        # Hashing a job is slow, so each is looked up once. Those that only usage refers to get no position.
        used = dict.fromkeys([row.user_job for rows in (rollup.hosts, rollup.processes) for row in rows])
        position = {place: user_jobs[rollup.user_jobs[place]] for place in used}
        for host in rollup.hosts:
            hosts[position[host.user_job]].append(host)
        for gpu in rollup.gpus:
            parts[gpu.uuid].append(gpu)
        for process in rollup.processes:
            gpu = rollup.gpus[process.gpu]
            key = gpu.uuid, position[process.user_job], process.pid, process.name
            processes[key].append((process, _weight(gpu)))
    places = {uuid: place for place, uuid in enumerate(list(parts)[:MAX_GPUS])}
    weights = {uuid: sum(map(_weight, parts[uuid])) for uuid in places}
    # Nearly always each job has one process on a GPU throughout. Its row then says it all, which saves a hub's CPU.
    is_simple = len({key[:2] for key in processes}) == len(processes) and all(
        len(seen) == len(parts[key[0]]) and not any(row.job_milliseconds or row.job_peak_memory_mib for row, _ in seen)
        for key, seen in processes.items()
    )
    job_values = {} if is_simple else _job_values(rollups, user_jobs, weights)
    rows = [
        ProcessRollup(
            places[uuid],
            user_job,
            pid,
            name,
            *_process_values(seen, weights[uuid]),
            *job_values.get((uuid, user_job), (None, None)),
        )
        for (uuid, user_job, pid, name), seen in processes.items()
        if uuid in places
    ]
    kept = limit_processes(rows, lambda: user_jobs[UNKNOWN_USER_JOB])
    merged = Rollup(
        node=rollups[0].node,
        run=0,
        start=min(rollup.start for rollup in rollups),
        end=max(rollup.end for rollup in rollups),
        gpus=tuple(merge_gpu(parts[uuid]) for uuid in places),
        user_jobs=tuple(user_jobs),
        processes=kept,
        hosts=limit_hosts([merge_host(user_job, seen) for user_job, seen in hosts.items()]),
    )
    return merged if len(kept) == len(rows) else without_unused_user_jobs(merged)


def _job_values(
    rollups: Sequence[Rollup], user_jobs: Positions[UserJob], weights: dict[str, int]
) -> dict[tuple[str, int], tuple[int | None, int | None]]:
    """The merged `job_milliseconds` and `job_peak_memory_mib`, by the GPU's UUID and the user and job's position."""
    parts: dict[tuple[str, int], list[JobShare]] = defaultdict(list)
    for rollup in rollups:
        for (gpu, user_job), share in job_shares(rollup).items():
            parts[rollup.gpus[gpu].uuid, user_jobs[rollup.user_jobs[user_job]]].append(share)
    values = {}
    for key, shares in parts.items():
        present = sum(share.milliseconds for share in shares)
        peak = max((share.peak_memory_mib for share in shares if share.peak_memory_mib is not None), default=None)
        values[key] = (present if present < weights.get(key[0], 0) else None), peak
    return values


def _weight(gpu: GpuRollup) -> int:
    return gpu.milliseconds or 1


def merge_gpu(parts: Sequence[GpuRollup]) -> GpuRollup:
    """`parts` are in order of time."""
    if len(parts) == 1:
        return parts[0]

    reasons = [part.clock_event_reasons for part in parts if part.clock_event_reasons is not None]
    return GpuRollup(
        parts[-1].uuid,
        parts[-1].index,
        sum(part.milliseconds for part in parts),
        extremes(min, [part.low for part in parts]),
        weighted_means([part.mean for part in parts], [_weight(part) for part in parts]),
        extremes(max, [part.high for part in parts]),
        last_known([part.memory_total_mib for part in parts]),
        last_known([part.power_limit_watts for part in parts]),
        reduce(operator.or_, reasons) if reasons else None,
        min(sum(part.joules for part in parts), MAX_VALUE),
    )


def last_known(values: Sequence[Number | None]) -> Number | None:
    return next((value for value in reversed(values) if value is not None), None)


def _process_values(seen: list[tuple[ProcessRollup, int]], total: int) -> tuple[int | None, int | None, int | None]:
    memory = [row.memory_mib * weight for row, weight in seen if row.memory_mib is not None]
    peaks = [row.peak_memory_mib for row, _ in seen if row.peak_memory_mib is not None]
    work = [row.utilization_permille * weight for row, weight in seen if row.utilization_permille is not None]
    return (
        min(round(sum(memory) / total), MAX_VALUE) if memory else None,
        max(peaks, default=None),
        min(round(sum(work) / total), MAX_VALUE) if work else None,
    )


def limit_processes(rows: list[ProcessRollup], unknown_position: Callable[[], int]) -> tuple[ProcessRollup, ...]:
    """Keeps each GPU's largest processes, and sums the rest: by user and job while there is room, then all together.

    `unknown_position` gives the position of UNKNOWN_USER_JOB, to which that last sum belongs.
    """
    if len(rows) <= MAX_PROCESSES_PER_GPU:
        return tuple(rows)
    kept: list[ProcessRollup] = []
    for on_gpu in _grouped(rows, lambda row: row.gpu):
        if len(on_gpu) > MAX_PROCESSES_PER_GPU:
            on_gpu.sort(key=_largest_first)
            half = MAX_PROCESSES_PER_GPU // 2
            sums = [_sum_of(own, own[0].user_job) for own in _grouped(on_gpu[half:], lambda row: row.user_job)]
            on_gpu[half:] = sorted(sums, key=_largest_first)
        if len(on_gpu) > MAX_PROCESSES_PER_GPU:
            on_gpu[MAX_PROCESSES_PER_GPU - 1 :] = [_sum_of(on_gpu[MAX_PROCESSES_PER_GPU - 1 :], unknown_position())]
        kept += on_gpu
    return tuple(kept)


def _largest_first(row: ProcessRollup) -> int:
    return -(row.peak_memory_mib or 0)


def _grouped(rows: Iterable[ProcessRollup], key: Callable[[ProcessRollup], int]) -> Iterable[list[ProcessRollup]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups.values()


def _sum_of(rows: list[ProcessRollup], user_job: int) -> ProcessRollup:
    if len(rows) == 1 and rows[0].user_job == user_job:
        return rows[0]
    memory, peak, utilization = _process_values([(row, 1) for row in rows], 1)
    # The processes may have peaked at different times, so this is a lower bound on the peak of their sum.
    peak = None if peak is None else max(peak, memory or 0)
    total = ProcessRollup(rows[0].gpu, user_job, None, OTHER_PROCESSES, memory, peak, utilization)
    if rows[0].user_job != user_job:
        return total
    return replace(total, job_milliseconds=rows[0].job_milliseconds, job_peak_memory_mib=rows[0].job_peak_memory_mib)


def without_unused_user_jobs(rollup: Rollup) -> Rollup:
    places = Positions[int]()
    processes = tuple(replace(row, user_job=places[row.user_job]) for row in rollup.processes)
    hosts = tuple(replace(row, user_job=places[row.user_job]) for row in rollup.hosts)
    return replace(
        rollup, processes=processes, hosts=hosts, user_jobs=tuple(rollup.user_jobs[place] for place in places)
    )
