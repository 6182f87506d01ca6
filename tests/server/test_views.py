import pytest
from msgspec import structs

from gpuwatch.alerts.lifecycle import open_alert
from gpuwatch.alerts.silences import Matcher
from gpuwatch.model.finding import node_finding
from gpuwatch.model.gpu import Allocation, Gpu, MigInstance
from gpuwatch.model.job import Job, Reservation
from gpuwatch.model.report import NodeReport, ProcessReport
from gpuwatch.model.summary import summarize
from gpuwatch.server.cluster import LiveNode
from gpuwatch.text import GIB, MIB
from tests.support.app import local_app
from tests.support.system import RECORDINGS

NODES = {"node-1": "darknet", "node-2": "slurm-constrained", "node-10": "slurm-constrained", "desk": "desktop"}


@pytest.fixture(scope="module")
def get(tmp_path_factory):
    with local_app(tmp_path_factory.mktemp("hub"), role="hub") as local:
        for node, case in NODES.items():
            local.play(RECORDINGS / f"placement/{case}.jsonl.gz", 60, node)
        yield lambda path, **query: local.client.get(f"/api/v1/{path}", query_string=query)


def names(response):
    return [node["name"] for node in response.json["nodes"]]


def test_nodes_come_in_natural_order_a_page_at_a_time(get):
    first = get("nodes", limit=3)
    assert names(first) == ["desk", "node-1", "node-2"]
    last = get("nodes", limit=3, cursor=first.json["next"])
    assert (names(last), last.json["next"]) == (["node-10"], None)
    assert first.json["next"].isalnum(), "a script may put it into a URL as it is"
    assert get("nodes", cursor="node-2").status_code == 400


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ({"user": "user2"}, ["node-1"]),
        ({"job": "382110"}, ["node-2", "node-10"]),
        ({"model": "rtx"}, ["desk"]),
        ({"alert": "stray_context"}, ["node-1"]),
        ({"node": "node-1"}, ["node-1", "node-10"]),
        ({"q": "DARKNET user1"}, ["node-1"]),
        ({"up": "false"}, []),
    ],
)
def test_filters(get, query, found):
    assert names(get("nodes", **query)) == names(get("overview", **query)) == found


@pytest.mark.parametrize(
    ("query", "named"), [({"limit": 0}, "limit"), ({"limit": "x"}, "limit"), ({"usr": "a"}, "usr")]
)
def test_a_bad_parameter_is_named(get, query, named):
    response = get("nodes", **query)
    assert response.status_code == 400
    assert named in response.json["error"]


def test_the_stray_is_marked_on_its_gpu_and_in_the_totals(get):
    gpu = get("nodes/node-1").json["gpus"][0]
    assert [(t["name"], t.get("misplaced", False)) for t in gpu["tenants"]] == [("train.py", False), ("darknet", True)]
    assert gpu["severity"] == "critical"
    assert get("overview").json["totals"]["memory_misplaced"] == 410 * MIB
    assert get("nodes/absent").status_code == 404


def test_free_gpus_fit_the_wish_and_a_desktop_does_not_take_one(get):
    def free(**query):
        return {
            node["node"]: [gpu["index"] for gpu in node["gpus"]] for node in get("free-gpus", **query).json["nodes"]
        }

    assert free(count=4, memory="40 GiB") == dict.fromkeys(["node-2", "node-10"], [0, 1, 4, 5, 6, 7])  # noqa: RUF024
    assert free(model="3090") == {"desk": [0, 1, 3]}
    assert free(count=7) == free(memory="100G") == {}
    assert "not a size" in get("free-gpus", memory="lots").json["error"]


def test_a_job_is_shown_whole_across_its_nodes(get):
    job = get("jobs/382110").json
    places = [(place["node"], place["gpu"], place["granted"]) for place in job["placements"]]
    assert places == [("node-2", 2, True), ("node-2", 3, True), ("node-10", 2, True), ("node-10", 3, True)]
    assert get("jobs", q="3821").json["jobs"] == get("jobs", id="382110").json["jobs"] == [job]
    assert get("jobs", id="3821").json["jobs"] == []
    assert job in get("users/user1").json["jobs"]
    assert get("jobs/1").status_code == 404
    assert {"name": "user2", "jobs": 6, "nodes": 1} in get("users").json["users"]


EMPTY = Gpu(index=0, uuid="GPU-a", memory_total=80 * GIB, memory_used=0, memory_free=79 * GIB, allocations=())
JOB = Job(kind="slurm", id="1")


def report_of(gpu, **facts):
    return NodeReport(node="n", time=0, elapsed=0, version="", gpus=(gpu,), **facts)


@pytest.mark.parametrize(
    ("change", "facts", "state"),
    [
        ({}, {}, "free"),
        ({"allocations": None}, {}, "unknown"),
        ({"fault": "lost"}, {}, "faulty"),
        ({"memory_used": 20 * GIB}, {}, "in_use"),
        ({"utilization": 90}, {}, "in_use"),
        ({"allocations": (Allocation(pid=7),)}, {"processes": (ProcessReport(pid=7, name="x", job=JOB),)}, "in_use"),
        ({}, {"reservations": (Reservation(job=JOB, user=None, gpu_uuids=("GPU-a",)),)}, "reserved"),
    ],
)
def test_a_gpu_is_free_only_when_that_is_certain(change, facts, state):
    assert summarize(report_of(structs.replace(EMPTY, **change), **facts), []).gpus[0].state == state


def test_mig_instances_are_free_one_by_one():
    instances = tuple(MigInstance(uuid=f"MIG-{n}", memory_used=0, memory_free=10 * GIB) for n in range(2))
    gpu = structs.replace(EMPTY, mig_instances=instances, allocations=(Allocation(pid=7, mig_uuid="MIG-0"),))
    assert [instance.uuid for instance in summarize(report_of(gpu), []).gpus[0].free_instances] == ["MIG-1"]


def test_a_large_overview_leaves_out_processes(tmp_path):
    gpu = structs.replace(EMPTY, allocations=(Allocation(pid=7, memory_used=GIB),))
    with local_app(tmp_path, role="hub") as local:
        for number in range(300):
            local.state.cluster.put(LiveNode(f"n{number}", structs.replace(report_of(gpu), node=f"n{number}")))
        whole, one = (local.client.get(f"/api/v1/overview?{query}").json for query in ("", "node=n299"))
    assert (whole["compact"], "tenants" in whole["nodes"][0]["gpus"][0]) == (True, False)
    assert (one["compact"], "tenants" in one["nodes"][0]["gpus"][0]) == (False, True)


def test_nodes_jobs_alerts_and_silences_know_a_job_by_the_same_names(tmp_path):
    job = Job(kind="slurm", id="3107", array_id="3100_7", name="sweep", namespace="lab", container="main")
    report = NodeReport(
        node="node-1", time=1, elapsed=0, version="1", processes=(ProcessReport(pid=1, name="a", job=job),)
    )
    alert = open_alert(structs.replace(node_finding("oom_risk", "warning", "", [], ""), job=job), "node-1", 1)
    with local_app(tmp_path) as local:
        local.state.cluster.put(LiveNode("node-1", report, [alert]))
        local.state.alerts.update("node-1", [alert], [alert])

        def found(route, **query):
            return len(local.client.get(f"/api/v1/{route}", query_string=query).json[route])

        for name in ("3107", "3100_7", "3100", "sweep", "main", "lab"):
            assert [found(route, q=name) for route in ("nodes", "jobs", "alerts")] == [1, 1, 1]
            picked = [found("nodes", job=name), found("alerts", job=name), Matcher(job=name).matches(alert)]
            assert picked == [name not in ("main", "lab")] * 3
