"""A kubelet's folders, checkpoint and pod-resources API, for the scheduler watcher to read."""

import contextlib
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, message_factory
from grpc_tools import protoc

from gpuwatch.collect.schedulers import SchedulerWatcher
from gpuwatch.config.placement import KubernetesSettings, SlurmSettings
from gpuwatch.config.settings import Settings
from tests.placement.nodes import Node, busy, pod_cgroup, pod_uid
from tests.support.system import wait_for


class Kubelet:
    """Its folders, with the pods trainer-0 (UID of ones) and sneak (twos), and a real gRPC server on request."""

    def __init__(self, folder):
        self.folder = folder
        self.settings = KubernetesSettings(kubelet_dir=str(folder), log_dir=str(folder / "log"))
        self.checkpoint = folder / "device-plugins/kubelet_internal_checkpoint"
        for name in ("device-plugins", "pod-resources", "log/containers"):
            (folder / name).mkdir(parents=True)
        for name, digit in [("trainer-0", "1"), ("sneak", "2")]:
            (folder / f"log/pods/research_{name}_{pod_uid(digit)}/main").mkdir(parents=True)
            (folder / f"log/containers/{name}_research_main-{digit * 64}.log").touch()

    def write_checkpoint(self, ids, registered="nvidia.com/gpu", container="main"):
        entry = {"PodUID": pod_uid(), "ContainerName": container, "ResourceName": registered, "DeviceIDs": ids}
        self.checkpoint.write_text(json.dumps({"Data": {"PodDeviceEntries": [entry], "RegisteredDevices": None}}))

    @contextlib.contextmanager
    def serving(self, pods):
        """With `pods` None, it refuses as a kubelet does that is asked too often."""
        proto, descriptors = Path(__file__).with_name("pod_resources.proto"), self.folder / "descriptors"
        assert protoc.main(["protoc", f"-I{proto.parent}", f"--descriptor_set_out={descriptors}", str(proto)]) == 0
        files = descriptor_pb2.FileDescriptorSet.FromString(descriptors.read_bytes()).file
        response = message_factory.GetMessages(files)["v1.Response"]

        def answer(_request, context):
            if pods is None:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
            return response(pod_resources=pods).SerializeToString()

        methods = {"List": grpc.unary_unary_rpc_method_handler(answer)}
        server = grpc.server(
            ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)]
        )
        server.add_insecure_port(f"unix:{self.folder}/pod-resources/kubelet.sock")
        server.start()
        try:
            yield
        finally:
            server.stop(None).wait()

    def node(self, **process):
        """A node with a process of each pod on GPU 0, and the facts that the watcher gathers about them."""
        node = Node()
        for digit in "12":
            node.run("python a.py", {0: busy(900)}, cgroup=pod_cgroup(digit), user="root", **process)
        watcher = SchedulerWatcher(Settings(kubernetes=self.settings, slurm=SlurmSettings(scontrol="/nonexistent")))
        try:
            processes = node.snapshot().processes
            wait_for(lambda: sum(bool(c.id) for pod in watcher.facts(processes).pods for c in pod.containers) == 2)
            node.fields["schedulers"] = watcher.facts(processes)
        finally:
            watcher.close()
        return node

    def grants(self, **process):
        """By job id and container."""
        owners = self.node(**process).attributed().owners.values()
        return {(o.job.id, o.job.container): o.grant and o.grant.gpu_uuids for o in owners}


@contextlib.contextmanager
def kubelet_folders():
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        yield Kubelet(Path(folder))


def pod(name, **container):
    container |= {"name": "main", "cpu_ids": [0, 300], "added_by_a_later_kubelet": 0.5, "added_later_still": 1 << 40}
    return {"name": name, "namespace": "research", "containers": [container]}


def claim(driver, device, **more):
    resource = {"driver_name": driver, "pool_name": "node-01", "device_name": device} | more
    return {"claim_name": "claim", "claim_resources": [resource]}
