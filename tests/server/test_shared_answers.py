"""In a storm, dashboards share the hub's work. What they see must still be recent, right and their own."""

import gzip
import json
from types import SimpleNamespace

import pytest

from gpuwatch.alerts.search import Search
from gpuwatch.config.daemon import ServerSettings
from gpuwatch.config.settings import Settings
from gpuwatch.model.finding import Bystander
from gpuwatch.server.cluster import LiveNode
from gpuwatch.server.privacy import without_others_commands
from tests.store.building import gpu, report
from tests.support.alerts import make_alert, resolved
from tests.support.app import AS_ADMIN, local_app

NODES, GPUS = [f"node{number}" for number in range(100)], 6


@pytest.fixture
def storm(tmp_path, monkeypatch):
    with local_app(tmp_path, Settings(server=ServerSettings(private_commands=True))) as local:
        monkeypatch.setattr("gpuwatch.caching.time", SimpleNamespace(monotonic=lambda: local.now))
        local.state.cluster.overviews.clear()
        local.state.alerts._firing_lists.clear()
        local.firing = [
            make_alert(node=node, gpu=at, job=f"{node}-{at}", users=(f"User{at}",))
            for node in NODES
            for at in range(GPUS)
        ]
        for node in NODES:
            local.state.alerts.update(node, [alert for alert in local.firing if alert.node == node])
            local.state.cluster.put(LiveNode(node, report(local.now, [gpu(index=at) for at in range(GPUS)], node=node)))
        for _ in range(2):
            assert get(local, "alerts")["firing_total"] == get(local, "overview")["totals"]["gpus"] == 600
        yield local


def get(local, path, **query):
    response = local.client.get(f"/api/v1/{path}", query_string=query, headers={"Accept-Encoding": "gzip"})
    return json.loads(gzip.decompress(response.data) if response.content_encoding else response.data)


def test_what_agents_change_shows_within_four_seconds_and_never_twice(storm):
    gone = storm.firing[0]
    storm.state.alerts.update(gone.node, [resolved(gone)])
    storm.state.cluster.put(LiveNode("new", report(storm.now, node="new")))
    assert (get(storm, "alerts")["firing_total"], get(storm, "overview")["totals"]["nodes"]) == (600, 100)
    assert [each["id"] for each in get(storm, "alerts", state="all", limit=1000)["alerts"]].count(gone.id) == 1
    storm.now += 4
    assert (get(storm, "alerts")["firing_total"], get(storm, "overview")["totals"]["nodes"]) == (599, 101)
    assert storm.client.get("/api/v1/overview").json == get(storm, "overview")
    assert [node["name"] for node in get(storm, "overview", q="new")["nodes"]] == ["new"]


def test_pages_are_told_to_ask_less_often_until_the_storm_is_over(storm):
    assert get(storm, "session")["min_poll_seconds"] == 10
    for node in NODES[:50]:
        storm.state.alerts.retire(node)
    assert get(storm, "alerts")["firing_total"] == 300
    assert get(storm, "session")["min_poll_seconds"] == 0


def test_what_people_change_shows_at_once(storm):
    window = {"nodes": "node7", "duration": "1h", "reason": "a new fan", "author": "root"}
    assert storm.client.post("/api/v1/maintenance", json=window, headers=AS_ADMIN).status_code == 200
    assert [each["silenced"] for each in get(storm, "alerts", node="node7")["alerts"]] == [True] * GPUS
    assert [node["name"] for node in get(storm, "overview")["nodes"] if node.get("maintenance")] == ["node7"]
    storm.state.alerts.retire("node8")
    storm.state.cluster.remove("node8")
    assert get(storm, "alerts")["firing_total"] == get(storm, "overview")["totals"]["gpus"] == 594


def test_a_shared_list_finds_what_each_search_would(storm):
    names = {"node": "NODE7", "user": "user3", "concerns": "User3", "job": "node7-2", "gpu": "2", "text": "Node9 gpu 1"}
    for search in [*(Search(**{field: name}) for field, name in names.items()), Search(node="node[3-5]")]:
        pages = [storm.state.alerts.search(search, limit=40)]
        while pages[-1].next:
            pages.append(storm.state.alerts.search(search, limit=40, cursor=pages[-1].next))
        found = sorted(alert.id for page in pages for alert in page.alerts)
        assert found == sorted(alert.id for alert in storm.firing if search.finds(alert)) != []


def test_a_job_finds_the_alerts_that_put_it_at_risk_among_all_the_others(storm):
    victim = storm.firing[-1]
    threat = make_alert(node="new", at_risk=(Bystander(user="user1", job=victim.job, pids=(1,)),))
    storm.state.alerts.update("new", [threat])
    storm.now += 4
    assert [each["id"] for each in get(storm, "alerts", job=victim.job.id)["alerts"]] == [victim.id]
    found = get(storm, "alerts", job=victim.job.id, or_at_risk="true")["alerts"]
    assert {each["id"] for each in found} == {victim.id, threat.id}


def test_readers_of_one_alert_each_get_their_own_view():
    alert = make_alert(users=("alice",), evidence=("Its command says --gpus 1",))
    readers = ["alice", "bob", None, "alice", "bob"]
    shown = [without_others_commands(alert, reader).evidence == alert.evidence for reader in readers]
    assert shown == [reader == "alice" for reader in readers]
