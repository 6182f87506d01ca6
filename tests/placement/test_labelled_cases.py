from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.score import read_labels, replay, score_snapshots, thinned
from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.settings import Settings
from gpuwatch.pipeline.node import Pipeline
from tests.support.system import RECORDINGS

LABELS = {label["file"]: label for label in read_labels(RECORDINGS / "placement")}


@cache
def recording(name, folder="placement"):
    return list(read_recording(RECORDINGS / folder / name)[1])


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("name", LABELS)
def test_every_placement_recording_is_judged_as_labelled(name, every):
    assert score_snapshots(recording(name), LABELS[name], every=every).faults == []


@pytest.mark.parametrize("every", [1, 5, 15])
def test_idle_holders_are_told_from_a_server_with_light_work(every):
    [label] = [label for label in read_labels(RECORDINGS / "activity") if label["file"] == "holders.jsonl.gz"]
    assert score_snapshots(recording(label["file"], "activity"), label, every=every).faults == []


def test_each_recorded_holder_is_called_what_it_is():
    changes = replay(recording("holders.jsonl.gz", "activity"), stretch=20)
    summaries = {alert.pids: alert.summary for _, alert in changes if alert.kind == "idle_holder"}
    assert "has been idle" in summaries[1335,]
    assert "is stopped" in summaries[1337,]
    assert "left behind by a dead parent" in summaries[1343,]


def test_the_scorer_notices_a_miss_a_false_alarm_and_a_wrong_pid():
    darknet = LABELS["darknet.jsonl.gz"]
    wrong_pid = {"expect": [darknet["expect"][0] | {"pids": [1]}]}
    assert score_snapshots(recording("ddp.jsonl.gz"), darknet, every=5).faults == ["missed stray_context"]
    assert score_snapshots(recording("darknet.jsonl.gz"), {"expect": []}, every=5).faults == [
        "false stray_context at 20 s"
    ]
    assert score_snapshots(recording("darknet.jsonl.gz"), wrong_pid, every=5).faults == ["pids [420222], wanted [1]"]


def test_the_darknet_story_is_one_alert_that_says_everything():
    (fired_at, alert), (resolved_at, end) = replay(recording("darknet.jsonl.gz"))
    assert (alert.kind, alert.severity, alert.wasted_bytes) == ("stray_context", "critical", 410 << 20)
    assert alert.summary == (
        "darknet (pid 420222, user1) holds 410 MiB on GPU 0 though it works on GPUs 6 and 7, "
        "leaving train.py (pid 420175, user2) only 898 MiB to spare."
    )
    assert "`CUDA_VISIBLE_DEVICES=6,7` with `-gpus 0,1`" in alert.fix
    assert [(victim.user, victim.pids) for victim in alert.at_risk] == [("user2", (420175,))]
    assert (end.id, end.state) == (alert.id, "resolved")
    assert fired_at <= 20
    assert resolved_at <= 240


@pytest.mark.parametrize("keeps_checkpoint", [True, False])
def test_a_restart_neither_resolves_nor_repeats_an_alert(keeps_checkpoint):
    snapshots = recording("ddp-strays.jsonl.gz")
    before = Pipeline("node-01", Settings())
    firing = [before.step(snapshot) for snapshot in snapshots[:20]][-1].firing
    after = Pipeline("node-01", Settings(), firing, before.checkpoint() if keeps_checkpoint else b"")
    steps = [after.step(snapshot) for snapshot in snapshots[40:80]]
    assert [change for step in steps for change in step.changes] == []
    assert [alert.id for alert in steps[-1].firing] == [firing[0].id]


def renumbered(snapshot, indices, pid_of):
    """The same node with its cards in other slots, and other pids."""

    def moved(gpu):
        allocations = tuple(replace(a, pid=pid_of(a.pid)) for a in gpu.allocations)
        return replace(gpu, index=indices[gpu.index], minor=indices[gpu.minor], allocations=allocations)

    def translated(env):
        # Numbers count the whole node only in the outermost of these variables.
        name = next(
            (name for name in ("NVIDIA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES") if name in env), None
        )
        if not name or not env[name][0].isdigit():
            return env
        numbers = ",".join(str(indices[int(number)]) for number in env[name].split(","))
        return {
            key: numbers if value == env[name] and ("GPUS" in key or "VISIBLE" in key) else value
            for key, value in env.items()
        }

    def restarted(process):
        command = tuple(f"{indices[6]},{indices[7]}" if word == "6,7" else word for word in process.command)
        env = process.env and translated(process.env)
        return replace(process, pid=pid_of(process.pid), ppid=pid_of(process.ppid), env=env, command=command)

    processes = map(restarted, snapshot.processes)
    gpus = sorted(map(moved, snapshot.gpus), key=lambda gpu: gpu.index)
    return replace(snapshot, gpus=tuple(gpus), processes=tuple(sorted(processes, key=lambda process: process.pid)))


def evaluations(snapshots, pid_of=int):
    changes = replay(snapshots)
    return sorted((at, a.kind, a.severity, a.gpu_uuids, sorted(map(pid_of, a.pids))) for at, a in changes)


# In fastest-first, the variable counts the cards by speed, which renumbering leaves as it is.
@pytest.mark.parametrize("name", sorted(LABELS.keys() - {"fastest-first.jsonl.gz"}))
@settings(max_examples=4)
@given(data=st.data(), factor=st.integers(2, 1_000_000))
def test_renumbering_gpus_and_pids_changes_no_verdict(name, data, factor):
    snapshots = thinned(recording(name)[:40], 5)
    indices = data.draw(st.permutations(range(len(snapshots[0].gpus))))

    def pid_of(pid):
        return pid if pid == 1 else 2 + pid * factor % 4_194_301  # a prime, so no two pids meet

    assert evaluations([renumbered(snapshot, indices, pid_of) for snapshot in snapshots]) == evaluations(
        snapshots, pid_of
    )
