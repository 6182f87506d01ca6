import pytest

from gpuwatch.model.summary import summarize
from gpuwatch.server.metrics.alerts import alert_details
from gpuwatch.text import GIB
from tests.detect.rig import Rig, gpu, holding, node


def stepping(*levels, idle_until=0, neighbours=()):
    """`levels` are (from when, GiB) on an 80 GiB card."""

    def snapshot(t):
        held = [gib for at, gib in levels if at <= t][-1]
        return node(gpu(holding(100, held, utilization=50 * (t >= idle_until)), *neighbours))

    return snapshot


def test_a_job_that_has_ratcheted_up_to_near_the_limit_is_shown_with_its_odds():
    rig = Rig(10).play(900, stepping((0, 68), (200, 73), (500, 76)))
    assert rig.story == [("low_headroom", "firing", "info")]
    assert rig.alert.summary == (
        "train.py (pid 100, user1) has 4 GiB of headroom on GPU 0, and has grown by up to 5 GiB at a time since it "
        "warmed up."
    )
    assert "Most such jobs finish" in rig.alert.evidence[-1]


def test_the_headroom_is_exported_and_on_the_gpus_summary_which_counts_no_problem():
    rig = Rig(10).play(400, stepping((0, 70), (200, 76)))
    samples = {sample.name: sample.value for family in alert_details(rig.firing) for sample in family.samples}
    assert samples["gpuwatch_alert_headroom_bytes"] == 4 * GIB
    summary = summarize(rig.pipeline.step(stepping((0, 76))(0)).report, rig.firing)
    assert (summary.severity, summary.gpus[0].severity, summary.gpus[0].headroom_bytes) == (None, None, 4 * GIB)


@pytest.mark.parametrize(
    "job",
    [
        stepping((0, 79.5)),
        stepping((0, 40), (30, 60), (60, 78)),
        stepping((0, 20), (200, 25), (400, 30)),
        stepping((0, 79.7), (300, 79.9)),
        stepping((0, 16), (200, 20), (300, 76), (330, 78)),
        stepping((0, 20), (100, 40), (200, 60), (300, 76), idle_until=290),
    ],
    ids=["full and steady", "warming up", "far from the limit", "creeping", "a late pool", "a slow load, then a pool"],
)
def test_what_is_not_low_headroom(job):
    assert not Rig(10).play(900, job).changes


def test_a_neighbour_takes_headroom_and_gives_it_back():
    levels = (0, 30), (200, 36)
    rig = Rig(10).play(300, stepping(*levels))
    assert not rig.changes
    assert rig.play(60, stepping(*levels, neighbours=[holding(200, 40)])).alert.pids == (100,)
    assert not rig.play(60, stepping(*levels)).firing


def test_memory_that_swings_is_one_alert_and_steps_outlive_a_restart():
    def swinging(t):
        return node(gpu(holding(100, 50 if t % 200 > 40 else 70 if t < 200 else 76)))

    rig = Rig(10).play(500, swinging)
    rig.restart()
    assert rig.play(1000, swinging).story == [("low_headroom", "firing", "info")]
    assert rig.alert.headroom_bytes == 4 * GIB


def test_a_rise_while_the_agent_was_down_is_no_step():
    rig = Rig(10).play(300, stepping((0, 60)))
    rig.restart(down_for=3600)
    assert not rig.play(300, stepping((0, 76))).changes
