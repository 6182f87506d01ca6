"""Every release's data folder must go on being read. If this fails, add a migration: never make a dump again."""

import pytest

from gpuwatch.collect.recordings import read_recording
from gpuwatch.store.tiers import TIERS
from gpuwatch.text import MIB
from tests.released.dump import RELEASES, load_databases
from tests.support.alerts import settings_from
from tests.support.app import Local, local_app
from tests.support.receivers import MockWebhook
from tests.support.system import wait_for

START, STOPPED = 1_798_160_000, 1_798_164_056


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def local(request, tmp_path, monkeypatch):
    load_databases(request.param, tmp_path / "data")
    monkeypatch.setattr(Local, "now", STOPPED + 60)
    with MockWebhook() as slack:
        settings = settings_from(tmp_path, slack__webhook=slack.url, notify__group_wait="0.1s")
        with local_app(tmp_path, settings) as opened:
            opened.slack = slack
            opened.state.history.maintain()
            yield opened
    assert not list(tmp_path.glob("data/*.corrupt-*"))


def get(local, path, **query):
    response = local.client.get(f"/api/v1/{path}", query_string=query)
    assert response.status_code == 200, response.text
    return response.json


def test_the_first_release_is_there():
    assert "0.1.0" in [release.name for release in RELEASES]


def test_alerts_and_silences(local):
    stray, leak = get(local, "alerts", state="all")["alerts"]
    assert (stray["kind"], stray["state"], stray["pids"]) == ("stray_context", "firing", [420222])
    assert (stray["wasted_bytes"], stray["at_risk"][0]["user"]) == (410 * MIB, "user2")
    assert (leak["kind"], leak["state"], leak["node"]) == ("oom_risk", "resolved", "node-02")
    assert get(local, f"alerts/{stray['id']}")["deliveries"][0]["status"] == "delivered"
    (silence,) = get(local, "silences")["silences"]
    assert (silence["node"], silence["reason"]) == ("rack3-*", "Replacing a switch")
    assert silence["expires_at"] - silence["created_at"] == 30 * 86400


def test_what_was_pending_is_sent_and_what_was_sent_is_not(local):
    manager = local.state.alerts
    manager.announce("weekly-usage-2026-12-21", "GPU usage", ["Again."])
    wait_for(lambda: len(manager.messages()) > 2)
    assert sorted(message.event for message in manager.messages()) == ["announcement", "firing", "missed"]
    assert "Fired and resolved" in local.slack.messages[0].text
    assert manager.health().destinations[0].queued == 0


@pytest.mark.parametrize("step", [tier.seconds for tier in TIERS])
def test_charts_at_every_resolution(local, step):
    chart = get(local, "history/gpu", node="node-01", gpu="0", since=START - 20 * step, until=START + 120, points=40)
    assert chart["step"] == step
    assert max(filter(None, chart["gpu"]["readings"]["memory_used"]["max"])) == 31612 * MIB
    peaks = {(each["name"], each["user"]): max(filter(None, each["peak_memory"])) for each in chart["processes"]}
    assert peaks == {("darknet", "user1"): 410 * MIB, ("train.py", "user2"): 31192 * MIB}


def test_usage_by_the_hour_and_by_the_day(local):
    for since, until in ((START, START + 120), (START - 3 * 86400, "now")):
        report = get(local, "usage", node="node-01", since=since, until=until)
        assert {row["name"]: round(row["held_hours"] * 3600) for row in report["rows"]} == {"user2": 718, "user1": 242}
        assert report["total"]["energy_kwh"] == pytest.approx(192_000 / 3.6e6, rel=0.001)


def test_a_dead_jobs_report_and_its_recording(local, tmp_path):
    job = get(local, "usage/job", id="node-02:1152")
    (postmortem,) = job["postmortems"]
    assert (job["peak_memory"], job["findings"][0]["kind"]) == (143118 * MIB, "oom_risk")
    assert (postmortem["likely_cause"], postmortem["victim"]["name"]) == ("growth", "job.py")
    path = tmp_path / "recording.jsonl.gz"
    path.write_bytes(local.client.get(f"/api/v1/postmortems/{postmortem['id']}/recording").data)
    held = [a.memory_used for snapshot in read_recording(path)[1] for a in snapshot.gpus[0].allocations]
    assert max(held) == 143118 * MIB
