"""Release 0.1.0's own code runs on the data folders of today's agent and hub, which then take them back."""

import io
import subprocess
import sys
import tarfile
import time
from contextlib import ExitStack

import pytest

from gpuwatch.model.kinds import LIVE_KINDS
from tests.nvml_stub.node import StubNode, read_recording
from tests.store.building import HOUR
from tests.support.alerts import make_alert, settings_from
from tests.support.app import Local, local_app
from tests.support.daemons import HURRIED, Daemon
from tests.support.mail import MailServer
from tests.support.system import GPUWATCH, RECORDINGS, ROOT, wait_for
from tests.support.used_folder import fill

RELEASE_COMMIT = "677d9f8"
HEADER, FRAMES = read_recording(RECORDINGS / "placement/darknet.jsonl.gz")
ENV = HURRIED | {"GPUWATCH_INGEST_TOKEN": "the-ingest-token-of-this-test", "GPUWATCH_INTERVAL": "0.5"}


@pytest.fixture
def old_command(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE_COMMIT, "gpuwatch", "web"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks release 0.1.0's commit, {RELEASE_COMMIT}; run `git fetch --unshallow`")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has no filters
        files.extractall(tmp_path / "0.1.0")
    return ["env", f"PYTHONPATH={tmp_path / '0.1.0'}", sys.executable, "-m", "gpuwatch"]


def stored(daemon, since):
    """What both releases show of the data."""
    alerts = daemon.json("/api/v1/alerts", state="all", since=0, limit=1000)["alerts"]
    chart = daemon.json("/api/v1/history/gpu", node="node1", gpu="0", since=since, until=since + HOUR, points=12)
    return {
        # Each start of a hub judges afresh whether a node is down.
        "alerts": {(each["id"], each["kind"], each["state"]) for each in alerts if each["kind"] != "node_down"},
        "silences": {each["id"] for each in daemon.json("/api/v1/silences")["silences"]} - {"works"},
        "nodes": {each["name"]: len(each["gpus"]) for each in daemon.json("/api/v1/nodes")["nodes"]},
        "postmortems": [each["id"] for each in daemon.json("/api/v1/postmortems")["postmortems"]],
        "held_hours": held_hours(daemon, "node1", since),
        "memory": chart["gpu"] and chart["gpu"]["readings"]["memory_used"]["max"],
    }


def held_hours(daemon, node, since):
    return daemon.json("/api/v1/usage", node=node, since=since)["total"]["held_hours"]


def only_todays(hub):
    cards = hub.json("/api/v1/cards")
    return hub.json("/api/v1/maintenance")["maintenance"], cards["total"], cards["total_with_faults"]


def test_a_rollback_and_a_second_upgrade_lose_nothing(tmp_path, old_command, monkeypatch):
    now, mail = int(time.time()), MailServer()  # the mail server is down until the second upgrade
    since = now - HOUR
    monkeypatch.setattr(Local, "now", now)
    with local_app(tmp_path / "hub", settings_from(tmp_path, **mail.flags), role="hub") as local:
        fill(local)
        kinds = [name for name, kind in LIVE_KINDS.items() if kind.found_by == "agent"]
        local.state.alerts.update("node2", [make_alert(kind, "node2", gpu, None) for gpu, kind in enumerate(kinds)])

    with ExitStack() as stack:
        node = stack.enter_context(StubNode(HEADER, [FRAMES[0]]))
        hub = stack.enter_context(Daemon("hub", tmp_path / "hub", env=ENV | mail.variables))
        flags = "--hub", hub.url, "--node", "gpu-1"
        agent = stack.enter_context(Daemon("agent", tmp_path / "agent", *flags, env=ENV | node.env))
        (stray,) = wait_for(lambda: [each for each in hub.alerts("stray_context") if each["node"] == "gpu-1"])
        hub.post("/api/v1/maintenance", {"nodes": "gpu-1", "duration": "1h", "reason": "New fans"})
        wait_for(lambda: agent.json("/api/v1/maintenance")["maintenance"])
        before, todays = stored(hub, since), only_todays(hub)
        assert before["held_hours"] == 1 and before["nodes"]["gpu-1"] == 8 and todays[1:] == (9, 1)
        assert {kind for _, kind, _ in before["alerts"]} >= set(kinds)

        def switch_to(command, **variables):
            """The hub stops first, so that the agent leaves a spool for the other release to send."""
            assert hub.stop() == 0
            # The hub may have acknowledged these, and a stopping agent adds a record only if it has sampled since.
            earlier = set(agent.data_dir.glob("spool/*"))
            wait_for(lambda: set(agent.data_dir.glob("spool/*.history")) - earlier, what="a record that no hub has")
            assert agent.stop() == 0
            assert list(agent.data_dir.glob("spool/*"))
            hub.command = agent.command = command
            hub.env = {name: value for name, value in hub.env.items() if name not in mail.variables} | variables
            hub.start()
            shown = stored(hub, since)
            hours = held_hours(hub, "gpu-1", since)
            agent.start().wait_ready()
            wait_for(lambda: held_hours(hub, "gpu-1", since) > hours and not list(agent.data_dir.glob("spool/*")))
            assert [each["id"] for each in agent.alerts("stray_context")] == [stray["id"]]
            return shown

        old = switch_to(old_command)
        assert hub.request("GET", "/api/v1/cards").status == 404  # it is really the old code
        # Release 0.1.0 shows maintenance as a silence.
        assert old == before | {"silences": before["silences"] | {window["id"] for window in todays[0]} - {"works"}}
        added = hub.post("/api/v1/silences", {"user": "user9", "duration": "1h", "reason": "Made by 0.1.0"})
        hours = held_hours(hub, "gpu-1", since)

        stack.enter_context(mail)
        assert switch_to(GPUWATCH, **mail.variables) == before | {"silences": before["silences"] | {added["id"]}}
        assert only_todays(hub) == todays
        assert held_hours(hub, "gpu-1", since) > hours
        wait_for(lambda: any("It ended" in each.text for each in mail.to("user1")), what="the mail that was pending")
    for daemon in (hub, agent):
        assert "Traceback" not in daemon.log, daemon.log
        assert not list(daemon.data_dir.glob("*.corrupt-*"))
