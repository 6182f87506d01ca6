import pytest

from tests.detect.rig import Rig, gpu, holding, node


def evaluating(t, peak=60):
    """At its peak for the last 20 s of every 300."""
    return holding(100, peak if t % 300 >= 280 else 20)


def after_peaks(count, peak=60):
    return Rig().play(300 * count + 30, lambda t: node(gpu(evaluating(t, peak))))


def beside(neighbour):
    return node(gpu(holding(100, 20), neighbour))


def test_names_the_victim_the_newcomer_and_the_next_peak():
    rig = after_peaks(2).play(30, beside(holding(200, 30)))
    assert (rig.alert.kind, rig.alert.pids) == ("oom_risk", (100,))
    assert rig.alert.summary == (
        "train.py (pid 100, user1) peaks at 60 GiB, which no longer fits on GPU 0 since train.py (pid 200, user2) "
        "took 30 GiB."
    )
    assert "free 10 GiB" in rig.alert.fix
    assert rig.alert.eta_seconds == pytest.approx(880 - rig.now, abs=20)


def test_resolves_when_the_newcomer_leaves():
    rig = after_peaks(2).play(30, beside(holding(200, 30))).play(90, node(gpu(holding(100, 20))))
    assert [state for _, state, _ in rig.story] == ["firing", "resolved"]
    assert not rig.postmortems


def test_resolves_when_the_peak_has_stopped_coming():
    rig = after_peaks(2).play(1200, beside(holding(200, 30)))
    assert [state for _, state, _ in rig.story] == ["firing", "resolved"]


def test_quiet_when_the_peak_still_fits():
    assert not after_peaks(3).play(200, beside(holding(200, 19))).changes


def test_quiet_when_the_peak_came_only_once():
    assert not after_peaks(1).play(200, beside(holding(200, 30))).changes


@pytest.mark.parametrize(("interval", "at", "warns"), [(30, 300, True), (2, 300, False), (30, 30, False)])
def test_a_peak_that_one_sample_caught_counts_only_if_samples_are_sparse_and_the_job_had_settled(interval, at, warns):
    rig = Rig(interval).play(420, lambda t: node(gpu(holding(100, 60 if t == at else 20))))
    rig.play(90, beside(holding(200, 30)))
    assert [(alert.severity, alert.confidence) for alert in rig.firing] == [("warning", "low")] * warns


def test_a_stray_context_is_left_to_its_own_alert_but_a_small_worker_is_not():
    working, resting = beside(holding(200, 0.5)), beside(holding(200, 0.5, utilization=0))
    assert not after_peaks(2, 79.8).play(0, working).play(100, resting).changes
    assert after_peaks(2, 79.8).play(100, working).firing


def test_quiet_for_peaks_that_have_always_taken_turns():
    rig = Rig().play(1800, lambda t: node(gpu(evaluating(t), holding(200, 55 if 100 < t % 300 < 140 else 10))))
    assert not rig.changes
