"""A hub that cannot keep up: what it says while it refuses pushes, and what must not hold them up."""

import logging
import threading

from gpuwatch.hub.main import hub_hooks
from gpuwatch.model.batch import INGEST_PATH
from tests.hub.test_core import batch_of, firing, packed
from tests.support.app import AS_AGENT, local_app


def push_from(hub, address, node):
    body = packed(batch_of(node, hub.now))
    assert hub.client.post(INGEST_PATH, data=body, headers=AS_AGENT, environ_base={"REMOTE_ADDR": address}).json


def wait(hub, seconds):
    jobs = hub_hooks(hub.state, hub.hub).periodic_jobs
    for _ in range(seconds):
        hub.now += 1
        for job in jobs:
            job.run()


def refuse(hub, address, seconds, while_taking=None):
    for _ in range(seconds // 5):
        if while_taking:
            push_from(hub, address, while_taking)
        hub.hub.note_overload(address)
        wait(hub, 5)


def notices(hub):
    return hub.client.get("/api/v1/session").json["notices"]


def test_a_refused_node_is_not_down_a_dead_one_is_and_the_hub_says_everywhere_that_it_cannot_hear(tmp_path, caplog):
    caplog.set_level(logging.INFO, "gpuwatch.hub")
    with local_app(tmp_path, role="hub") as hub:
        push_from(hub, "192.0.2.1", "refused")
        push_from(hub, "192.0.2.2", "dead")
        refuse(hub, "192.0.2.1", 35)
        assert firing(hub) == [("dead", "node_down")]
        assert "The hub is overloaded" in notices(hub)[0]
        assert "gpuwatch_hub_overload_refusals_total 7.0" in hub.client.get("/metrics").text
        refuse(hub, "192.0.2.1", 30)
        assert firing(hub) == [("dead", "node_down"), ("hub", "hub_overloaded")]
        (alert,) = hub.state.alerts.firing("hub")
        assert (alert.severity, alert.summary) == ("critical", "The hub is overloaded, and cannot hear 1 node.")
        for _ in range(7):
            push_from(hub, "192.0.2.1", "refused")
            wait(hub, 10)
        assert (firing(hub), notices(hub)) == ([("dead", "node_down")], [])
    assert [record.levelname for record in caplog.records if "pushes" in record.message] == ["WARNING", "INFO"]


def test_short_overloads_are_no_alert_even_beside_a_node_that_is_long_dead(tmp_path):
    with local_app(tmp_path, role="hub") as hub:
        push_from(hub, "192.0.2.1", "dead")
        wait(hub, 40)
        for _ in range(4):
            push_from(hub, "192.0.2.1", "refused")
            refuse(hub, "192.0.2.1", 45)
        assert hub.client.get("/api/v1/alerts?state=all&kind=hub_overloaded").json["alerts"] == []


def test_refusals_at_a_shared_address_hide_a_dead_node_for_minutes_only_and_a_restart_adds_no_node(tmp_path):
    with local_app(tmp_path, role="hub") as hub:
        push_from(hub, "192.0.2.1", "dead")
        refuse(hub, "192.0.2.1", 325, while_taking="alive")
        assert firing(hub) == [("hub", "hub_overloaded")]
        refuse(hub, "192.0.2.1", 10, while_taking="alive")
        assert "refused pushes from 192.0.2.1" in hub.state.alerts.firing("dead")[0].evidence[1]
    with local_app(tmp_path, role="hub") as hub:
        assert [node["name"] for node in hub.client.get("/api/v1/nodes").json["nodes"]] == ["alive", "dead"]
        wait(hub, 5)
        assert firing(hub) == [("dead", "node_down")]


def test_a_hub_that_takes_no_push_at_all_blames_no_node_then_or_while_they_come_back(tmp_path):
    with local_app(tmp_path, role="hub") as hub:
        for name in ("first", "second", "dead"):
            push_from(hub, "192.0.2.1", name)
        refuse(hub, "192.0.2.1", 400)
        assert firing(hub) == [("hub", "hub_overloaded")]
        refuse(hub, "192.0.2.1", 10, while_taking="first")
        for _ in range(10):
            push_from(hub, "192.0.2.1", "first")
            push_from(hub, "192.0.2.1", "second")
            wait(hub, 10)
        past = hub.client.get("/api/v1/alerts?state=all&kind=node_down").json["alerts"]
        assert [(alert["node"], alert["state"]) for alert in past] == [("dead", "firing")]


def test_pushes_go_on_while_the_inventory_is_saved_and_what_they_add_is_saved_next(tmp_path, monkeypatch):
    saved = []

    def slow_save(data_dir, members):
        pushing = threading.Thread(target=push_from, args=(hub, "192.0.2.2", "second"), daemon=True)
        pushing.start()
        pushing.join(20)
        saved.append((pushing.is_alive(), [member.sender.node for member in members]))
        return True

    monkeypatch.setattr("gpuwatch.hub.core.save_inventory", slow_save)
    with local_app(tmp_path, role="hub") as hub:
        push_from(hub, "192.0.2.1", "first")
        wait(hub, 3)
    assert saved == [(False, ["first"]), (False, ["first", "second"])]


def test_an_evaluation_does_not_wait_for_the_inventory_to_be_saved(tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr("gpuwatch.hub.core.save_inventory", lambda *_: saved.append(True))
    with local_app(tmp_path, role="hub") as hub:
        push_from(hub, "192.0.2.1", "first")
        hub.now += 5
        hub.hub.evaluate()
        assert not saved
        hub.hub.save_if_due()
        assert saved
