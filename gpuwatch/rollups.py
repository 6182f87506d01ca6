"""Builds rollups from a node's reports. History stores them, and an agent pushes them to its hub."""

import operator
import os
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct, structs

from gpuwatch.model.finding import Alert
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.history import (
    MAX_GPUS,
    MAX_ROLLUP_SECONDS,
    MAX_ROWS,
    MAX_TEXT,
    MAX_VALUE,
    UNKNOWN_USER_JOB,
    GpuRollup,
    ProcessRollup,
    Rollup,
    UsageRollup,
    UserJob,
)
from gpuwatch.model.host_use import HostUse
from gpuwatch.model.readings import STORED_RESOLUTIONS
from gpuwatch.model.report import NodeReport, ProcessReport
from gpuwatch.store.host_rollups import host_row, limit_hosts, merge_host
from gpuwatch.store.merging import Positions, limit_processes
from gpuwatch.text import MIB, shortened
from gpuwatch.usage.shares import ShareTracker

_stored_readings = operator.attrgetter(*STORED_RESOLUTIONS)
# How far the wall clock may differ from the time that passed before it counts as stepped.
_MAX_CLOCK_DRIFT_SECONDS = 1
# A report with no elapsed time, such as the first, gets this weight so that its readings still count.
_MIN_WEIGHT_SECONDS = 0.001
# A burst of short processes ends a rollup early, which bounds its memory and keeps its usage within MAX_ROWS.
_MAX_ENDED_PROCESSES = 500
# Each process can be a job of its own. Beyond this many at once, a user's usage is kept without its jobs.
_MAX_JOBS_PER_USER = 512
_UNLISTED = UNKNOWN_USER_JOB, "a process"


class _ProcessSums(Struct, gc=False):
    memory: float = 0  # byte-seconds
    peak: int | None = None
    utilization: float | None = None  # percent-seconds
    # The first and the last of the GPU's samples that had it, counted from 1.
    first_sample: int = 0
    last_sample: int = 0


class _UsageSums(Struct):
    seconds: defaultdict[str, float]  # by UsageState
    busy: float = 0
    joules: float = 0
    peak: int | None = None


class _HostSums(Struct):
    """A job's use of the host is read seldom, so several samples in a row repeat one reading."""

    use: HostUse
    seconds: float = 0


class _GpuSums:
    def __init__(self, gpu: Gpu) -> None:
        self.latest = gpu
        self.seconds = self.joules = 0.0
        self.weights: list[float] = []
        self.samples: list[tuple[float | None, ...]] = []
        self.reasons: int | None = None
        self.processes: dict[tuple[int, UserJob, str], _ProcessSums] = defaultdict(_ProcessSums)
        self.usage: dict[UserJob, _UsageSums] = defaultdict(lambda: _UsageSums(defaultdict(float)))


class RollupBuilder:
    def __init__(self, seconds: float) -> None:
        self._seconds = min(seconds, MAX_ROLLUP_SECONDS / 2)
        self._share_tracker = ShareTracker()
        self._run = _new_run()
        self._node = ""
        self._start: float | None = None  # None while nothing is gathered
        self._end: float | None = None
        self._gpus: dict[str, _GpuSums] = {}
        self._hosts: dict[UserJob, list[_HostSums]] = defaultdict(list)
        self._slurm_jobs: set[str] | None = None
        self._identities: dict[int, tuple[UserJob, str]] = {}  # the latest report's processes, by pid

    def add(self, report: NodeReport, firing: Sequence[Alert]) -> Rollup | None:
        """Returns a rollup when one is complete: at multiples of its length, after a gap, and as a Slurm job ends."""
        elapsed = min(max(report.elapsed, 0), MAX_ROLLUP_SECONDS / 2)
        start, finished = report.time - elapsed, None
        if self._end is not None:
            follows_on = report.time >= self._end and abs(start - self._end) <= _MAX_CLOCK_DRIFT_SECONDS
            if follows_on:
                start = self._end
            else:
                finished = self.flush()
                if start < self._end:  # the clock stepped back
                    self._run = _new_run()
        if self._start is None:
            self._start = start
        self._node, self._end = report.node, report.time
        self._gather(report, firing, elapsed)

        # A Slurm epilog asks about its job at once, and cannot wait for the rollup to fill.
        slurm_jobs = {process.job.id for process in report.processes if process.job.kind == "slurm"}
        job_came_or_went = self._slurm_jobs not in (None, slurm_jobs)
        self._slurm_jobs = slurm_jobs
        is_due = self._end // self._seconds > self._start // self._seconds
        gathered = sum(len(sums.processes) for sums in self._gpus.values())
        has_many_ended = gathered > sum(len(gpu.allocations or ()) for gpu in report.gpus) + _MAX_ENDED_PROCESSES
        if finished is None and (job_came_or_went or is_due or has_many_ended):
            return self.flush()
        return finished

    def flush(self) -> Rollup | None:
        """Ends the current rollup and returns it, or None if it has no reports."""
        if self._start is None or self._end is None:
            return None
        start, self._start = self._start, None
        gpu_sums, self._gpus = list(self._gpus.values())[:MAX_GPUS], {}
        user_jobs = Positions[UserJob]()
        processes = [row for gpu, sums in enumerate(gpu_sums) for row in _process_rows(gpu, sums, user_jobs)]
        usage = [row for gpu, sums in enumerate(gpu_sums) for row in _usage_rows(gpu, sums, user_jobs)]
        hosts = [
            merge_host(user_jobs[user_job], [host_row(part.use, part.seconds) for part in parts])
            for user_job, parts in self._hosts.items()
        ]
        self._hosts.clear()
        return Rollup(
            node=self._node,
            run=self._run,
            start=start,
            end=self._end,
            gpus=tuple(map(_gpu_rollup, gpu_sums)),
            processes=limit_processes(processes, lambda: user_jobs[UNKNOWN_USER_JOB]),
            usage=tuple(sorted(usage, key=lambda row: -row.held)[:MAX_ROWS]),
            hosts=limit_hosts(hosts),
            user_jobs=tuple(map(_shortened, user_jobs)),
        )

    def _identify(self, process: ProcessReport) -> tuple[UserJob, str]:
        """A process's user, job and name. One that exits leaves /proc before the GPU, and keeps its last owner."""
        before = self._identities.get(process.pid)
        if process.user is None and before and before[0].user:
            return before
        return UserJob(process.user, process.job), process.name

    def _gather(self, report: NodeReport, firing: Sequence[Alert], elapsed: float) -> None:
        identities = self._identities = {process.pid: self._identify(process) for process in report.processes}
        if len(identities) > _MAX_JOBS_PER_USER:
            identities = _with_limited_jobs(identities)
        user_jobs = {pid: user_job for pid, (user_job, _) in identities.items()}
        self._share_tracker.start_sample(report, user_jobs, firing)
        weight = max(elapsed, _MIN_WEIGHT_SECONDS)
        by_job = {user_job.job.id: user_job for user_job in user_jobs.values() if user_job.job}
        for use in report.host_use:
            if use.job_id in by_job:
                parts = self._hosts[by_job[use.job_id]]
                if not parts or parts[-1].use != use:
                    parts.append(_HostSums(use))
                parts[-1].seconds += elapsed
        for gpu in report.gpus:
            sums = self._gpus.get(gpu.uuid) or self._gpus.setdefault(gpu.uuid, _GpuSums(gpu))
            if gpu.fault:
                continue
            joules = (gpu.power_watts or 0) * elapsed
            sums.latest = gpu
            sums.seconds += elapsed
            sums.joules += joules
            sums.weights.append(weight)
            sums.samples.append(_stored_readings(gpu))
            if gpu.clock_event_reasons is not None:
                sums.reasons = (sums.reasons or 0) | gpu.clock_event_reasons
            memory = _add_processes(sums, gpu, identities, weight)
            for share in self._share_tracker.shares(gpu):
                usage = sums.usage[share.user_job]
                usage.seconds[share.state] += share.fraction * elapsed
                usage.busy += share.fraction * elapsed * share.utilization
                usage.joules += share.energy_fraction * joules
                if share.user_job in memory:
                    usage.peak = max(usage.peak or 0, memory[share.user_job])


def _with_limited_jobs(identities: dict[int, tuple[UserJob, str]]) -> dict[int, tuple[UserJob, str]]:
    counts: Counter[str | None] = Counter()
    kept: dict[UserJob, UserJob] = {}
    for user_job in dict.fromkeys(user_job for user_job, _ in identities.values()):
        counts[user_job.user] += 1
        kept[user_job] = user_job if counts[user_job.user] <= _MAX_JOBS_PER_USER else UserJob(user_job.user, None)
    return {pid: (kept[user_job], name) for pid, (user_job, name) in identities.items()}


def _add_processes(
    sums: _GpuSums, gpu: Gpu, identities: dict[int, tuple[UserJob, str]], weight: float
) -> dict[UserJob, int]:
    """Returns the memory that each user and job has on the GPU."""
    memory: dict[UserJob, int] = {}
    sample = len(sums.weights)
    for allocation in gpu.allocations or ():
        user_job, name = identities.get(allocation.pid, _UNLISTED)
        process = sums.processes[allocation.pid, user_job, name]
        process.first_sample, process.last_sample = process.first_sample or sample, sample
        if allocation.memory_used is not None:
            process.memory += allocation.memory_used * weight
            process.peak = max(process.peak or 0, allocation.memory_used)
            memory[user_job] = memory.get(user_job, 0) + allocation.memory_used
        if allocation.sm_utilization is not None:
            process.utilization = (process.utilization or 0) + allocation.sm_utilization * weight
    return memory


def _new_run() -> int:
    return int.from_bytes(os.urandom(4))


def _stored_value(value: float | None, unit: float = 1) -> int | None:
    return round(value / unit) if value is not None and 0 <= value / unit <= MAX_VALUE else None


def _summarize(column: Sequence[float | None], weights: Sequence[float], resolution: float) -> tuple[int | None, ...]:
    """One reading's minimum, weighted mean and maximum, in multiples of its resolution."""
    if column and column.count(column[0]) == len(column):  # most readings are missing, or stay the same for a while
        return (_stored_value(column[0], resolution),) * 3
    known = [
        (value, weight)
        for value, weight in zip(column, weights, strict=True)
        if value is not None and 0 <= value <= MAX_VALUE * resolution
    ]
    if not known:
        return None, None, None
    values, weights = zip(*known, strict=True)
    low, high = round(min(values) / resolution), round(max(values) / resolution)
    mean = round(sum(map(operator.mul, values, weights)) / sum(weights) / resolution)
    return low, min(max(mean, low), high), high  # rounding could put the mean just outside


def _gpu_rollup(sums: _GpuSums) -> GpuRollup:
    columns = zip(*sums.samples, strict=True) if sums.samples else [()] * len(STORED_RESOLUTIONS)
    summaries = [
        _summarize(column, sums.weights, resolution)
        for column, resolution in zip(columns, STORED_RESOLUTIONS.values(), strict=True)
    ]
    low, mean, high = zip(*summaries, strict=True)
    gpu = sums.latest
    return GpuRollup(
        shortened(gpu.uuid, MAX_TEXT),
        _stored_value(gpu.index) or 0,
        round(sums.seconds * 1000),
        low,
        mean,
        high,
        _stored_value(gpu.memory_total, MIB),
        _stored_value(gpu.power_limit_watts),
        None if sums.reasons is None else sums.reasons & 0xFFFFFFFF,
        _stored_value(sums.joules) or 0,
        gpu.name and shortened(gpu.name, MAX_TEXT),
    )


def _process_rows(gpu: int, sums: _GpuSums, user_jobs: dict[UserJob, int]) -> list[ProcessRollup]:
    weight = sum(sums.weights)
    by_job: dict[UserJob, list[_ProcessSums]] = defaultdict(list)
    for (_, user_job, _), process in sums.processes.items():
        by_job[user_job].append(process)
    job_values = {user_job: _job_values(sums, user_job, own) for user_job, own in by_job.items()}
    return [
        ProcessRollup(
            gpu,
            user_jobs[user_job],
            _stored_value(pid),
            shortened(name, MAX_TEXT),
            None if process.peak is None else _stored_value(process.memory / weight, MIB),
            _stored_value(process.peak, MIB),
            None if process.utilization is None else _stored_value(process.utilization / weight, 0.1),
            *job_values[user_job],
        )
        for (pid, user_job, name), process in sums.processes.items()
    ]


def _job_values(sums: _GpuSums, user_job: UserJob, processes: list[_ProcessSums]) -> tuple[int | None, int | None]:
    """The `job_milliseconds` and `job_peak_memory_mib` of one user and job's processes on a GPU."""
    weights = sums.weights[min(p.first_sample for p in processes) - 1 : max(p.last_sample for p in processes)]
    usage = sums.usage.get(user_job) if len(processes) > 1 else None
    return (
        round(sum(weights) * 1000) if len(weights) < len(sums.weights) else None,
        _stored_value(usage.peak, MIB) if usage else None,
    )


def _usage_rows(gpu: int, sums: _GpuSums, user_jobs: dict[UserJob, int]) -> list[UsageRollup]:
    rows = []
    for user_job, usage in sums.usage.items():
        used, paused, idle, stalled, stray, unknown = (
            round(usage.seconds[state] * 1000) for state in ("used", "paused", "idle", "stalled", "stray", "unknown")
        )
        held = used + paused + idle + stalled + stray + unknown
        busy, joules = min(held, round(usage.busy * 1000)), _stored_value(usage.joules) or 0
        peak = _stored_value(usage.peak, MIB)
        rows.append(
            UsageRollup(gpu, user_jobs[user_job], held, used, idle, stalled, stray, unknown, busy, joules, peak)
        )
    return rows


def _shortened(user_job: UserJob) -> UserJob:
    """Shortens its texts. Users choose their jobs' names, and a long one must not make the hub refuse the rollup."""
    user, job = user_job.user and shortened(user_job.user, MAX_TEXT), user_job.job
    if job:
        texts = structs.asdict(job).items()
        job = structs.replace(job, **{key: shortened(text, MAX_TEXT) for key, text in texts if type(text) is str})
    return UserJob(user, job)
