"""A node as the dashboard, the metrics, history and the hub see it."""

from typing import Annotated

from msgspec import Meta, Struct

from gpuwatch.model.gpu import Gpu
from gpuwatch.model.host_use import JobHostUse
from gpuwatch.model.job import Grant, Job, Reservation
from gpuwatch.model.maintenance import SchedulerDrain
from gpuwatch.model.network import Port
from gpuwatch.model.snapshot import RELEASED, DriverProblem, Visibility


class ProcessReport(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A process that has an allocation."""

    pid: int
    name: str  # such as train.py
    job: Job
    user: str | None = None
    command: str | None = None
    start_time: float | None = None
    state: str | None = None
    grant: Grant | None = None
    system: bool = False  # such as Xorg: it does not make a GPU taken
    rank: int | None = None  # in its distributed job, across all nodes
    local_rank: int | None = None
    cpu_percent: int | None = None  # of one core, since the previous sample
    resident_bytes: int | None = None  # of host memory

    @property
    def has_rank_number(self) -> bool:
        return self.rank is not None or self.local_rank is not None


class NodeReport(Struct, frozen=True, kw_only=True, omit_defaults=True):
    node: str
    time: float
    elapsed: float  # the seconds that this report stands for; 0 for the first, and after a gap
    version: str  # of the agent
    driver_version: str | None = None
    cuda_version: str | None = None
    driver_problem: DriverProblem | None = None
    host_memory_total: int | None = None
    host_memory_available: int | None = None
    # Each allocation's `sm_utilization` is smoothed, since NVML's samples are sparse.
    gpus: Annotated[tuple[Gpu, ...], Meta(max_length=128)] = ()
    processes: tuple[ProcessReport, ...] = ()
    reservations: tuple[Reservation, ...] = ()
    only_for: dict[str, str] = {}  # by UUID: the users and groups for whom `policy.reserved` keeps a GPU, in words
    host_use: tuple[JobHostUse, ...] = ()  # of each job in `processes` whose processes can be read
    awaited_jobs: tuple[str, ...] = ()  # the ids of jobs that have left the GPUs, and whose logs are being read
    ports: tuple[Port, ...] = ()
    fabric_manager_running: bool | None = None
    hidden_by: Visibility = Visibility()
    scheduler_drain: SchedulerDrain | None = None
    trimmed: bool = False  # some processes and reservations were left out so that the report fits a push to the hub
    omitted_alerts: int = 0  # findings that hold and are no alerts, because their owner has too many of that kind

    @property
    def is_released(self) -> bool:
        return self.driver_problem is not None and self.driver_problem.reason == RELEASED

    @property
    def blindness(self) -> str | None:
        """Why not one GPU can be read, if that is so."""
        if any(gpu.allocations is not None or gpu.memory_total is not None for gpu in self.gpus if not gpu.fault):
            return None
        return self.driver_problem.message if self.driver_problem else "No GPU can be read."
