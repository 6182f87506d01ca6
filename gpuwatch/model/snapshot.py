"""One node's raw facts at one moment: a line of a recording."""

from msgspec import Struct, structs

from gpuwatch.model.exits import OomKill, ProcessExit, without_log_text
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.host_use import HostReading
from gpuwatch.model.lease import Lease
from gpuwatch.model.network import Port, Sxid
from gpuwatch.model.process import Process
from gpuwatch.model.schedulers import SchedulerFacts

RELEASED = "released"  # the reason while an admin has had the agent close the GPUs


class DriverProblem(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What is wrong with the driver. After an upgrade, a collector that was already running may still read GPUs."""

    reason: str  # no_library, no_driver, version_mismatch, no_permission, no_gpus, hang, error or released
    message: str  # one sentence for people
    kernel_module_version: str | None = None
    library_version: str | None = None
    pci_gpus: int = 0  # NVIDIA GPUs on the PCI bus, less those that are meant for virtual machines
    module_loaded: bool | None = None
    rival_module: str | None = None  # another kernel module that has the GPUs, such as nouveau
    platform: str | None = None  # where the collector runs: host, docker, podman, kubernetes, gke or bottlerocket


class Visibility(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What hides things from the collector. The defaults mean nothing does."""

    pid_namespace: bool = False  # it runs outside the host's PID namespace
    hidepid: bool = False  # /proc hides other users' processes from it
    environments: bool = False  # it was refused other users' environments and memory maps
    apparmor: str | None = None  # the profile that confined it when they were refused
    slurm_private_data: str | None = None  # its user, if Slurm hides other users' jobs from that user
    grpc: str | None = None  # why gRPC cannot be imported, on a node with a kubelet
    kernel_log: str | None = None  # the path of the kernel log, if that cannot be opened
    gpm: bool = False  # the driver refuses it the GPUs' performance counters


class Snapshot(Struct, frozen=True, kw_only=True, omit_defaults=True):
    time: float  # Unix seconds
    gpus: tuple[Gpu, ...]
    processes: tuple[Process, ...]  # those on a GPU, and their ancestors
    # How far the wall clock was stepped since the previous snapshot, if the collector saw it happen.
    clock_step: float = 0
    boot_id: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None  # the newest CUDA that the driver supports
    driver_problem: DriverProblem | None = None
    denied_gpus: tuple[int, ...] = ()  # the indices of those left out because the collector may not open them
    host_memory_total: int | None = None
    host_memory_available: int | None = None
    host_readings: tuple[HostReading, ...] = ()  # taken every `collect.host_interval`, and repeated in between
    hidden_by: Visibility = Visibility()
    schedulers: SchedulerFacts = SchedulerFacts()
    leases: tuple[Lease, ...] = ()
    ports: tuple[Port, ...] = ()
    sxids: tuple[Sxid, ...] = ()  # new since the last snapshot
    fabric_manager_running: bool | None = None  # None on a node without NVSwitches, or where processes are hidden
    growing_logs: tuple[int, ...] = ()  # the pids that were seen to write to their logs since the previous snapshot
    awaited_exits: tuple[int, ...] = ()  # the pids that have left the GPUs, and whose logs are about to be read
    exits: tuple[ProcessExit, ...] = ()  # new since the previous snapshot
    oom_kills: tuple[OomKill, ...] = ()  # new since the previous snapshot

    @property
    def is_released(self) -> bool:
        return self.driver_problem is not None and self.driver_problem.reason == RELEASED

    @property
    def may_miss_processes(self) -> bool:
        """Whether a process that is not listed may still be running, on a GPU that could not be read."""
        return not self.gpus or any(gpu.allocations is None for gpu in self.gpus)

    def without_log_text(self) -> "Snapshot":
        """Returns the snapshot as a recording holds it, since recordings are passed around."""
        if not self.exits:
            return self
        exits = (structs.replace(each, findings=without_log_text(each.findings)) for each in self.exits)
        return structs.replace(self, exits=tuple(exits))
