"""The forecast on the recordings, and on generated shapes with seeds that the benchmark does not use."""

import pytest

from benchmarks.baselines import Reading, full_card, predict_linear
from benchmarks.forecast import meets_targets, score_family, score_rule
from benchmarks.score import CASES, read_labels, replay
from benchmarks.shapes import HEALTHY, LEAKS, pool, ramp, start_up_ramp
from benchmarks.synthetic import generate, label_of
from gpuwatch.collect.recordings import read_recording
from tests.detect.rig import KINDS

PLACEMENT = CASES / "recordings/placement"


@pytest.mark.parametrize("family", [*LEAKS, *HEALTHY], ids=lambda family: family.__name__)
def test_leaks_are_warned_of_in_time_and_healthy_jobs_are_left_alone(family):
    results = score_family(family, [0])
    assert [score.faults for score, *_ in results] == [[]] * len(results)


def test_a_ramp_meets_the_targets_that_the_full_card_rule_misses():
    results = score_family(ramp, [1])
    assert meets_targets(results, 1)
    assert not meets_targets([(full,) for _, full, _ in results], 1)


def test_the_full_card_rule_takes_a_pool_for_a_problem():
    cases = (generate(pool, seed, every=20) for seed in range(8))
    assert any(score_rule(full_card, snapshots, label_of(shape)).faults for shape, snapshots in cases)


def test_predict_linear_fires_once_the_line_meets_the_limit_within_half_an_hour():
    series = [Reading(at, at, 4000) for at in range(0, 4000, 10)]
    assert next(predict_linear(series)) == pytest.approx(4000 - 1800 + 60, abs=10)


def test_predict_linear_takes_a_start_up_ramp_for_a_leak():
    results = score_family(start_up_ramp, range(3))
    assert any(linear.faults for _, _, linear in results)


@pytest.mark.parametrize("file", [label["file"] for label in read_labels(PLACEMENT)])
def test_misplaced_processes_raise_no_memory_or_health_alert(file):
    changes = replay(read_recording(PLACEMENT / file)[1], every=2)
    assert not [change for change in changes if change.alert.kind in KINDS]
