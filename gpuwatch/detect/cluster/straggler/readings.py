"""The recent readings of each rank, which are compared by their medians."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from heapq import nlargest
from statistics import median_low

from msgspec import Struct, structs

from gpuwatch.detect.ranks import JobKey, job_key, rank_gpus_among
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.report import NodeReport, ProcessReport

MIN_SAMPLES = 3  # the fewest whose median passes over one odd sample


class Readings(Struct, frozen=True, array_like=True, gc=False):
    utilization: float | None
    memory_utilization: float | None
    clock_mhz: float | None
    neighbour_utilization: float | None  # of other jobs' processes on the same GPU


class Rank(Struct, gc=False):
    node: str
    process: ProcessReport
    gpu: Gpu
    memory_used: int | None
    neighbour: ProcessReport | None  # the busiest process of another job on its GPU
    port_gigabits: tuple[float, ...]  # of its node's InfiniBand and RoCE ports, with 0 for one that is down
    samples: list[tuple[float, Readings]]

    def follow(self, earlier: "Rank", since: float) -> None:
        """Takes over the earlier samples from `since` on, or enough older ones to have a median."""
        recent = [sample for sample in earlier.samples if sample[0] > since]
        self.samples[:0] = recent if len(recent) >= MIN_SAMPLES else earlier.samples[1 - MIN_SAMPLES :]

    def typical(self) -> Readings:
        columns = zip(*(structs.astuple(readings) for _, readings in self.samples), strict=True)
        known = ([value for value in column if value is not None] for column in columns)
        return Readings(*(median_low(values) if values else None for values in known))


class _Load:
    """The jobs' SM utilization on one GPU."""

    def __init__(self) -> None:
        self._by_job: dict[JobKey, float] = {}
        self._busiest: dict[JobKey, tuple[float, int]] = {}  # each job's busiest process: its utilization and pid

    def add(self, job: JobKey, pid: int, utilization: float) -> None:
        self._by_job[job] = self._by_job.get(job, 0) + utilization
        self._busiest[job] = max(self._busiest.get(job, (0, 0)), (utilization, pid))

    def beside(self, job: JobKey) -> tuple[float, int | None]:
        """The utilization of the other jobs, and the pid of their busiest process. Call it after the last `add`."""
        if self._by_job.keys() <= {job}:
            return 0.0, None
        total, (first, *second) = self._total_and_busiest_jobs
        return total - self._by_job.get(job, 0), self._busiest[second[0] if first == job else first][1]

    @cached_property
    def _total_and_busiest_jobs(self) -> tuple[float, list[JobKey]]:
        """One of the two jobs with the busiest processes is any job's neighbour."""
        return sum(self._by_job.values()), nlargest(2, self._busiest, key=self._busiest.__getitem__)


def ranks_by_job(report: NodeReport, now: float) -> Iterator[tuple[JobKey, list[Rank]]]:
    """Each rank has the report's sample. MIG instances are left out, since the readings are those of a whole card."""
    processes = {process.pid: process for process in report.processes if not process.system}
    keys = {pid: job_key(process.job, process.user) for pid, process in processes.items()}
    rates = [0 if port.up is False else port.gigabits_per_second for port in report.ports]
    gigabits = tuple(rate for rate in rates if rate is not None)
    # Each allocation is visited once, since a node may have thousands of jobs.
    held: dict[JobKey, list[tuple[Gpu, Allocation]]] = defaultdict(list)
    loads: dict[str, _Load] = defaultdict(_Load)
    for gpu in report.gpus:
        for allocation in () if gpu.mig_enabled or gpu.fault else gpu.allocations or ():
            if key := keys.get(allocation.pid):
                held[key].append((gpu, allocation))
                if allocation.sm_utilization:
                    loads[gpu.uuid].add(key, allocation.pid, allocation.sm_utilization)
    for key, allocations in held.items():
        memory = {(gpu.uuid, allocation.pid): allocation.memory_used for gpu, allocation in allocations}
        ranks = []
        for pid, gpu in rank_gpus_among(allocations).items():
            others, busiest = loads[gpu.uuid].beside(key)
            readings = Readings(gpu.utilization, gpu.memory_utilization, gpu.sm_clock_mhz, others)
            neighbour = None if busiest is None else processes[busiest]
            used = memory[gpu.uuid, pid]
            ranks.append(Rank(report.node, processes[pid], gpu, used, neighbour, gigabits, [(now, readings)]))
        yield key, ranks
