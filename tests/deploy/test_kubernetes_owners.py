"""Pods' workloads, owners and GPUs, read from a real API server with the role that the chart gives the agent."""

import json
import shutil
import time

import pytest
from msgspec import structs

from gpuwatch.collect import kube_api, kubelet
from gpuwatch.collect.kubelet import KubeletSource
from gpuwatch.config.placement import KubernetesSettings
from gpuwatch.model.schedulers import SchedulerFacts
from gpuwatch.ownership.log_once import warn_once
from tests.placement.kubelet_rig import claim, kubelet_folders, pod
from tests.placement.nodes import Node, busy, uuid
from tests.support.system import ROOT, free_port, wait_for

AGENT = "system:serviceaccount:default:owners-gpuwatch-agent"


# It lasts as long as the API server, since a worker may leave this module and come back to it.
@pytest.fixture(scope="session")
def credentials(cluster, tmp_path_factory):
    options = ["--set=image.repository=localhost/gpuwatch", "--show-only=templates/rbac.yaml"]
    manifest = cluster.run("helm", "template", "owners", ROOT / "deploy/helm/gpuwatch", *options).stdout
    cluster.run("kubectl", "create", "-f-", input=manifest)
    create(cluster, *({"kind": "Namespace", "metadata": {"name": name}} for name in ("research", "kai")))
    folder = tmp_path_factory.mktemp("serviceaccount")
    (folder / "token").write_text(cluster.run("kubectl", "create", "token", "owners-gpuwatch-agent").stdout)
    shutil.copy(cluster.certificate, folder / "ca.crt")
    return folder


def create(cluster, *objects):
    """Returns their UIDs."""
    items = {"apiVersion": "v1", "kind": "List", "items": [{"apiVersion": "v1"} | each for each in objects]}
    options = ["-f-", "-o", "jsonpath={.metadata.uid} "]
    return cluster.run("kubectl", "create", *options, input=json.dumps(items)).stdout.split()


def api_pod(name, node, controller=None, spec=None, namespace="research", **metadata):
    if controller:
        version, kind, owner = controller.split()
        reference = {"apiVersion": version, "kind": kind, "name": owner, "uid": "1", "controller": True}
        metadata["ownerReferences"] = [reference]
    spec = {"nodeName": node, "containers": [{"name": "main", "image": "localhost/work"}]} | (spec or {})
    return {"kind": "Pod", "metadata": {"name": name, "namespace": namespace} | metadata, "spec": spec}


class Site:
    """One node of the cluster, with a kubelet whose answers the test gives."""

    def __init__(self, cluster, credentials, rig, monkeypatch):
        self.cluster, self.rig, self.uids = cluster, rig, {}
        self.settings = structs.replace(
            rig.settings,
            api_server=cluster.url,
            credentials_dir=str(credentials),
            owner_keys=("example.org/owner", "user"),
            labels=("team",),
        )
        monkeypatch.setattr(kubelet.ProcessScan, "scan", lambda _: set(self.uids.values()))  # all of its pods run
        monkeypatch.setattr(kube_api, "_REFRESH_SECONDS", 0)

    def add(self, *pods):
        self.uids |= zip((each["metadata"]["name"] for each in pods), create(self.cluster, *pods), strict=True)

    def node(self, name, gpus_by_pod, listed, env=None):
        """Each of those pods has a process of root's on that GPU. `listed` is the pod-resources API's answer."""
        node, self.source = Node(), KubeletSource(self.settings, name)
        for pod_name, gpu in gpus_by_pod.items():
            node.run(
                "python a.py", {gpu: busy(900)}, cgroup=f"/kubepods/pod{self.uids[pod_name]}", user="root", env=env
            )
        with self.rig.serving(listed):
            node.fields["schedulers"] = SchedulerFacts(pods=self.source.read(node.snapshot().processes)[0])
        return node


@pytest.fixture
def site(cluster, credentials, monkeypatch):
    warn_once.cache_clear()
    with kubelet_folders() as rig:
        yield Site(cluster, credentials, rig, monkeypatch)


def given(*gpus):
    return [{"resource_name": "nvidia.com/gpu", "device_ids": list(gpus)}]


def owners_by_pod(node):
    return {owner.job.pod: owner for owner in node.attributed().owners.values()}


def test_the_agents_role_allows_three_reads(cluster, credentials):
    def allowed(user):
        rows = cluster.run("kubectl", "auth", "can-i", "--list", "--no-headers", f"--as={user}").stdout.splitlines()
        return {" ".join(row.split()) for row in rows}

    assert allowed(AGENT) - allowed("system:serviceaccount:default:nobody") == {
        "pods [] [] [list]",
        "nodes [] [] [get]",
        "resourceslices.resource.k8s.io [] [] [list]",
    }


def test_each_controllers_pods_get_their_workload_and_only_ranks_are_one_job(site):
    due, index = int(time.time() // 60), {"batch.kubernetes.io/job-completion-index": "0"}
    leader_worker = {"leaderworkerset.sigs.k8s.io/name": "big", "leaderworkerset.sigs.k8s.io/group-index": "1"}
    launcher = {"training.kubeflow.org/operator-name": "mpi-operator", "training.kubeflow.org/job-name": "pi"}
    cases = [  # the controller, the rest of the pod, and the job's workload and group
        ("apps/v1 ReplicaSet llm-5d8f7", {"labels": {"pod-template-hash": "5d8f7"}}, "Deployment llm None"),
        ("apps/v1 ReplicaSet plain", {}, "ReplicaSet plain None"),
        ("apps/v1 StatefulSet lab", {"spec": {"subdomain": "lab"}}, "StatefulSet lab None"),
        ("apps/v1 StatefulSet big-1", {"labels": leader_worker}, "LeaderWorkerSet big research/leaderworkerset/big-1"),
        ("batch/v1 Job sweep", {"annotations": index}, "Job sweep None"),
        ("batch/v1 Job ddp", {"annotations": index, "spec": {"subdomain": "ddp"}}, "Job ddp research/job/ddp"),
        (f"batch/v1 Job nightly-{due}", {}, "CronJob nightly None"),
        ("batch/v1 Job train-20260301", {}, "Job train-20260301 None"),
        ("batch/v1 Job a-w-0", {"labels": {"jobset.sigs.k8s.io/jobset-name": "a"}}, "JobSet a research/jobset/a"),
        ("batch/v1 Job pi-launcher", {"labels": launcher}, "MPIJob pi research/mpijob/pi"),
        ("kubeflow.org/v1 PyTorchJob llama", {}, "PyTorchJob llama research/pytorchjob/llama"),
        ("ray.io/v1 RayCluster rl", {}, "RayCluster rl research/raycluster/rl"),
        ("batch.volcano.sh/v1alpha1 Job vc", {}, "VCJob vc research/vcjob/vc"),
        (None, {}, "None None None"),
    ]
    site.add(*(api_pod(f"pod-{i}", "node-a", controller, **rest) for i, (controller, rest, _) in enumerate(cases)))
    names = list(site.uids)
    site.add(api_pod("llama-worker-0", "node-b", "kubeflow.org/v1 PyTorchJob llama"))
    owners = owners_by_pod(site.node("node-a", dict.fromkeys(names, 0), [pod(name) for name in names]))
    jobs = [owners[name].job for name in names]
    assert [f"{job.workload_kind} {job.workload} {job.group}" for job in jobs] == [case[2] for case in cases]

    (elsewhere,) = owners_by_pod(site.node("node-b", {"llama-worker-0": 0}, [pod("llama-worker-0")])).values()
    assert elsewhere.job.run == "research/pytorchjob/llama"
    assert list(site.source._api_server.pods) == [site.uids["llama-worker-0"]]  # it asked for its own node's only


def test_owners_labels_and_the_cordon_are_read_and_an_outage_loses_only_the_cordon(site, monkeypatch, caplog):
    create(site.cluster, {"kind": "Node", "metadata": {"name": "node-c"}})
    site.add(
        api_pod("by-label", "node-c", labels={"user": "user1", "team": "vision", "other": "x"}),
        api_pod("by-note", "node-c", labels={"user": "user1"}, annotations={"example.org/owner": " user2@example.org"}),
        api_pod("unowned", "node-c", annotations={"user": ""}),
    )
    site.settings = structs.replace(site.settings, api_server="in-cluster")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(site.cluster.port))
    listed = [pod(name, devices=given(f"{uuid(0)}::{i}")) for i, name in enumerate(site.uids)]
    node = site.node("node-c", {"by-label": 0, "by-note": 0}, listed)
    held = {each.job.pod: (each.user, each.job.labels, each.shared) for each in node.attributed().reservations}
    assert held == {
        "by-label": ("user1", {"team": "vision"}, True),
        "by-note": ("user2@example.org", None, True),
        "unowned": ("research", None, True),
    }
    assert owners_by_pod(node)["by-label"].user == "user1" and site.source.cordoned is False and not caplog.text

    site.cluster.run("kubectl", "cordon", "node-c")
    wait_for(lambda: site.source.read([]) and site.source.cordoned)

    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(free_port()))
    pods, _ = site.source.read(node.snapshot().processes)
    assert [each.owner for each in pods] == ["user1", "user2@example.org"] and site.source.cordoned is None
    assert "cannot list pods at the Kubernetes API server: connection refused" in caplog.text


@pytest.mark.parametrize(
    ("file", "text", "logged"),
    [("token", "expired", "does not accept the token"), ("token", "a\nb", "one line"), ("ca.crt", "", "cannot list")],
)
def test_bad_credentials_are_named_and_the_namespace_is_the_owner(
    site, credentials, tmp_path, caplog, file, text, logged
):
    folder = shutil.copytree(credentials, tmp_path / "credentials")
    (folder / file).write_text(text)
    site.rig.settings = structs.replace(site.settings, credentials_dir=str(folder), node="node-d")
    site.rig.write_checkpoint([uuid(0)])
    assert {owner.user for owner in owners_by_pod(site.rig.node()).values()} == {"research"}
    assert logged in caplog.text


@pytest.mark.parametrize("url", ["http://127.0.0.1:8080", "https://", "incluster"])
def test_the_token_goes_only_to_an_https_url(url):
    with pytest.raises(ValueError, match="api_server must be"):
        KubernetesSettings(api_server=url)


def test_dra_devices_are_identified_by_their_resource_slice(site):
    devices = [
        {"name": "gpu-0", "attributes": {"uuid": {"string": uuid(2)}, "index": {"int": 2}}},
        {"name": "gpu-1-mig-1g5gb-19-0", "attributes": {"parentUUID": {"string": uuid(3)}}},
        {"name": "gpu-2", "attributes": {"uuid": {"string": uuid(1)}}},
        {"name": "gpu-3", "attributes": {"uuid": {"string": uuid(0)}}},
    ]
    pool = {"name": "node-01", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": "gpu.nvidia.com", "nodeName": "node-e", "pool": pool, "devices": devices}
    create(
        site.cluster,
        {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": "e"}, "spec": spec},
    )
    claims = {"resourceClaims": [{"name": "gpu", "resourceClaimName": "claim"}]}
    claimed = {"whole": "gpu-0", "mig": devices[1]["name"], "mps-a": "gpu-2", "mps-b": "gpu-2", "unlisted": "gpu-9"}
    site.add(
        *(api_pod(name, "node-e", spec=claims) for name in (*claimed, "old-kubelet")),
        api_pod("monitor", "node-e", "apps/v1 DaemonSet monitor", spec=claims),
        api_pod("annotated", "node-e", annotations={"nvidia.cdi.k8s.io/container.main": "x/gpu=0"}),
        api_pod("intruder", "node-e"),
    )
    listed = [pod(name, dynamic_resources=[claim("gpu.nvidia.com", device)]) for name, device in claimed.items()]
    listed += [pod("monitor", dynamic_resources=[claim("gpu.nvidia.com", each["name"]) for each in devices])]
    listed += [pod("old-kubelet"), pod("annotated"), pod("intruder")]
    on_gpu = {"whole": 2, "mig": 3, "mps-a": 1, "unlisted": 0, "old-kubelet": 0, "annotated": 0, "intruder": 0}
    node = site.node("node-e", on_gpu, listed)
    assert {name: owner.grant and owner.grant.gpu_uuids for name, owner in owners_by_pod(node).items()} == {
        "whole": (uuid(2),), "mig": (uuid(3),), "mps-a": (uuid(1),), "intruder": (),
        "unlisted": None, "old-kubelet": None, "annotated": None,
    }  # fmt: skip
    shared = {each.job.pod: each.shared for each in node.attributed().reservations}
    assert shared == {"whole": False, "mig": True, "mps-a": True, "mps-b": True}
    assert node.one_alert().job.pod == "intruder"


def test_kais_fractions_are_shares_of_their_placeholders_gpus(site):
    holders = {"a": 1, "b": 2}
    site.add(
        *(api_pod(f"holder-{g}", "node-f", namespace="kai", labels={"runai-gpu-group": g}) for g in holders),
        api_pod("half", "node-f", labels={"runai-gpu-group": "a"}),
        api_pod("waiting", "node-f", labels={"runai-gpu-group": "a"}),
        api_pod("halves", "node-f", labels={"runai-gpu-group/a": "a", "runai-gpu-group/b": "b"}),
        api_pod("early", "node-f", labels={"runai-gpu-group": "c"}),
    )
    listed = [pod(name) for name in ("half", "waiting", "halves", "early")]
    for group, gpu in holders.items():
        containers = [{"name": "resource-reservation", "devices": given(uuid(gpu))}]
        listed.append({"name": f"holder-{group}", "namespace": "kai", "containers": containers})
    node = site.node("node-f", {"half": 1, "halves": 2, "early": 3}, listed, env={"NVIDIA_VISIBLE_DEVICES": "void"})
    grants = {name: owner.grant and owner.grant.gpu_uuids for name, owner in owners_by_pod(node).items()}
    assert grants == {"half": (uuid(1),), "halves": (uuid(1), uuid(2)), "early": None}
    shared = {each.job.pod: each.shared for each in node.attributed().reservations}
    assert shared == {"half": True, "waiting": True, "halves": True}
    assert not node.loud(seconds=2400, interval=60)
