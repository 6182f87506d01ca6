"""The processes that are on a GPU, with what every source of ownership needs to know about them."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from gpuwatch.model.contexts import is_context
from gpuwatch.model.job import Grant, Job, Reservation
from gpuwatch.model.process import Process
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.cgroups import Cgroup, read_cgroup

_MAX_ANCESTORS = 32  # the limit also ends the cycle that a reused pid can cause
_NO_CGROUP = Cgroup()


class GpuProcess(Struct):
    process: Process  # with only its pid, if /proc does not show it
    cgroup: Cgroup
    gpu_uuids: list[str]  # the GPUs on which it has a context
    kinds: set[str]  # the kinds of those contexts
    beside_collector: bool = False  # whether it is in the same container or job as the collector
    pod_owner: str | None = None
    awaits_scheduler: bool = False  # it claims a job that the scheduler has yet to confirm or deny

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def user(self) -> str | None:
        """A uid that has no account goes by its number, as in `ps`."""
        return self.process.user or (None if self.process.uid is None else str(self.process.uid))

    @property
    def env(self) -> dict[str, str]:
        return self.process.env or {}

    @property
    def key(self) -> str:
        return "{}@{}".format(*self.process.identity)


class Assignments(Struct):
    """What one source knows: jobs and grants by pid, and the GPUs that it holds for jobs."""

    jobs: dict[int, Job] = {}
    grants: dict[int, Grant] = {}
    users: dict[int, str | None] = {}  # where the owner is not the account that the process runs as
    reservations: list[Reservation] = []


def find_gpu_processes(snapshot: Snapshot, processes: Mapping[int, Process]) -> list[GpuProcess]:
    """Returns the processes that NVML lists on any GPU, oldest first."""
    own = read_cgroup(snapshot.schedulers.own_cgroup)
    by_pid: dict[int, GpuProcess] = {}
    for gpu in snapshot.gpus:
        for allocation in gpu.allocations or ():
            if allocation.pid not in by_pid:
                process = processes.get(allocation.pid) or Process(pid=allocation.pid)
                cgroup = read_cgroup(process.cgroup) or _NO_CGROUP
                beside_collector = cgroup == own
                if beside_collector:  # the collector's own container or job does not count as a job
                    cgroup = _NO_CGROUP
                by_pid[process.pid] = GpuProcess(process, cgroup, [], set(), beside_collector)
            if is_context(allocation):
                by_pid[allocation.pid].gpu_uuids.append(gpu.uuid)
                by_pid[allocation.pid].kinds.add(allocation.kind)
    return sorted(by_pid.values(), key=lambda each: (each.process.start_time or 0, each.pid))


def ancestors_of(process: Process, processes: Mapping[int, Process]) -> Iterator[Process]:
    """Yields the ancestors that the snapshot shows, nearest first."""
    for _ in range(_MAX_ANCESTORS):
        parent = processes.get(process.ppid or 0)
        if parent is None or parent.pid == process.pid:
            return
        yield (process := parent)
