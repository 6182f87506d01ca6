"""What was on a node that stopped reporting is unknown, and has neither ended nor fallen to zero."""

import pytest

from gpuwatch.model.batch import Batch, Sender
from gpuwatch.model.snapshot import DriverProblem
from gpuwatch.text import GIB
from tests.store.building import gpu, holds, report, steady
from tests.support.app import local_app


def push(hub, node, *pids):
    cards = [gpu(holds(pid), index=index, uuid=f"GPU-{node}{index}") for index, pid in enumerate(pids)]
    sender = Sender(node=node, agent_id=node, version="0")
    hub.hub.ingest(Batch(sender=sender, sent_at=hub.now, report=report(hub.now, cards, node=node), firing=()))


def lose_node_b(hub):
    """Job 1 is on both nodes, and job 2 on b alone. Returns when b last reported."""
    push(hub, "b", 1, 2)
    last_seen = hub.now
    for _ in range(50):
        push(hub, "a", 1)
        hub.now += 1
        hub.hub.evaluate()
        hub.hub.save_if_due()
    return last_seen


def check_the_lists(hub, last_seen):
    def get(path):
        return hub.client.get(f"/api/v1/{path}").json

    both, alone = get("jobs")["jobs"]
    facts = [(p["node"], p["stale"], p["last_seen"], p["memory_used"], p["pids"]) for p in both["placements"]]
    assert facts == [("a", False, None, 10 * GIB, [1]), ("b", True, last_seen, None, [1])]
    assert (both["stale"], alone["stale"], alone["job"]["id"]) == (False, True, "2")
    assert get("jobs/2") == alone
    assert get("jobs?node=b")["jobs"] == get("users/user1")["jobs"] == [both, alone]
    assert get("users")["users"] == [{"name": "user1", "jobs": 2, "nodes": 2, "silent_nodes": ["b"]}]
    (node,) = get("overview?job=2")["nodes"]
    assert [(each["state"], each.get("users"), each["last_users"]) for each in node["gpus"]] == [
        ("unknown", None, ["user1"])
    ] * 2
    assert sorted(last["job"]["id"] for last in node["last_jobs"]) == ["1", "2"]


def test_a_silent_nodes_jobs_stay_listed_across_a_restart_until_it_reports_without_them(tmp_path):
    with local_app(tmp_path, role="hub") as hub:
        last_seen = lose_node_b(hub)
        check_the_lists(hub, last_seen)
    with local_app(tmp_path, role="hub") as hub:
        hub.now = last_seen + 60
        assert [job["stale"] for job in hub.client.get("/api/v1/jobs").json["jobs"]] == [True, True]
        push(hub, "a", 1)
        check_the_lists(hub, last_seen)
        push(hub, "b", 1)
        (job,) = hub.client.get("/api/v1/jobs").json["jobs"]
        assert [placement["stale"] for placement in job["placements"]] == [False, False]
        assert hub.client.get("/api/v1/nodes/b").json["last_jobs"] == []


def test_retiring_a_node_drops_its_jobs(tmp_path):
    with local_app(tmp_path, role="hub") as hub:
        lose_node_b(hub)
        hub.hub.retire("b")
        (job,) = hub.client.get("/api/v1/jobs").json["jobs"]
        assert [placement["node"] for placement in job["placements"]] == ["a"]


@pytest.mark.parametrize("reason", ["hang", "released"])
def test_the_jobs_of_a_node_that_can_read_no_gpu_are_unknown_until_it_can(tmp_path, reason):
    def jobs():
        return [(each["job"]["id"], each["stale"]) for each in hub.client.get("/api/v1/jobs").json["jobs"]]

    def has_ended(job_id):
        return hub.client.get(f"/api/v1/usage/job?id={job_id}").json["ended"]

    with local_app(tmp_path, role="hub") as hub:
        hub.state.history.add(steady(int(hub.now) - 60, 60, [gpu(holds(1), holds(2))], node="b"))
        push(hub, "b", 1, 2)
        sender, problem = Sender(node="b", agent_id="b", version="0"), DriverProblem(reason=reason, message="No.")
        for _ in range(2):
            hub.now += 10
            blind = report(hub.now, [], node="b", driver_problem=problem)
            hub.hub.ingest(Batch(sender=sender, sent_at=hub.now, report=blind, firing=()))
            assert (jobs(), has_ended(2)) == ([("1", True), ("2", True)], False)
        for _ in range(50):  # its agent stops too
            hub.now += 1
            hub.hub.evaluate()
        assert not hub.client.get("/api/v1/nodes/b").json["up"]
        assert jobs() == [("1", True), ("2", True)]
        push(hub, "b", 1)
        assert (jobs(), has_ended(2)) == ([("1", False)], True)
