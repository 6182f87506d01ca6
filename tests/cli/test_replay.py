import gzip
import json

import pytest
from click.testing import CliRunner

from gpuwatch import playback
from gpuwatch.cli.main import COMMANDS, main
from tests.support.daemons import Daemon
from tests.support.distributed import frames, write_recording
from tests.support.system import RECORDINGS, free_port, run_gpuwatch

DARKNET = RECORDINGS / "placement/darknet.jsonl.gz"
CONTRACT = {"kind", "severity", "confidence", "gpus", "gpu_uuids", "pids", "users", "job", "summary", "evidence", "fix"}
CONTRACT |= {"id", "state", "started_at", "time", "node"}


def test_json_is_one_alert_a_line_in_the_contracts_shape():
    fired, resolved = map(json.loads, run_gpuwatch("replay", DARKNET, "--json").stdout.splitlines())
    assert fired.keys() >= CONTRACT and "eta_seconds" not in fired
    assert (fired["state"], resolved["state"], resolved["id"]) == ("firing", "resolved", fired["id"])


def test_text_warns_before_the_real_oom_and_ends_with_a_count():
    lines = run_gpuwatch("replay", RECORDINGS / "memory/card-leak.jsonl.gz").stdout.splitlines()
    assert "Memory about to run out" in lines[0]
    assert int(lines[0].split()[-2]) < 101
    assert "snapshots over" in lines[-1]


def test_a_broken_recording_names_its_line_and_a_cut_off_one_replays(tmp_path):
    lines = gzip.decompress(DARKNET.read_bytes()).splitlines(keepends=True)
    (tmp_path / "broken").write_bytes(b"".join([*lines[:4], b"{oops\n", *lines[4:]]))
    (tmp_path / "cut").write_bytes(b"".join(lines[:40])[:-100])
    broken, cut = (run_gpuwatch("replay", tmp_path / name, "--json") for name in ("broken", "cut"))
    assert (broken.returncode, broken.stderr.count("\n"), "line 5" in broken.stderr) == (2, 1, True)
    assert (cut.returncode, "warning" in cut.stderr, json.loads(cut.stdout)["state"]) == (0, True, "firing")


def test_serve_shows_the_recording_as_a_replay_and_sends_nothing(tmp_path):
    env = {"GPUWATCH_SLACK_WEBHOOK": "http://127.0.0.1:9/never"}
    with Daemon("replay", tmp_path, DARKNET, "--serve", env=env) as replay:
        assert replay.json("/api/v1/session")["mode"] == "replay"
        assert [alert["kind"] for alert in replay.json("/api/v1/alerts", state="all")["alerts"]] == ["stray_context"]
        assert len(replay.metric("gpuwatch_gpu_memory_used_bytes")) == 8
        assert replay.metric("gpuwatch_notifications_queued") == []


def test_serve_says_so_when_it_leaves_post_mortems_out(monkeypatch):
    notices = []
    monkeypatch.setattr(playback, "MAX_PER_NODE", 0)
    monkeypatch.setattr(playback, "serve", lambda state, *_: notices.extend(state.notices.values()))
    arguments = [
        "replay",
        str(RECORDINGS / "memory/card-leak.jsonl.gz"),
        "--serve",
        f"--listen=127.0.0.1:{free_port()}",
    ]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert notices == ["Only the latest 0 of node-01's 1 post-mortems are shown. `gpuwatch replay` prints them all."]


def test_every_command_has_help_and_bad_usage_exits_2():
    for name in COMMANDS:
        assert CliRunner().invoke(main, [name, "--help"]).exit_code == 0
        assert CliRunner().invoke(main, [name, "--no-such-flag"]).exit_code == 2


@pytest.fixture
def stalled_job(tmp_path):
    """Two nodes of a job whose rank 3 is stopped, and a third node whose recording ends early."""
    nodes = [[(700, ["spins", "spins"])], [(700, ["idles", "stopped"])], [(100, [])]]
    return [write_recording(tmp_path / f"{n}.jsonl", n, frames(n, *phases)) for n, phases in enumerate(nodes)]


def test_several_recordings_replay_as_a_cluster(stalled_job):
    alerts = [json.loads(line) for line in run_gpuwatch("replay", *stalled_job, "--json").stdout.splitlines()]
    stalls = [(alert["source"], alert["node"], alert["nodes"]) for alert in alerts if alert["kind"] == "stalled_job"]
    assert stalls == [*[("agent", "node-0", ["node-0"])] * 2, ("hub", "node-1", ["node-0", "node-1"])]
    assert [alert["time"] for alert in alerts] == sorted(alert["time"] for alert in alerts)
    text = run_gpuwatch("replay", *stalled_job).stdout
    assert "Stalled job  on node-1 at 600 s, across node-0 and node-1; it explains 2 alerts above" in text


def test_serve_shows_several_recordings_as_a_hub_would(stalled_job, tmp_path):
    with Daemon("replay", tmp_path / "replay", *stalled_job, "--serve") as replay:
        nodes = {node["name"]: (node["up"], node["severity"]) for node in replay.json("/api/v1/nodes")["nodes"]}
        assert nodes == {"node-0": (True, "warning"), "node-1": (True, "warning"), "node-2": (False, "critical")}
        assert [alert["source"] for alert in replay.alerts("stalled_job") if not alert["inhibited"]] == ["hub"]
        assert replay.metric("gpuwatch_cluster_nodes", state="down") == [1]


def test_two_recordings_of_one_node_are_refused_and_one_with_no_name_takes_its_files(tmp_path):
    twice = run_gpuwatch("replay", DARKNET, DARKNET)
    assert (twice.returncode, "both recordings of node-01" in twice.stderr) == (2, True)
    paths = [write_recording(tmp_path / f"gpu{n}.jsonl", n, frames(n, (700, ["spins"])), node=None) for n in range(2)]
    alerts = map(json.loads, run_gpuwatch("replay", *paths, "--json").stdout.splitlines())
    assert {alert["node"] for alert in alerts} == {"gpu0", "gpu1"}


def test_recordings_from_different_times_are_pointed_out(tmp_path):
    paths = [write_recording(tmp_path / f"{n}.jsonl", n, frames(n, (60, ["trains"]), offset=n * 86400)) for n in (0, 1)]
    assert "node-0's recording ends before node-1's begins" in run_gpuwatch("replay", *paths).stderr


def test_an_empty_recording_is_pointed_out(tmp_path):
    paths = [write_recording(tmp_path / f"{n}.jsonl", n, frames(n, (60 * n, ["trains"]))) for n in (0, 1)]
    assert "there is no snapshot of node-0" in run_gpuwatch("replay", *paths).stderr
