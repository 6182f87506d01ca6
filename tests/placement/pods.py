"""Made-up pods, as the kubelet and the API server would describe them."""

from gpuwatch.model.schedulers import Pod, PodContainer, SchedulerFacts, Workload
from tests.placement.nodes import Node, busy, idle, pod_cgroup, pod_uid, uuid


def pod_with(digit, gpus, workload=None, name="trainer-0", namespace="research", **fields):
    """`gpus` are indices or device ids, and `workload` is like `Deployment llm`."""
    devices = tuple(uuid(gpu) if isinstance(gpu, int) else gpu for gpu in gpus)
    if workload:
        kind, controller = workload.split()
        fields["workload"] = Workload(kind=kind, name=controller, run=controller if kind == "PyTorchJob" else None)
    containers = (PodContainer(name="main", device_ids=devices),)
    return Pod(uid=pod_uid(digit), namespace=namespace, name=name, containers=containers, running=True, **fields)


def three_teams():
    """A training job with one idle pod, an idle server of the same name, and a bare pod that runs nothing."""
    training = {"workload": "PyTorchJob llama", "owner": "user1", "labels": {"example.org/team": "vision"}}
    pods = (
        pod_with("1", [0], name="llama-master-0", **training),
        pod_with("2", [1], name="llama-worker-0", **training),
        pod_with("3", [2], "Deployment llama", name="llama-5d8f7-x2x9q", namespace="serving"),
        pod_with("4", [3], name="scratch"),
    )
    node = Node(schedulers=SchedulerFacts(pods=pods))
    node.run("python train.py", {0: busy(9000)}, cgroup=pod_cgroup("1"), user="root")
    node.run("python train.py", {1: idle(9000)}, cgroup=pod_cgroup("2"), user="root")
    node.run("python serve.py", {2: idle(9000)}, cgroup=pod_cgroup("3"), user="root")
    return node
