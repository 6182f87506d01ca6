"""Pods, from cgroups and the kubelet's answers, and the GPUs that each was given."""

from collections.abc import Sequence

from gpuwatch.model.job import Grant, Job, Reservation
from gpuwatch.model.schedulers import Pod
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.containers import injected_gpus
from gpuwatch.ownership.devices import Uuids, find_uuids, is_part_of_gpu, name_gpus
from gpuwatch.ownership.gpu_processes import Claims, GpuProcess
from gpuwatch.ownership.launchers import run_across_nodes
from gpuwatch.ownership.log_once import warn_once


def kubernetes_claims(snapshot: Snapshot, gpu_processes: Sequence[GpuProcess]) -> Claims:
    pods = snapshot.schedulers.pods
    by_uid = {pod.uid: pod for pod in pods if pod.uid}
    by_container = {container.id: pod for pod in pods for container in pod.containers if container.id}
    claims = Claims()
    for gpu_process in gpu_processes:
        cgroup = gpu_process.cgroup
        if cgroup.runtime != "kubernetes":
            continue
        pod = by_uid.get(cgroup.pod_uid or "") or by_container.get(cgroup.container_id or "")
        pod = pod or _named_by_host(gpu_process, pods) or Pod(uid=cgroup.pod_uid or cgroup.container_id)
        claims.jobs[gpu_process.pid] = job = _job(pod, gpu_process)
        uuids = _gpus_of(pod, snapshot)
        # GPU-sharing schedulers bypass the kubelet, and name the GPU in NVIDIA_VISIBLE_DEVICES instead.
        if uuids or (uuids == () and injected_gpus(gpu_process, snapshot.gpus) is None):
            evidence = f"Kubernetes gave pod {job.id} {name_gpus(uuids, snapshot.gpus)}"
            claims.grants[gpu_process.pid] = Grant(source="kubernetes", gpu_uuids=uuids, evidence=evidence)
    jobs = {job.id: job for job in claims.jobs.values()}
    users = {claims.jobs[each.pid].id: each.user for each in gpu_processes if each.pid in claims.jobs}
    for pod in pods:
        job = _job(pod)
        if (pod.running or job.id in jobs) and (uuids := _gpus_of(pod, snapshot)):
            shared = any(is_part_of_gpu(name) for container in pod.containers for name in container.device_ids or ())
            claims.reservations.append(
                Reservation(job=jobs.get(job.id, job), user=users.get(job.id), gpu_uuids=uuids, shared=shared)
            )
    return claims


def _named_by_host(gpu_process: GpuProcess, pods: Sequence[Pod]) -> Pod | None:
    """The pod-resources API gives no UID. Without the log folders, a pod's host name is the only link to it."""
    matches = [pod for pod in pods if pod.uid is None and pod.name and pod.name == gpu_process.env.get("HOSTNAME")]
    return matches[0] if len(matches) == 1 else None


def _job(pod: Pod, gpu_process: GpuProcess | None = None) -> Job:
    ids = gpu_process.cgroup.container_ids if gpu_process else ()
    containers = [container for container in pod.containers if container.id in ids]
    containers = containers or [container for container in pod.containers if container.device_ids]
    return Job(
        kind="kubernetes",
        id=f"{pod.namespace}/{pod.name}" if pod.name else pod.uid or "unknown",
        name=pod.name or (gpu_process.env.get("HOSTNAME") if gpu_process else None),
        namespace=pod.namespace,
        pod=pod.name,
        container=containers[0].name if len(containers) == 1 else None,
        group=run_across_nodes(gpu_process.process) if gpu_process else None,
    )


def _gpus_of(pod: Pod, snapshot: Snapshot) -> Uuids | None:
    if not pod.containers or any(container.device_ids is None for container in pod.containers):
        return None
    names = [name for container in pod.containers for name in container.device_ids or ()]
    uuids = find_uuids(names, snapshot.gpus)
    if uuids is None and snapshot.gpus:
        warn_once(f"the kubelet gave a pod devices that this node does not show: {', '.join(names)}")
    return uuids
