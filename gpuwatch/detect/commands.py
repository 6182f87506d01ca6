"""The commands that fixes give, in the terms of the job's scheduler or runtime."""

from gpuwatch.model.job import Job

# These start a new pod in place of one that is deleted, and can be scaled down instead.
_SCALABLE_KINDS = ("Deployment", "StatefulSet", "ReplicaSet", "Rollout", "LeaderWorkerSet")


def _kubectl(job: Job, verb: str) -> str:
    """Until the kubelet has named the pod, its reader must fill the names in."""
    return f"kubectl -n {job.namespace or 'NAMESPACE'} {verb}"


def process_command(command: str, pid: int | str, job: Job | None, node: str | None = None) -> str:
    """Reads on from "with". `command` has PID where the pid belongs.

    A pod's owner has no shell on the node, where our pids are valid, and so must look the pid up inside the pod.
    """
    if job is None or job.kind != "kubernetes":
        return f"`{command.replace('PID', str(pid))}`" + (f" on {node}" if node else "")
    container = f" -c {job.container}" if job.container else ""
    shell = f"{_kubectl(job, 'exec')} -it {job.pod or 'POD'}{container} -- sh"
    return f"`{command}` in `{shell}`, where `ps` shows its pid"


def gpu_request(job: Job, count: int) -> str | None:
    """How a job asks its scheduler for this many GPUs, or None if it has no scheduler."""
    return {"slurm": f"`--gres=gpu:{count}`", "kubernetes": f"`nvidia.com/gpu: {count}`"}.get(job.kind)


def end_job(job: Job) -> str | None:
    """Reads on from "end it with". None if no scheduler or runtime runs the job."""
    if job.kind == "kubernetes":
        return end_pod(job)
    command = {"slurm": "scancel", "docker": "docker stop", "podman": "podman stop"}.get(job.kind)
    return command and f"`{command} {job.id}`"


def end_pod(job: Job) -> str:
    """Reads on from "end it with"."""
    delete_pod = f"`{_kubectl(job, 'delete')} pod {job.pod or 'POD'}`"
    kind = job.workload_kind
    if kind is None or kind == "CronJob":
        return delete_pod
    target = f"{kind.lower()}/{job.workload}"
    if kind in _SCALABLE_KINDS:
        return f"`{_kubectl(job, 'scale')} {target} --replicas=N`, since its {kind} would replace a deleted pod"
    return (
        f"{delete_pod}, or end its whole {kind}, which may replace the pod, with `{_kubectl(job, 'delete')} {target}`"
    )
