"""Against a real Alertmanager."""

import time

import pytest
from msgspec import structs

from gpuwatch.alerts import grouping
from gpuwatch.alerts.silences import Silence
from tests.support.alertmanager import Alertmanager
from tests.support.alerts import make_alert, resolved, revised
from tests.support.system import run_gpuwatch, wait_for


@pytest.fixture
def alertmanager(tmp_path):
    with Alertmanager(tmp_path) as alertmanager:
        yield alertmanager


def test_it_receives_regrades_and_resolves_an_alert(open_manager, alertmanager):
    manager, alert = open_manager(alertmanager__url=alertmanager.url + "/"), make_alert(summary="café <b>\x00")
    manager.update("node1", [alert])
    (active,) = wait_for(alertmanager.active)
    assert active["labels"] == {
        "alertname": "stray_context",
        "source": "gpuwatch",
        "kind": "stray_context",
        "severity": "warning",
        "node": "node1",
        "gpu": "0",
        "uuid": "GPU-node1-0",
        "user": "user1",
        "job_id": "41",
    }
    assert (active["annotations"]["summary"], active["annotations"]["fix"]) == ("café <b>\\x00", alert.fix)
    assert active["generatorURL"] == f"https://gpus.example/watch/alerts/{alert.id}"
    manager.update("node1", [alert := revised(alert, severity="critical")])
    wait_for(lambda: [active["labels"]["severity"] for active in alertmanager.active()] == ["critical"])
    manager.update("node1", [resolved(alert)])
    wait_for(lambda: not alertmanager.active())


@pytest.mark.parametrize("skew", [3600, -3600])
def test_a_node_with_a_wrong_clock_still_fires_and_resolves(open_manager, alertmanager, skew):
    manager, alert = open_manager(alertmanager__url=alertmanager.url), make_alert(started_at=time.time() + skew)
    manager.update("node1", [alert])
    wait_for(alertmanager.active)
    manager.update("node1", [resolved(alert)])
    wait_for(lambda: not alertmanager.active())


def test_an_alert_that_takes_the_place_of_its_like_is_not_ended_with_it(open_manager, alertmanager):
    """An agent that lost its data folder raises the same problem under a new id."""
    manager, old = open_manager(alertmanager__url=alertmanager.url), make_alert(started_at=time.time() - 60)
    manager.update("node1", [old])
    wait_for(alertmanager.active)
    manager.update("node1", [], [new := make_alert()])
    wait_for(lambda: not manager.health().destinations[0].queued)
    assert [active["annotations"]["alert_id"] for active in alertmanager.active()] == [new.id]


def test_the_hubs_alert_keeps_the_labels_meanings_and_lists_its_nodes(open_manager, alertmanager):
    alert = structs.replace(make_alert("stalled_job", "node2"), source="hub", nodes=("node1", "node2"))
    open_manager(alertmanager__url=alertmanager.url).update(None, [alert])
    (active,) = wait_for(alertmanager.active)
    assert (active["labels"]["source"], active["labels"]["node"]) == ("gpuwatch", "node2")
    assert (active["annotations"]["raised_by"], active["annotations"]["nodes"]) == ("hub", "node1,node2")


def test_every_replica_gets_what_fires_again_and_again_unless_it_is_silenced(open_manager, slack, hook, monkeypatch):
    monkeypatch.setattr(grouping, "RESEND_INTERVAL_SECONDS", 0.2)
    manager = open_manager(alertmanager__url=f"{slack.url} {hook.url}/api/v2/alerts")
    manager.update("node1", [make_alert(job="41"), make_alert(job="42")])
    for replica in (slack, hook):
        assert [len(message.json) for message in replica.wait_for(3)[:3]] == [2, 2, 2]
        assert replica.messages[0].path.endswith("s3cretpath/api/v2/alerts")
    assert len(manager.messages()) == 2, "repeats are not worth remembering"
    manager.put_silence(Silence(id="s", reason="", author="", created_at=0, expires_at=time.time() + 600, job="41"))
    wait_for(lambda: [alert["labels"]["job_id"] for alert in hook.messages[-1].json] == ["42"])


def test_the_test_command_reaches_it(alertmanager, monkeypatch):
    monkeypatch.setenv("GPUWATCH_ALERTMANAGER_URL", alertmanager.url)
    assert run_gpuwatch("notify", "test").stdout == "alertmanager: sent\n"
    assert [active["labels"]["alertname"] for active in alertmanager.active()] == ["gpuwatch_test"]
