"""The recent readings of each rank, which are compared by their medians."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median_low

from msgspec import Struct, structs

from gpuwatch.detect.ranks import JobKey, job_key, rank_gpus
from gpuwatch.model.gpu import Gpu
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


def ranks_by_job(report: NodeReport, now: float) -> Iterator[tuple[JobKey, list[Rank]]]:
    """Each rank has the report's sample. MIG instances are left out, since the readings are those of a whole card."""
    processes = {process.pid: process for process in report.processes if not process.system}
    keys = {pid: job_key(process.job, process.user) for pid, process in processes.items()}
    pids: dict[JobKey, set[int]] = defaultdict(set)
    for pid, key in keys.items():
        pids[key].add(pid)
    gpus = [gpu for gpu in report.gpus if not gpu.mig_enabled and not gpu.fault]
    rates = [0 if port.up is False else port.gigabits_per_second for port in report.ports]
    gigabits = tuple(rate for rate in rates if rate is not None)
    for key, own in pids.items():
        ranks = []
        for pid, gpu in rank_gpus(gpus, own).items():
            memory, others = None, []
            for allocation in gpu.allocations or ():
                if allocation.pid == pid:
                    memory = allocation.memory_used
                elif allocation.sm_utilization and keys.get(allocation.pid, key) != key:
                    others.append((allocation.sm_utilization, allocation.pid))
            readings = Readings(gpu.utilization, gpu.memory_utilization, gpu.sm_clock_mhz, sum(u for u, _ in others))
            neighbour = processes[max(others)[1]] if others else None
            ranks.append(Rank(report.node, processes[pid], gpu, memory, neighbour, gigabits, [(now, readings)]))
        if ranks:
            yield key, ranks
