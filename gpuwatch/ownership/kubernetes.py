"""Pods, from cgroups and the kubelet's answers, and the GPUs that each was given."""

from collections import Counter
from collections.abc import Sequence

from msgspec import structs

from gpuwatch.model.job import Grant, Job, Reservation
from gpuwatch.model.schedulers import Pod
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.containers import VARIABLE, injected_gpus
from gpuwatch.ownership.devices import Uuids, find_uuids, is_part_of_gpu, name_gpus
from gpuwatch.ownership.gpu_processes import Assignments, GpuProcess
from gpuwatch.ownership.launchers import run_across_nodes
from gpuwatch.ownership.log_once import warn_once

# KAI Scheduler and Run:ai take a whole GPU with a placeholder pod there, and give fractions of it to other pods.
_PLACEHOLDER_NAMESPACES = ("kai-resource-reservation", "runai-reservation")
_PLACEHOLDER_CONTAINER = "resource-reservation"  # KAI's namespace can be renamed, but this cannot


def is_placeholder(job: Job) -> bool:
    """Whether the pod only holds a GPU for the pods that share it."""
    return job.namespace in _PLACEHOLDER_NAMESPACES or job.container == _PLACEHOLDER_CONTAINER


def kubernetes_assignments(snapshot: Snapshot, gpu_processes: Sequence[GpuProcess]) -> Assignments:
    pods = snapshot.schedulers.pods
    by_uid = {pod.uid: pod for pod in pods if pod.uid}
    by_container = {container.id: pod for pod in pods for container in pod.containers if container.id}
    placeholders = [pod for pod in pods if pod.running is not False and is_placeholder(_job(pod))]
    shared_out = {uuid for pod in placeholders for uuid in _gpus_of(pod, snapshot) or ()}
    assignments = Assignments()
    for gpu_process in gpu_processes:
        cgroup = gpu_process.cgroup
        if cgroup.runtime != "kubernetes":
            continue
        pod = by_uid.get(cgroup.pod_uid or "") or by_container.get(cgroup.container_id or "")
        pod = pod or _named_by_host(gpu_process, snapshot) or Pod(uid=cgroup.pod_uid or cgroup.container_id)
        assignments.jobs[gpu_process.pid] = job = _job(pod, gpu_process)
        assignments.users[gpu_process.pid] = _user(pod)
        uuids = _gpus_of(pod, snapshot, placeholders)
        if uuids or (uuids == () and not _may_have_gpus_anyway(pod, gpu_process, snapshot, shared_out)):
            share = "a share of " if pod.gpu_groups else ""
            evidence = f"Kubernetes gave pod {job.id} {share}{name_gpus(uuids, snapshot.gpus)}"
            assignments.grants[gpu_process.pid] = Grant(source="kubernetes", gpu_uuids=uuids, evidence=evidence)
    jobs = {job.id: job for job in assignments.jobs.values()}
    assignments.reservations = _reservations(snapshot, jobs, placeholders, gpu_processes)
    return assignments


def _may_have_gpus_anyway(pod: Pod, gpu_process: GpuProcess, snapshot: Snapshot, shared_out: set[str]) -> bool:
    """Whether a pod to which the kubelet lists no GPU may have been given one by other means."""
    variable = gpu_process.env.get(VARIABLE, "").strip()
    return (
        # GPU-sharing schedulers bypass the kubelet, and name the GPU in NVIDIA_VISIBLE_DEVICES instead.
        injected_gpus(gpu_process, snapshot.gpus) is not None
        or (bool(shared_out) and shared_out.issuperset(gpu_process.gpu_uuids))
        # CDI, through which DRA and those schedulers inject a GPU, overwrites the variable with `void`. So an image's
        # `all` that is still there shows that the pod has no claim.
        or variable == "void"
        or (pod.may_have_claims and variable != "all")
    )


def _reservations(
    snapshot: Snapshot, jobs: dict[str, Job], placeholders: Sequence[Pod], gpu_processes: Sequence[GpuProcess]
) -> list[Reservation]:
    """`jobs` are those with a process on a GPU, by id."""
    held = [
        (pod, jobs.get(job.id, job), uuids)
        for pod in snapshot.schedulers.pods
        if ((job := _job(pod)).id in jobs or pod.running) and (uuids := _gpus_of(pod, snapshot, placeholders))
    ]
    holders = Counter(uuid for _, _, uuids in held for uuid in uuids)
    in_use = {uuid for each in gpu_processes for uuid in each.gpu_uuids}
    reservations = []
    for pod, job, uuids in held:
        # A placeholder stands in for the pods that share its GPU only while we know of none.
        if is_placeholder(job) and any(holders[uuid] > 1 or uuid in in_use for uuid in uuids):
            continue
        # A DaemonSet with every GPU and no process on any is a monitor, to which DRA gives access without taking them.
        claims_every_gpu = pod.has_claims and len(uuids) == len(snapshot.gpus)
        if claims_every_gpu and job.workload_kind == "DaemonSet" and job.id not in jobs:
            continue
        shared = any(map(is_part_of_gpu, pod.device_ids)) or bool(pod.gpu_groups) or is_placeholder(job)
        instances = {instance.uuid for gpu in snapshot.gpus for instance in gpu.mig_instances}
        mig_uuids = tuple(pod.device_ids) if instances.issuperset(pod.device_ids) else ()
        reservations.append(Reservation(job=job, user=_user(pod), gpu_uuids=uuids, shared=shared, mig_uuids=mig_uuids))
    # Several pods can refer to one DRA claim, which is how DRA does time-slicing and MPS.
    holders = Counter(uuid for each in reservations for uuid in each.gpu_uuids)
    return [
        structs.replace(each, shared=True) if any(holders[uuid] > 1 for uuid in each.gpu_uuids) else each
        for each in reservations
    ]


def _user(pod: Pod) -> str | None:
    """The uid of a pod's process comes from its image, and names nobody on the node."""
    return pod.owner or pod.namespace


def _named_by_host(gpu_process: GpuProcess, snapshot: Snapshot) -> Pod | None:
    """The pod-resources API gives no UID. Without the log folders, a pod's host name is the only link to it.

    A process can set any host name, so the name counts only if the process is on a GPU that the kubelet gave that pod.
    """
    name = gpu_process.env.get("HOSTNAME")
    matches = [pod for pod in snapshot.schedulers.pods if pod.uid is None and pod.name and pod.name == name]
    is_confirmed = len(matches) == 1 and set(gpu_process.gpu_uuids).intersection(_gpus_of(matches[0], snapshot) or ())
    return matches[0] if is_confirmed else None


def _job(pod: Pod, gpu_process: GpuProcess | None = None) -> Job:
    ids = gpu_process.cgroup.container_ids if gpu_process else ()
    containers = [container for container in pod.containers if container.id in ids]
    containers = containers or [container for container in pod.containers if container.device_ids]
    workload = pod.workload
    group = run_across_nodes(gpu_process.process) if gpu_process else None
    if workload and workload.run:
        group = f"{pod.namespace}/{workload.kind.lower()}/{workload.run}"
    return Job(
        kind="kubernetes",
        id=f"{pod.namespace}/{pod.name}" if pod.name else pod.uid or "unknown",
        name=pod.name or (gpu_process.env.get("HOSTNAME") if gpu_process else None),
        namespace=pod.namespace,
        pod=pod.name,
        container=containers[0].name if len(containers) == 1 else None,
        group=group,
        workload=workload.name if workload else None,
        workload_kind=workload.kind if workload else None,
        labels=pod.labels,
    )


def _gpus_of(pod: Pod, snapshot: Snapshot, placeholders: Sequence[Pod] = ()) -> Uuids | None:
    if pod.gpu_groups and not pod.device_ids:
        # A pod with fractions has the GPUs of the placeholders in its groups.
        gpus_by_group = {group: _gpus_of(each, snapshot) for each in placeholders for group in each.gpu_groups}
        parts = [gpus_by_group.get(group) for group in pod.gpu_groups]
        return tuple(dict.fromkeys(uuid for part in parts for uuid in part or ())) if all(parts) else None
    if not pod.containers or any(container.device_ids is None for container in pod.containers):
        return None
    uuids = find_uuids(pod.device_ids, snapshot.gpus)
    if uuids is None and snapshot.gpus:
        warn_once(f"the kubelet gave a pod devices that this node does not show: {', '.join(pod.device_ids)}")
    return uuids
