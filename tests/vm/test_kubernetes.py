"""The chart under a real kubelet and containerd, with the settings of NVIDIA's GPU Operator."""

import base64
import shlex

import pytest

from tests.support.manual import commands
from tests.support.system import ROOT
from tests.vm.cluster import apply, get, one_node_cluster, resolve
from tests.vm.daemons import Daemon
from tests.vm.guest import UUIDS

OPERATORS_LABEL = "nvidia.com/gpu.deploy.client"
RUNTIME_CLASS = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "nvidia"},
    "handler": "nvidia",
}
VOLUME = {
    "apiVersion": "v1",
    "kind": "PersistentVolume",
    "metadata": {"name": "hub"},
    "spec": {
        "capacity": {"storage": "1Ti"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": "/srv/volume"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [
            {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]},
        ]}},
    },
}  # fmt: skip
TRAINER = {
    "apiVersion": "apps/v1",
    "kind": "Deployment",
    "metadata": {"name": "llama", "namespace": "research"},
    "spec": {
        "selector": {"matchLabels": {"app": "llama"}},
        "template": {
            "metadata": {"labels": {"app": "llama", "example.org/owner": "user2"}},
            "spec": {"containers": [{
                "name": "main", "image": "localhost/busybox", "imagePullPolicy": "Never",
                "resources": {"limits": {"nvidia.com/gpu": 1}},
            }]},
        },
    },
}  # fmt: skip


@pytest.fixture(scope="module")
def cluster(guest, tmp_path_factory):
    with one_node_cluster(guest, tmp_path_factory.mktemp("cluster")) as cluster:
        guest.run("mkdir /srv/volume")
        apply(cluster, RUNTIME_CLASS, VOLUME)
        cluster.run("kubectl", "label", "node", "node-01", f"{OPERATORS_LABEL}=true")
        yield cluster
        print(cluster.run("kubectl", "get", "events", "--all-namespaces").stdout)


def running(guest, cluster, selector):
    """Waits for the pod, and returns its first container's id."""

    def container():
        statuses = [
            one for pod in get(cluster, "pods", "-l", selector) for one in pod["status"].get("containerStatuses", [])
        ]
        assert not any(one["restartCount"] or "ErrImage" in str(one) for one in statuses), statuses
        return next((one["containerID"].removeprefix("containerd://") for one in statuses if one["ready"]), None)

    return guest.wait(selector, container)


@pytest.fixture(scope="module")
def hub(guest, cluster):
    (install,) = commands("Install the chart", page="kubernetes.md")
    (cluster.folder / "deploy").symlink_to(ROOT / "deploy")
    owner = "--set=agent.config.kubernetes.owner_keys={example.org/owner}"
    cluster.run(*shlex.split(install.replace("\\\n", ""), comments=True), owner)
    running(guest, cluster, "app.kubernetes.io/component=hub")
    (endpoints,) = get(cluster, "endpointslices", "-l", "kubernetes.io/service-name=gpuwatch-hub")
    address = endpoints["endpoints"][0]["addresses"][0]
    resolve(guest, "gpuwatch-hub.gpuwatch.svc.cluster.local", address)
    (secret,) = get(cluster, "secrets", "-l", "app.kubernetes.io/name=gpuwatch")
    with guest.alarm("ls /var/log/pods/gpuwatch_*/*/1.log 2>/dev/null || true"):  # a container has restarted
        yield Daemon(guest, f"{address}:9481", base64.b64decode(secret["data"]["read-token"]).decode())
    print(guest.run("tail --lines 30 /var/log/pods/gpuwatch_*/*/*.log", check=False))


@pytest.fixture(scope="module")
def trainer(guest, cluster):
    """Its pid, and the index of the GPU that the kubelet gave it."""
    cluster.run("kubectl", "create", "namespace", "research")
    apply(cluster, TRAINER)
    container = running(guest, cluster, "app=llama")
    pid = int(guest.run(f"head -n 1 /sys/fs/cgroup/kubepods.slice/*/*/*{container}.scope/cgroup.procs"))
    environment = guest.run(f"cat /proc/{pid}/environ")
    (index,) = (index for index, uuid in enumerate(UUIDS) if uuid in environment)
    return pid, index


def test_the_agent_reports_every_gpu_to_the_hub_and_sees_the_hosts_processes(guest, hub):
    pid = guest.start_as("user1", "sleep 3000", CUDA_VISIBLE_DEVICES="1")
    guest.show_gpus([], [pid])
    assert hub.process(pid, lambda process: "grant" in process)["grant"]["gpu_uuids"] == [UUIDS[1]]
    assert [gpu["uuid"] for gpu in hub.report()["gpus"]] == UUIDS


def test_a_pod_has_the_kubelets_grant_and_the_api_servers_workload_and_owner(guest, hub, trainer):
    pid, index = trainer
    guest.show_gpus(*[[]] * index, [pid])
    process = hub.process(pid, lambda process: "workload" in process["job"] and "grant" in process)
    assert (process["grant"]["source"], process["grant"]["gpu_uuids"]) == ("kubernetes", [UUIDS[index]])
    job = process["job"]
    assert (job["namespace"], job["workload_kind"], job["workload"]) == ("research", "Deployment", "llama")
    assert process["user"] == "user2"
    assert hub.alerts("unassigned_gpu") == []


def test_a_pod_on_a_gpu_that_it_was_not_given_is_reported(guest, hub, trainer):
    pid, index = trainer
    other = (index + 1) % len(UUIDS)
    guest.show_gpus(*([pid] * (each in (index, other)) for each in range(len(UUIDS))))
    alert = hub.alert("unassigned_gpu")
    assert (alert["gpus"], alert["users"]) == ([other], ["user2"])


def test_doctor_runs_in_the_agents_pod(guest, cluster, hub):
    agent = running(guest, cluster, "app.kubernetes.io/component=agent")
    output = guest.run(f"ctr --namespace k8s.io tasks exec --exec-id doctor {agent} gpuwatch doctor 2>&1", check=False)
    assert "H100" in output and "Traceback" not in output


def test_the_cause_of_a_pods_death_is_confirmed_from_its_log(hub, trainer):
    hub.assert_confirms_the_death_of(trainer[0])


def test_the_agent_leaves_while_the_operator_upgrades_the_driver(guest, cluster, hub):
    agent = running(guest, cluster, "app.kubernetes.io/component=agent")
    cluster.run("kubectl", "label", "--overwrite", "node", "node-01", f"{OPERATORS_LABEL}=paused-for-driver-upgrade")
    guest.wait("the pod to go", lambda: not get(cluster, "pods", "-l", "app.kubernetes.io/component=agent"))
    assert agent not in guest.run("ctr --namespace k8s.io tasks list --quiet")


def test_an_agent_that_comes_back_without_the_runtime_class_says_that_it_is_blind(cluster, hub):
    upgrade = ["upgrade", "gpuwatch", "deploy/helm/gpuwatch", "--namespace=gpuwatch", "--reuse-values"]
    cluster.run("helm", *upgrade, "--set=agent.runtimeClassName=")
    cluster.run("kubectl", "label", "--overwrite", "node", "node-01", f"{OPERATORS_LABEL}=true")
    assert hub.alert("monitor_blind", "runtime class")["severity"] != "info"
