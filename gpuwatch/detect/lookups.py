"""Small questions that many detectors ask of an attributed snapshot."""

from collections.abc import Iterable

from msgspec import structs

from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.finding import Bystander
from gpuwatch.model.gpu import Allocation
from gpuwatch.model.job import Job
from gpuwatch.ownership.launchers import program_of


def name_of(attributed: AttributedSnapshot, pid: int) -> str:
    """`train.py (pid 4120, user1)`, or `pid 4120` when /proc does not show it."""
    process, owner = attributed.processes.get(pid), attributed.owners.get(pid)
    user = owner.user if owner else process.user if process else None
    if process is None or not process.command:
        return f"pid {pid} ({user})" if user else f"pid {pid}"
    return f"{program_of(process.command)} (pid {pid}{f', {user}' if user else ''})"


def bystanders(
    attributed: AttributedSnapshot, allocations: Iterable[Allocation] | None, but: Job | None = None
) -> tuple[Bystander, ...]:
    """The jobs that hold these allocations, the one with the largest first."""
    jobs: dict[Job, list[Allocation]] = {}
    for allocation in sorted(allocations or (), key=lambda allocation: -(allocation.memory_used or 0)):
        owner = attributed.owners[allocation.pid]
        if owner.job != but and not owner.system:
            jobs.setdefault(owner.job, []).append(allocation)
    return tuple(
        Bystander(
            user=attributed.owners[held[0].pid].user,
            job=job,
            pids=tuple(allocation.pid for allocation in held),
            memory_used=sum(allocation.memory_used or 0 for allocation in held) or None,
        )
        for job, held in jobs.items()
    )


def with_last_known(attributed: AttributedSnapshot, before: AttributedSnapshot | None) -> AttributedSnapshot:
    """A dying process leaves /proc before it leaves the GPU. It keeps the name and owner that it last had."""
    if before is None or attributed.moment.after_gap:
        return attributed
    faded = {}
    for pid in attributed.owners.keys() & before.owners.keys():
        now, then = attributed.processes.get(pid), before.processes.get(pid)
        if then and then.command and (now is None or (not now.command and now.identity == then.identity)):
            faded[pid] = then
    if not faded:
        return attributed
    owners = attributed.owners | {pid: before.owners[pid] for pid in faded}
    return structs.replace(attributed, processes=attributed.processes | faded, owners=owners)
