"""A simulated node, which gives a snapshot for any time."""

import hashlib
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence

from msgspec import structs

from gpuwatch.demo.cards import SimulatedCard, read_card
from gpuwatch.demo.runs import JobScheduler, RunMetadata, SimulatedRun, metadata_of
from gpuwatch.model.exits import ProcessExit
from gpuwatch.model.finding import Finding, node_finding
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.host_use import HostReading
from gpuwatch.model.process import Process
from gpuwatch.model.schedulers import SchedulerFacts
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.text import GIB, format_size

RunSchedule = Callable[[float], SimulatedRun | None]  # what runs on some of a node's GPUs at a time
FaultInjector = Callable[
    [Gpu, float, float], Gpu
]  # alters a GPU's readings, given the time of the last snapshot and of this

GPUS_PER_NODE = 8
_MIN_OOM_CARD_FRACTION = 0.6
_RESIDENT_BYTES = 6 * GIB  # about what a training process keeps in host memory
_BUSES = ("18", "2A", "3A", "5D", "9A", "AB", "BA", "DB")


class SimulatedNode:
    def __init__(
        self,
        name: str,
        card: SimulatedCard,
        scheduler: JobScheduler,
        schedules: Sequence[RunSchedule],
        faults: dict[int, FaultInjector] | None = None,
    ) -> None:
        self.name = name
        self._card = card
        self._scheduler = scheduler
        self._schedules = schedules
        self._faults = faults or {}
        self._bare_gpus = [
            Gpu(
                index=index,
                minor=index,
                uuid=f"GPU-{uuid.UUID(hashlib.sha256(f'{name}/{index}'.encode()).hexdigest()[:32])}",
                name=card.name,
                pci_bus_id=f"00000000:{_BUSES[index]}:00.0",
                compute_capability=card.compute_capability,
                serial=f"165{zlib.crc32(f'{name}/{index}'.encode()):010}",
                part_number=card.part_number,
                vbios_version=card.vbios_version,
                slot=f"module {index + 1}",
            )
            for index in range(GPUS_PER_NODE)
        ]
        self._metadata: dict[int, tuple[SimulatedRun, RunMetadata]] = {}

    def snapshot(self, time: float, since: float) -> Snapshot:
        """`since` is the time of the snapshot before: events between the two are reported in this one."""
        allocations: list[list[Allocation]] = [[] for _ in self._bare_gpus]
        activity = [0.0 for _ in self._bare_gpus]
        processes: list[Process] = []
        running = [
            (run, self._metadata_of(place, run))
            for place, schedule in enumerate(self._schedules)
            if (run := schedule(time))
        ]
        for run, metadata in running:
            age = time - run.start
            processes.append(metadata.launcher)
            for process, uses in zip(metadata.workers, run.workers, strict=True):
                cpu_seconds = round(min(age, run.asleep_after), 2)
                processes.append(structs.replace(process, cpu_seconds=cpu_seconds, resident_bytes=_RESIDENT_BYTES))
                for use in uses:
                    utilization = round(use.utilization(age))
                    activity[use.gpu] += utilization * use.efficiency(age)
                    allocation = Allocation(
                        pid=process.pid, memory_used=int(use.memory(age)), sm_utilization=utilization
                    )
                    allocations[use.gpu].append(allocation)

        gpus = [read_card(self._card, gpu, allocations[gpu.index], activity[gpu.index]) for gpu in self._bare_gpus]
        for index, fault in self._faults.items():
            gpus[index] = fault(gpus[index], since, time)
        return Snapshot(
            time=time,
            gpus=tuple(gpus),
            processes=tuple(processes),
            driver_version="570.172.08",
            cuda_version="12.8",
            exits=tuple(self._ooms(since, time)),
            host_memory_total=1024 * GIB,
            host_memory_available=(960 - 24 * len(processes)) * GIB,
            host_readings=tuple(_host_reading(run, metadata, time - run.start) for run, metadata in running),
            schedulers=SchedulerFacts(
                slurm_jobs=tuple(metadata.slurm_job for _, metadata in running if metadata.slurm_job),
                pods=tuple(metadata.pod for _, metadata in running if metadata.pod),
            ),
        )

    def _ooms(self, since: float, time: float) -> Iterator[ProcessExit]:
        """A run that ends after it has grown to fill its card has run out of memory, and its log says so."""
        for place, schedule in enumerate(self._schedules):
            if schedule(time) is None and (run := schedule(since)):
                (use, *_), pid = run.workers[0], self._metadata_of(place, run).workers[0].pid
                held = use.memory(since - run.start)
                if held > self._card.share(_MIN_OOM_CARD_FRACTION) and held > 2 * use.memory(60):
                    yield ProcessExit(pid=pid, time=time, findings=(_oom_finding(held),))

    def _metadata_of(self, place: int, run: SimulatedRun) -> RunMetadata:
        if place not in self._metadata or self._metadata[place][0] is not run:
            # The pids look random, and cannot collide with those of the other schedules.
            first_pid = 40_000 + run.number % 4001 * 200 + place * 20
            self._metadata[place] = (
                run,
                metadata_of(run, self._scheduler, [gpu.uuid for gpu in self._bare_gpus], first_pid),
            )
        return self._metadata[place][1]


def _host_reading(run: SimulatedRun, metadata: RunMetadata, age: float) -> HostReading:
    """Each rank keeps a core busy, and its data loaders work as fast as its GPU takes batches."""
    ranks, is_awake = len(run.workers), age < run.asleep_after
    load = run.workers[0][0].utilization(age // 60 * 60) / 100
    return HostReading(
        pids=tuple(process.pid for process in metadata.workers),
        cpus_used=round(is_awake * ranks * (1 + 4 * load), 2),
        cpus_granted=8 * len(run.gpus),
        busiest_process_cpu=100 * is_awake,
        io_wait=round(3 * load, 1),
        ram_used=24 * GIB * ranks,
        ram_limit=96 * GIB * len(run.gpus),
    )


def _oom_finding(held: float) -> Finding:
    return node_finding(
        "oom_capacity",
        "warning",
        f"A request for 512 MiB did not fit on the card, on top of {format_size(held)} in use.",
        ["log: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 512.00 MiB."],
        "If there is none, use a smaller batch.",
    )
