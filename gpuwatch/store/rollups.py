"""Gathers a node's reports into rollups."""

import operator
import os
from collections import defaultdict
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
    GpuRollup,
    ProcessRollup,
    Rollup,
    Tenant,
    UsageRollup,
)
from gpuwatch.model.readings import STORED_RESOLUTIONS
from gpuwatch.model.report import NodeReport, ProcessReport
from gpuwatch.store.merging import Positions, fewer_processes
from gpuwatch.store.shares import HIDDEN, Sharing
from gpuwatch.text import MIB, shortened

_read_figures = operator.attrgetter(*STORED_RESOLUTIONS)
# How far the wall clock may differ from the time that passed before it counts as stepped.
_CLOCK_SLACK = 1
# A report that stands for no time, such as the first, still gives its readings.
_MIN_WEIGHT = 0.001
# A storm of short processes ends a rollup early, which bounds its memory and keeps its usage within MAX_ROWS.
_MAX_ENDED_PROCESSES = 500
_UNLISTED = HIDDEN, "a process"


class _ProcessTally(Struct, gc=False):
    memory: float = 0  # byte-seconds
    peak: int | None = None
    utilization: float | None = None  # percent-seconds


class _UsageTally(Struct):
    seconds: defaultdict[str, float]  # by activity
    busy: float = 0
    joules: float = 0
    peak: int | None = None


class _GpuTally:
    def __init__(self, gpu: Gpu) -> None:
        self.latest = gpu
        self.seconds = self.joules = 0.0
        self.weights: list[float] = []
        self.figures: list[tuple[float | None, ...]] = []
        self.reasons: int | None = None
        self.processes: dict[tuple[int, Tenant, str], _ProcessTally] = defaultdict(_ProcessTally)
        self.usage: dict[Tenant, _UsageTally] = defaultdict(lambda: _UsageTally(defaultdict(float)))


class RollupBuilder:
    def __init__(self, seconds: float) -> None:
        self._seconds = min(seconds, MAX_ROLLUP_SECONDS / 2)
        self._sharing = Sharing()
        self._run = _new_run()
        self._node = ""
        self._start: float | None = None  # None while nothing is gathered
        self._end: float | None = None
        self._gpus: dict[str, _GpuTally] = {}
        self._slurm_jobs: set[str] | None = None
        self._named: dict[int, tuple[Tenant, str]] = {}  # the latest report's processes, by pid

    def add(self, report: NodeReport, firing: Sequence[Alert]) -> Rollup | None:
        """Returns a rollup when one is complete: at multiples of its length, after a gap, and as a Slurm job ends."""
        elapsed = min(max(report.elapsed, 0), MAX_ROLLUP_SECONDS / 2)
        start, finished = report.time - elapsed, None
        if self._end is not None and report.time >= self._end and abs(start - self._end) <= _CLOCK_SLACK:
            start = self._end
        elif self._end is not None:
            finished = self.flush()
            if start < self._end:
                self._run = _new_run()
        if self._start is None:
            self._start = start
        self._node, self._end = report.node, report.time
        self._gather(report, firing, elapsed)

        # An epilog asks about its job at once, and cannot wait for the rollup to fill.
        slurm_jobs = {process.job.id for process in report.processes if process.job.kind == "slurm"}
        job_came_or_went = self._slurm_jobs not in (None, slurm_jobs)
        self._slurm_jobs = slurm_jobs
        is_due = self._end // self._seconds > self._start // self._seconds
        gathered = sum(len(tally.processes) for tally in self._gpus.values())
        is_crowded = gathered > sum(len(gpu.allocations or ()) for gpu in report.gpus) + _MAX_ENDED_PROCESSES
        if finished is None and (job_came_or_went or is_due or is_crowded):
            return self.flush()
        return finished

    def flush(self) -> Rollup | None:
        """Whatever has been gathered, as at shutdown."""
        if self._start is None or self._end is None:
            return None
        start, self._start = self._start, None
        tallies, self._gpus = list(self._gpus.values())[:MAX_GPUS], {}
        tenants = Positions[Tenant]()
        processes = [row for gpu, tally in enumerate(tallies) for row in _process_rows(gpu, tally, tenants)]
        usage = [row for gpu, tally in enumerate(tallies) for row in _usage_rows(gpu, tally, tenants)]
        return Rollup(
            node=self._node,
            run=self._run,
            start=start,
            end=self._end,
            gpus=tuple(map(_gpu_rollup, tallies)),
            processes=fewer_processes(processes, lambda: tenants[HIDDEN]),
            usage=tuple(sorted(usage, key=lambda row: -row.held)[:MAX_ROWS]),
            tenants=tuple(map(_clipped, tenants)),
        )

    def _whose(self, process: ProcessReport) -> tuple[Tenant, str]:
        """A process that exits leaves /proc before it leaves the GPU, and is still its owner's meanwhile."""
        before = self._named.get(process.pid)
        if process.user is None and before and before[0].user:
            return before
        return Tenant(process.user, process.job), process.name

    def _gather(self, report: NodeReport, firing: Sequence[Alert], elapsed: float) -> None:
        named = self._named = {process.pid: self._whose(process) for process in report.processes}
        tenants = {pid: tenant for pid, (tenant, _) in named.items()}
        self._sharing.look_at(report, tenants, firing)
        weight = max(elapsed, _MIN_WEIGHT)
        for gpu in report.gpus:
            tally = self._gpus.get(gpu.uuid) or self._gpus.setdefault(gpu.uuid, _GpuTally(gpu))
            if gpu.fault:
                continue
            joules = (gpu.power_watts or 0) * elapsed
            tally.latest = gpu
            tally.seconds += elapsed
            tally.joules += joules
            tally.weights.append(weight)
            tally.figures.append(_read_figures(gpu))
            if gpu.clock_event_reasons is not None:
                tally.reasons = (tally.reasons or 0) | gpu.clock_event_reasons
            memory = _tally_processes(tally, gpu, named, weight)
            for share in self._sharing.shares(gpu):
                usage = tally.usage[share.tenant]
                usage.seconds[share.activity] += share.fraction * elapsed
                usage.busy += share.fraction * elapsed * share.utilization
                usage.joules += share.fraction * joules
                if share.tenant in memory:
                    usage.peak = max(usage.peak or 0, memory[share.tenant])


def _tally_processes(
    tally: _GpuTally, gpu: Gpu, named: dict[int, tuple[Tenant, str]], weight: float
) -> dict[Tenant, int]:
    """Returns each tenant's memory on the GPU."""
    memory: dict[Tenant, int] = {}
    for allocation in gpu.allocations or ():
        tenant, name = named.get(allocation.pid, _UNLISTED)
        process = tally.processes[allocation.pid, tenant, name]
        if allocation.memory_used is not None:
            process.memory += allocation.memory_used * weight
            process.peak = max(process.peak or 0, allocation.memory_used)
            memory[tenant] = memory.get(tenant, 0) + allocation.memory_used
        if allocation.sm_utilization is not None:
            process.utilization = (process.utilization or 0) + allocation.sm_utilization * weight
    return memory


def _new_run() -> int:
    return int.from_bytes(os.urandom(4))


def _figure(value: float | None, unit: float = 1) -> int | None:
    return round(value / unit) if value is not None and 0 <= value / unit <= MAX_VALUE else None


def _summarize(column: Sequence[float | None], weights: Sequence[float], resolution: float) -> tuple[int | None, ...]:
    """One reading's minimum, weighted mean and maximum, in multiples of its resolution."""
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


def _gpu_rollup(tally: _GpuTally) -> GpuRollup:
    columns = zip(*tally.figures, strict=True) if tally.figures else [()] * len(STORED_RESOLUTIONS)
    summaries = [
        _summarize(column, tally.weights, resolution)
        for column, resolution in zip(columns, STORED_RESOLUTIONS.values(), strict=True)
    ]
    low, mean, high = zip(*summaries, strict=True)
    gpu = tally.latest
    return GpuRollup(
        shortened(gpu.uuid, MAX_TEXT),
        _figure(gpu.index) or 0,
        round(tally.seconds * 1000),
        low,
        mean,
        high,
        _figure(gpu.memory_total, MIB),
        _figure(gpu.power_limit_watts),
        None if tally.reasons is None else tally.reasons & 0xFFFFFFFF,
        _figure(tally.joules) or 0,
    )


def _process_rows(gpu: int, tally: _GpuTally, tenants: dict[Tenant, int]) -> list[ProcessRollup]:
    weight = sum(tally.weights)
    return [
        ProcessRollup(
            gpu,
            tenants[tenant],
            _figure(pid),
            shortened(name, MAX_TEXT),
            None if process.peak is None else _figure(process.memory / weight, MIB),
            _figure(process.peak, MIB),
            None if process.utilization is None else _figure(process.utilization / weight, 0.1),
        )
        for (pid, tenant, name), process in tally.processes.items()
    ]


def _usage_rows(gpu: int, tally: _GpuTally, tenants: dict[Tenant, int]) -> list[UsageRollup]:
    rows = []
    for tenant, usage in tally.usage.items():
        used, paused, idle, stalled, stray, unknown = (
            round(usage.seconds[activity] * 1000)
            for activity in ("used", "paused", "idle", "stalled", "stray", "unknown")
        )
        held = used + paused + idle + stalled + stray + unknown
        busy, joules = min(held, round(usage.busy * 1000)), _figure(usage.joules) or 0
        peak = _figure(usage.peak, MIB)
        rows.append(UsageRollup(gpu, tenants[tenant], held, used, idle, stalled, stray, unknown, busy, joules, peak))
    return rows


def _clipped(tenant: Tenant) -> Tenant:
    """Anyone can name a job, and no name may make the hub refuse its node's rollups."""
    user, job = tenant.user and shortened(tenant.user, MAX_TEXT), tenant.job
    if job:
        texts = structs.asdict(job).items()
        job = structs.replace(job, **{key: shortened(text, MAX_TEXT) for key, text in texts if type(text) is str})
    return Tenant(user, job)
