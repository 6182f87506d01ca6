"""What the users of a Kubernetes cluster see: their own names, kubectl in fixes, and no false accusation."""

import json
import re

import msgspec
import pytest

from gpuwatch.alerts.routing import RouteTarget, route
from gpuwatch.cli.status.render import render
from gpuwatch.cli.status.view import Status
from gpuwatch.config.placement import PolicySettings, Reserved
from gpuwatch.config.settings import Settings
from gpuwatch.detect.commands import end_pod
from gpuwatch.model.job import Job
from gpuwatch.model.overview import add_up
from gpuwatch.model.schedulers import SchedulerFacts
from tests.placement.nodes import Node, busy, idle, pod_cgroup, uuid
from tests.placement.pods import pod_with, three_teams
from tests.support.alerts import settings_from
from tests.support.app import AS_ADMIN, local_app
from tests.support.distributed import frames, write_recording
from tests.support.system import run_gpuwatch

CDI = {"NVIDIA_VISIBLE_DEVICES": "void"}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with local_app(tmp_path_factory.mktemp("pods")) as app:
        app.feed(three_teams().snapshots(3600, 30))
        yield app


def test_usage_goes_by_namespace_and_workload(local):
    def held(**query):
        rows = local.client.get("/api/v1/usage", query_string=query).json["rows"]
        return {row["name"]: round(row["held_hours"]) for row in rows}

    assert held(by="user") == {"user1": 2, "serving": 1, "research": 1}
    assert held(by="namespace") == {"research": 3, "serving": 1}
    assert held(by="workload") == {"research/llama": 2, "serving/llama": 1, "research/scratch": 1}
    assert held(by="workload", namespace="serving") == {"serving/llama": 1}
    assert held(by="namespace", workload="llama") == {"research": 2, "serving": 1}
    assert held(by="job", workload="research/llama") == {"research/llama-master-0": 1, "research/llama-worker-0": 1}
    for name in ("research/llama", "research/pytorchjob/llama"):
        jobs = local.client.get("/api/v1/usage/job", query_string={"id": name}).json["jobs"]
        assert [job["pod"] for job in jobs] == ["llama-master-0", "llama-worker-0"]


@pytest.mark.parametrize(
    ("scope", "pods"),
    [
        ({"namespace": "research"}, {"llama-worker-0", "scratch"}),
        ({"workload": "llama"}, {"llama-worker-0", "llama-5d8f7-x2x9q"}),
        ({"workload": "serving/lla*"}, {"llama-5d8f7-x2x9q"}),
        ({"namespace": "research,other", "workload": "llama"}, {"llama-worker-0"}),
        ({"namespace": "research", "job": "scratch"}, {"scratch"}),
        ({"namespace": "llama"}, set()),
    ],
)
def test_a_silence_goes_by_namespace_and_workload(local, scope, pods):
    preview = local.client.get("/api/v1/silences/preview", query_string=scope, headers=AS_ADMIN).json
    assert {alert["job"]["pod"] for alert in preview["alerts"]} == pods


@pytest.mark.parametrize(
    "scope", [{"namespace": ","}, {"workload": "a", "job": "b"}, {"namespace": "a", "workload": "b/c"}]
)
def test_an_unclear_silence_is_refused(local, scope):
    assert local.client.get("/api/v1/silences/preview", query_string=scope, headers=AS_ADMIN).status_code == 400


@pytest.mark.parametrize(
    ("condition", "pods"),
    [
        ('namespaces = ["serv*"]', {"llama-5d8f7-x2x9q"}),
        ('workloads = ["llama"]', {"llama-worker-0", "llama-5d8f7-x2x9q"}),
        ('workloads = ["research/*"]', {"llama-worker-0"}),
        ('labels = { "example.org/team" = "vision" }', {"llama-worker-0"}),
    ],
)
def test_a_route_goes_by_namespace_workload_and_label(local, tmp_path, condition, pods):
    notify = settings_from(tmp_path, f'[[notify.routes]]\n{condition}\nto = ["webhook"]').notify
    slack = [RouteTarget("slack", "slack", is_chat=False)]
    assert {alert.job.pod for alert in local.state.alerts.firing() if not route(alert, notify, slack)} == pods


def test_metrics_and_status_name_the_pod_and_its_workload(local):
    lines = local.client.get("/metrics").text.splitlines()
    labels = 'job_namespace="research"', 'job_workload="llama"', 'user="user1"'
    names = {line.partition("{")[0] for line in lines if all(label in line for label in labels)}
    assert {"gpuwatch_usage_held_seconds_total", "gpuwatch_alert_wasted_bytes"} <= names
    assert any('label_example_org_team="vision"' in line for line in lines if line.startswith("gpuwatch_process_gpu"))

    nodes = [node.summary for node in local.state.cluster.nodes()]
    text = render(
        Status(source="hub", mode="live", now=0, notices=[], alerts=[], totals=add_up(nodes), nodes=nodes, free=[])
    )
    assert "  user1 pod research/llama-master-0 train.py" in text
    assert "  pod serving/llama-5d8f7-x2x9q serve.py" in text and "root" not in text


def test_the_counters_of_a_workload_that_has_ended_are_dropped(tmp_path):
    node = Node(schedulers=lambda time: SchedulerFacts(pods=(pod_with("1", [0], "Job sweep"),) if time < 200 else ()))
    node.run("python a.py", {0: busy(9000)}, cgroup=pod_cgroup(), until=200)
    with local_app(tmp_path) as app:
        for seconds, is_exported in ((3000, True), (4200, False)):
            app.feed(node.snapshots(seconds, 60))
            assert ('job_workload="sweep"' in app.client.get("/metrics").text) == is_exported


@pytest.mark.parametrize("process", [{}, {"state": "T"}, {"parent": 1, "env": {"LOCAL_RANK": "0", "WORLD_SIZE": "2"}}])
@pytest.mark.parametrize("pods", [(pod_with("1", [0], "Deployment llm"),), ()], ids=["named", "unnamed"])
def test_the_fix_for_an_idle_pod_says_kubectl_and_no_host_pid(process, pods):
    node = Node(schedulers=SchedulerFacts(pods=pods))
    pid = node.run("python a.py", {0: idle(9000)}, cgroup=pod_cgroup(), user="root", **process)
    alert = node.one_alert(seconds=2000, interval=100, within=2000)
    assert "kubectl -n " in alert.fix and str(pid) not in alert.fix and "root" not in alert.users


@pytest.mark.parametrize(
    ("kind", "commands"),
    [
        (None, ["delete pod w-0"]),
        ("Deployment", ["scale deployment/w --replicas=N"]),
        ("PyTorchJob", ["delete pod w-0", "delete pytorchjob/w"]),
    ],
)
def test_ending_a_pod_takes_its_controller_into_account(kind, commands):
    job = Job(kind="kubernetes", id="ns/w-0", namespace="ns", pod="w-0", workload=kind and "w", workload_kind=kind)
    assert re.findall(r"`kubectl -n ns (.*?)`", end_pod(job)) == commands


def test_a_stall_across_nodes_names_the_workload_and_the_pod_to_look_in(tmp_path):
    paths = []
    for number, ranks in enumerate([["spins", "spins"], ["spins", "stopped"]]):
        pod = pod_with(str(number), [], "PyTorchJob llama", name=f"llama-{number}")
        snapshots = frames(number, (700, ranks), job=CDI, user="root")
        for snapshot in snapshots:
            snapshot["schedulers"] = msgspec.to_builtins(SchedulerFacts(pods=(pod,)))
            for process in snapshot["processes"]:
                process["cgroup"] = pod_cgroup(str(number))
        paths.append(write_recording(tmp_path / f"{number}.jsonl", number, snapshots))
    alerts = [json.loads(line) for line in run_gpuwatch("replay", "--json", *paths).stdout.splitlines()]
    (whole,) = (alert for alert in alerts if alert["source"] == "hub")
    assert whole["summary"].startswith("PyTorchJob research/llama keeps") and whole["node"] == "node-1"
    assert "kubectl -n research exec -it llama-1 " in whole["fix"]
    assert all("kubectl" in alert["fix"] and not re.search(r"10[0-3]", alert["fix"]) for alert in alerts)


def test_policy_knows_a_pod_by_its_owner():
    node = Node(schedulers=SchedulerFacts(pods=(pod_with("1", [0], owner="user2"),)))
    node.run("python a.py", {0: busy(9000)}, cgroup=pod_cgroup(), user="root")
    for users, alerts in ((("user2",), 0), (("user3",), 1)):
        policy = PolicySettings(reserved=(Reserved(gpus=(0,), users=users),))
        assert len(node.loud(settings=Settings(policy=policy))) == alerts


@pytest.mark.parametrize("env", [CDI, {}, None])
@pytest.mark.parametrize("uses", [{0: busy(9000)}, {}], ids=["busy", "empty"])
def test_kais_fractions_accuse_nobody_without_the_api_server(env, uses):
    placeholder = pod_with("2", [0], namespace="kai-resource-reservation")
    node = Node(schedulers=SchedulerFacts(pods=(pod_with("1", []), placeholder)))
    node.run("python a.py", uses, cgroup=pod_cgroup(), env=env)
    assert node.changes(seconds=2400, interval=100) == []


def test_a_gpu_that_cdi_injected_behind_the_kubelets_back_is_unknown():
    node = Node(schedulers=SchedulerFacts(pods=(pod_with("1", []),)))
    node.run("python a.py", {0: busy(9000)}, cgroup=pod_cgroup(), env=CDI)
    assert node.changes() == []


def test_an_mps_server_that_is_listed_for_its_clients_is_their_work():
    pods = pod_with("1", [f"{uuid(0)}::1"]), pod_with("2", [], namespace="gpu-operator")
    node = Node(schedulers=SchedulerFacts(pods=pods))
    node.run("nvidia-cuda-mps-server", {0: busy(9000)}, cgroup=pod_cgroup("2"), user="root")
    assert node.changes(seconds=2400, interval=100) == []


@pytest.mark.parametrize(
    ("name", "state"), [("NVIDIA GH200 480GB", "free"), ("NVIDIA GB200", "free"), ("NVIDIA H200", "in_use")]
)
def test_the_pages_that_a_grace_superchip_keeps_do_not_make_it_busy(tmp_path, name, state):
    node = Node(gpus=1)
    node.cards[0]["name"], node.unlisted[0] = name, 9000
    with local_app(tmp_path) as app:
        app.feed(node.snapshots(300, 20))
        assert [gpu.state for each in app.state.cluster.nodes() for gpu in each.summary.gpus] == [state]
