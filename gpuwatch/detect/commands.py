"""The kubectl commands that fixes give for a pod. Its owner has no shell on the node, where our pids are valid."""

from gpuwatch.model.job import Job

# These start a new pod in place of one that is deleted, and can be scaled down instead.
_SCALABLE_KINDS = ("Deployment", "StatefulSet", "ReplicaSet", "Rollout", "LeaderWorkerSet")


def _kubectl(job: Job, verb: str) -> str:
    """Until the kubelet has named the pod, its reader must fill the names in."""
    return f"kubectl -n {job.namespace or 'NAMESPACE'} {verb}"


def pod_shell(job: Job) -> str:
    container = f" -c {job.container}" if job.container else ""
    return f"`{_kubectl(job, 'exec')} -it {job.pod or 'POD'}{container} -- sh`"


def in_pod(job: Job, command: str) -> str:
    """Reads on from "with". `command` has PID where the process's pid inside the pod belongs."""
    return f"`{command}` in {pod_shell(job)}, where `ps` shows its pid"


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
