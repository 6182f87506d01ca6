"""The GPUs that `gpuwatch run` holds for a command. All that the command starts is one job."""

from collections.abc import Mapping, Sequence

from gpuwatch.model.job import Grant, Job, Reservation
from gpuwatch.model.process import Process
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.devices import find_uuids, is_part_of_gpu, name_gpus
from gpuwatch.ownership.gpu_processes import Assignments, GpuProcess, ancestors_of
from gpuwatch.ownership.launchers import program_of, run_across_nodes


def lease_assignments(
    node: str, snapshot: Snapshot, gpu_processes: Sequence[GpuProcess], processes: Mapping[int, Process]
) -> Assignments:
    members: dict[str, list[GpuProcess]] = {str(lease.pid): [] for lease in snapshot.leases}
    for gpu_process in gpu_processes if members else ():
        line = [gpu_process.process, *ancestors_of(gpu_process.process, processes)]
        holders = [gpu_process.env.get("GPUWATCH_LEASE", ""), *(str(process.pid) for process in line)]
        if holder := next((pid for pid in holders if pid in members), None):
            members[holder].append(gpu_process)
    assignments = Assignments()
    for lease in snapshot.leases:
        # Anyone can write a lease, so it applies only to its own user's processes.
        own = [each for each in members[str(lease.pid)] if lease.user in (None, each.user)]
        job = Job(
            kind="lease",
            id=f"{node}:{lease.pid}",
            name=program_of(own[0].process.command) if own else None,
            group=run_across_nodes(own[0].process) if own else None,
        )
        assignments.jobs |= {each.pid: job for each in own}
        if uuids := find_uuids(lease.gpu_uuids, snapshot.gpus):
            evidence = f"gpuwatch run leased it {name_gpus(uuids, snapshot.gpus)}"
            assignments.grants |= {each.pid: Grant(source="lease", gpu_uuids=uuids, evidence=evidence) for each in own}
            shared = any(map(is_part_of_gpu, lease.gpu_uuids))
            instances = tuple(uuid for uuid in lease.gpu_uuids if uuid.startswith("MIG-"))
            assignments.reservations.append(
                Reservation(job=job, user=lease.user, gpu_uuids=uuids, shared=shared, mig_uuids=instances)
            )
    return assignments
