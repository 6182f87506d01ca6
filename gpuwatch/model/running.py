"""The jobs on a node, and the GPUs that each is on."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec import Struct, structs

from gpuwatch.model.job import Job
from gpuwatch.model.report import NodeReport

JobFilter = Callable[[str | None, Job], bool]


class Placement(Struct, frozen=True, kw_only=True):
    """A job on one GPU. With no pids, the GPU was granted and is not used."""

    node: str
    gpu: int
    gpu_uuid: str
    gpu_name: str | None
    memory_total: int | None
    granted: bool | None = None  # null when nothing says which GPUs the job was given
    pids: list[int]
    memory_used: int | None = None
    sm_utilization: float | None = None
    stale: bool = False  # its node is not reporting, so the job may have left, and the readings are null
    last_seen: float | None = None  # when its node last reported, if it is stale


class RunningJob(Struct, frozen=True, kw_only=True):
    job: Job
    user: str | None
    command: str | None = None
    started_at: float | None = None
    placements: list[Placement]
    stale: bool = False  # none of its nodes is reporting, so it may have ended


def jobs_on(report: NodeReport, wanted: JobFilter) -> Iterator[RunningJob]:
    members = defaultdict(list)
    granted: dict[tuple[str | None, Job], set[str]] = defaultdict(set)
    for process in report.processes:
        members[process.user, process.job].append(process)
        if process.grant:
            granted[process.user, process.job].update(process.grant.gpu_uuids)
    for reservation in report.reservations:
        granted[reservation.user, reservation.job].update(reservation.gpu_uuids)
    for user, job in members | granted:
        if wanted(user, job):
            first = min(members[user, job], key=lambda process: process.start_time or 0, default=None)
            pids = {process.pid for process in members[user, job]}
            yield RunningJob(
                job=job,
                user=user,
                command=first.command if first else None,
                started_at=first.start_time if first else None,
                placements=list(_placements(report, pids, granted.get((user, job)))),
            )


def stale_jobs(report: NodeReport, last_seen: float | None) -> Iterator[RunningJob]:
    """The jobs in a silent node's last report. The hub saves them, so their command lines are left out."""
    for running in jobs_on(report, lambda _user, _job: True):
        placements = [
            structs.replace(placement, memory_used=None, sm_utilization=None, stale=True, last_seen=last_seen)
            for placement in running.placements
        ]
        yield structs.replace(running, command=None, placements=placements, stale=True)


def _placements(report: NodeReport, pids: set[int], granted: set[str] | None) -> Iterator[Placement]:
    for gpu in report.gpus:
        own = [allocation for allocation in gpu.allocations or () if allocation.pid in pids]
        uuids = {gpu.uuid, *(instance.uuid for instance in gpu.mig_instances)}
        is_granted = None if granted is None else bool(granted & uuids)
        memory = [allocation.memory_used for allocation in own if allocation.memory_used is not None]
        utilizations = [allocation.sm_utilization for allocation in own if allocation.sm_utilization is not None]
        if own or is_granted:
            yield Placement(
                node=report.node,
                gpu=gpu.index,
                gpu_uuid=gpu.uuid,
                gpu_name=gpu.name,
                memory_total=gpu.memory_total,
                granted=is_granted,
                pids=[allocation.pid for allocation in own],
                memory_used=sum(memory) if memory else None,
                sm_utilization=min(sum(utilizations), 100) if utilizations else None,
            )
