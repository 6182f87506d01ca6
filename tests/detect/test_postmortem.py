import json
import re

import pytest
from msgspec.structs import replace

from benchmarks.synthetic import process
from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.settings import Settings
from gpuwatch.pipeline.node import Pipeline
from gpuwatch.text import GIB
from tests.detect.rig import Rig, gpu, holding, node
from tests.support.system import RECORDINGS, run_gpuwatch

EMPTY = node(gpu())


def postmortems_of(snapshots):
    pipeline = Pipeline("node-01", Settings())
    return [record for snapshot in snapshots for record in pipeline.step(snapshot).postmortems]


def recorded(name):
    return list(read_recording(RECORDINGS / f"{name}.jsonl.gz")[1])


def only(rig):
    (record,) = rig.postmortems
    return record.postmortem


@pytest.mark.parametrize(
    ("name", "pid", "cause"),
    [
        ("card-leak", 1152, "growth"),
        ("share-leak-sawtooth", 643, "growth"),
        ("share-leak-kv-cache", 647, "growth"),
        ("card-squeeze", 1220, "neighbour"),
    ],
)
def test_real_ooms_get_their_cause(name, pid, cause):
    (record,) = postmortems_of(recorded(f"memory/{name}"))
    postmortem = record.postmortem
    assert (postmortem.victim.pid, postmortem.likely_cause, len(postmortem.alert_ids)) == (pid, cause, 1)
    assert postmortem.summary.startswith(f"job.py (pid {pid}, root) ended")
    assert (postmortem.confirmed, postmortem.findings) == (False, ())
    assert not re.search(r"(?i)out of memory|ran out|\bOOM", postmortem.summary)


def test_the_recording_holds_the_last_snapshots_whole_and_replays_to_the_same_warning(tmp_path):
    snapshots = recorded("memory/card-leak")
    (record,) = postmortems_of(snapshots)
    file = tmp_path / "postmortem.jsonl.gz"
    file.write_bytes(record.recording)
    assert list(read_recording(file)[1]) == [
        snapshot for snapshot in snapshots if snapshot.time <= record.postmortem.time
    ]
    first = json.loads(run_gpuwatch("replay", file, "--json").stdout.splitlines()[0])
    assert (first["kind"], first["pids"]) == ("oom_risk", [1152])


def test_only_the_last_five_minutes_are_kept(tmp_path):
    rig = Rig().play(1000, node(gpu(holding(100, 79)))).play(0, EMPTY)
    file = tmp_path / "postmortem.jsonl.gz"
    file.write_bytes(rig.postmortems[0].recording)
    assert len(list(read_recording(file)[1])) == 151


def test_a_stray_on_a_tight_card_is_named_as_the_likely_cause():
    snapshots = recorded("placement/darknet")
    last = snapshots[-1]
    tight = max(snapshots, key=lambda snapshot: len(snapshot.gpus[0].allocations))
    victim, stray = sorted(tight.gpus[0].allocations, key=lambda allocation: -allocation.memory_used)
    after = replace(tight, gpus=(replace(tight.gpus[0], allocations=(stray,)), *tight.gpus[1:]))
    ending = [replace(tight if n < 40 else after, time=last.time + 2 * n) for n in range(1, 42)]
    (record,) = postmortems_of(snapshots + ending)
    assert (record.postmortem.victim.pid, record.postmortem.likely_cause) == (victim.pid, "stray")
    assert "darknet" in record.postmortem.summary
    assert "while memory was short" in record.postmortem.summary


def test_a_job_that_ends_on_a_card_that_was_always_full_is_not_blamed():
    postmortem = only(Rig().play(400, node(gpu(holding(100, 79)))).play(4, EMPTY))
    assert postmortem.likely_cause == "unknown"
    assert "may simply have finished" in postmortem.summary


def test_a_leak_that_ends_with_room_to_spare_is_not_blamed():
    rig = Rig().play(700, lambda t: node(gpu(holding(100, 10 + t / 20)))).play(4, EMPTY)
    assert only(rig).likely_cause == "unknown"


def test_a_job_that_ends_on_a_card_with_room_leaves_nothing():
    assert not Rig().play(100, node(gpu(holding(100, 60)))).play(4, EMPTY).postmortems


def test_who_held_what_is_from_before_the_victim_freed_its_memory():
    rig = Rig().play(200, node(gpu(holding(100, 50)))).play(20, node(gpu(holding(100, 50), holding(200, 29))))
    postmortem = only(rig.play(4, node(gpu(holding(100, 2), holding(200, 29)))).play(4, node(gpu(holding(200, 29)))))
    assert (postmortem.likely_cause, postmortem.memory_free) == ("neighbour", GIB)
    assert [(holder.user, holder.memory_used) for holder in postmortem.holders] == [
        ("user1", 50 * GIB),
        ("user2", 29 * GIB),
    ]


def test_the_victim_of_a_neighbours_leak_is_told_so():
    rig = Rig().play(300, lambda t: node(gpu(holding(100, 10 + t / 5), holding(200, 10))))
    postmortem = only(rig.play(2, node(gpu(holding(100, 70)))))
    assert (postmortem.victim.pid, postmortem.likely_cause) == (200, "neighbour")
    assert "pid 100" in postmortem.summary


def test_a_newcomer_that_finds_the_card_taken_has_its_neighbour_as_the_cause():
    taken = holding(100, 78)
    rig = Rig().play(100, node(gpu(taken))).play(6, node(gpu(taken, holding(200, 1.9)))).play(2, node(gpu(taken)))
    assert (only(rig).victim.pid, only(rig).likely_cause) == (200, "neighbour")


def test_an_unreadable_list_or_a_gap_is_no_death():
    full = node(gpu(holding(100, 79)))
    assert not Rig().play(100, full).play(10, node(replace(full.gpus[0], allocations=None))).postmortems
    rig = Rig().play(100, full)
    rig.now += 600
    assert not rig.play(4, EMPTY).postmortems


def test_a_jobs_ranks_make_one_post_mortem():
    processes = [replace(process(100 + n), cgroup="/system.slice/slurmstepd.scope/job_7/step_0") for n in range(4)]
    full = node(*(gpu(holding(100 + n, 78 + n / 2), index=n) for n in range(4)), processes=processes)
    assert only(Rig().play(100, full).play(4, node(*(gpu(index=n) for n in range(4))))).gpu == 3


def test_a_stream_of_short_jobs_on_a_full_card_does_not_flood():
    rig = Rig(5).play(3000, lambda t: node(gpu(holding(100 + t // 30, 79))))
    assert len(rig.postmortems) == 1
    rig = Rig(5).play(3000, lambda t: node(gpu(holding(100, 78), holding(200 + t // 30, 1))))
    assert [record.postmortem.likely_cause for record in rig.postmortems] == ["unknown", "neighbour"]
    assert "while memory was short" in rig.postmortems[1].postmortem.summary
    rig = Rig(5).play(3000, lambda t: node(gpu(holding(100, 78), holding(200 + 100 * (t // 30), 1))))  # many users
    assert 1 < len(rig.postmortems) <= 20


def test_a_server_that_loaded_slowly_and_was_then_stopped_is_not_blamed():
    rig = Rig().play(220, lambda t: node(gpu(holding(100, min(78, 1 + 0.55 * t), utilization=0)))).play(4, EMPTY)
    assert only(rig).likely_cause == "unknown"


def test_a_last_jump_is_the_likely_cause_if_memory_ran_out():
    rig = Rig().play(200, node(gpu(holding(100, 50)))).play(4, node(gpu(holding(100, 79)))).play(4, EMPTY)
    assert only(rig).likely_cause == "growth"
    assert only(rig).summary.endswith("while memory was short: it had just taken 29 GiB more.")


def test_a_process_that_leaves_proc_before_the_gpu_keeps_its_name():
    rig = Rig().play(340, lambda t: node(gpu(holding(100, 10 + t / 5))))
    assert rig.play(4, node(gpu(holding(100, 79)), processes=[])).alert.users == ("user1",)
    victim = only(rig.play(2, EMPTY)).victim
    assert (victim.name, victim.user) == ("train.py", "user1")
