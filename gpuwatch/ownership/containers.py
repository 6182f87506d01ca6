"""Docker's and Podman's containers, and the GPUs that the runtime put into a container."""

from collections.abc import Sequence

from gpuwatch.model.gpu import Gpu
from gpuwatch.model.job import Grant, Job
from gpuwatch.model.schedulers import Container
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.devices import Uuids, find_uuids, name_gpus
from gpuwatch.ownership.gpu_processes import Assignments, GpuProcess
from gpuwatch.ownership.launchers import program_of, run_across_nodes
from gpuwatch.ownership.log_once import warn_once

VARIABLE = "NVIDIA_VISIBLE_DEVICES"
# `void` is also what CDI sets in containers that do have GPUs, and images come with `all`.
_NAMES_NO_GPUS = ("", "all", "void", "none", "/var/run/nvidia-container-devices")
_SHORT_ID_CHARS = 12  # as `docker ps` shows it


def container_assignments(snapshot: Snapshot, gpu_processes: Sequence[GpuProcess]) -> Assignments:
    known = {container.id: container for container in snapshot.schedulers.containers}
    assignments = Assignments()
    # A container's program is that of its oldest process, so that all its processes get the same job.
    programs = {
        each.cgroup.container_id: program_of(each.process.command)
        for each in reversed(gpu_processes)
        if each.process.command
    }
    for gpu_process in gpu_processes:
        container_id, runtime = gpu_process.cgroup.container_id, gpu_process.cgroup.runtime
        if not container_id or not runtime:
            continue
        container = known.get(container_id) or Container(id=container_id)
        name = container.name or container_id[:_SHORT_ID_CHARS]
        assignments.jobs[gpu_process.pid] = Job(
            kind=runtime,
            id=container_id[:_SHORT_ID_CHARS],
            name=container.name or program_of(gpu_process.process.command),
            container=name,
            program=programs.get(container_id) if container.name else None,
            group=run_across_nodes(gpu_process.process),
        )
        requested = find_uuids(container.device_ids, snapshot.gpus) if container.device_ids else None
        if uuids := requested or injected_gpus(gpu_process, snapshot.gpus):
            how = "" if requested else f" ({VARIABLE})"
            evidence = f"Container {name} was given {name_gpus(uuids, snapshot.gpus)}{how}"
            assignments.grants[gpu_process.pid] = Grant(source="container", gpu_uuids=uuids, evidence=evidence)
    return assignments


def injected_gpus(gpu_process: GpuProcess, gpus: Sequence[Gpu]) -> Uuids | None:
    """The GPUs that NVIDIA_VISIBLE_DEVICES names, if it names any."""
    value = gpu_process.env.get(VARIABLE, "").strip()
    if value in _NAMES_NO_GPUS or value.endswith("=all") or gpu_process.beside_collector:
        return None
    if len(gpu_process.cgroup.container_ids) > 1 and not value.startswith(("GPU-", "MIG-")):
        return None  # in a nested container, numbers index the outer container's GPUs and not the node's
    uuids = find_uuids(value.strip(",").split(","), gpus)
    if uuids is None:
        warn_once(f"{VARIABLE}={value} does not name GPUs of this node")
    return uuids


def sees_whole_node(gpu_process: GpuProcess) -> bool:
    """Docker overwrites an image's `all` when it is told which GPUs to give. Podman and Kubernetes may not."""
    cgroup = gpu_process.cgroup
    return cgroup.runtime == "docker" and len(cgroup.container_ids) == 1 and gpu_process.env.get(VARIABLE) == "all"
