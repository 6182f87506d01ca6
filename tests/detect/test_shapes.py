"""The forecast on the recordings, and on generated shapes with seeds that the benchmark does not use."""

import pytest

from benchmarks.forecast import full_card_rule, meets_targets, score_family
from benchmarks.score import CASES, read_labels, replay
from benchmarks.shapes import HEALTHY, LEAKS, pool, ramp, thrash
from benchmarks.synthetic import generate, label_of
from gpuwatch.collect.recordings import read_recording
from tests.detect.rig import KINDS

PLACEMENT = CASES / "recordings/placement"


@pytest.mark.parametrize(
    "family", [f for f in (*LEAKS, *HEALTHY) if f is not thrash], ids=lambda family: family.__name__
)
def test_leaks_are_warned_of_in_time_and_healthy_jobs_are_left_alone(family):
    results = score_family(family, [0])
    assert [score.faults for score, _ in results] == [[]] * len(results)


def test_thrash_is_warned_of_before_the_oom_though_sparse_samples_can_make_it_late():
    each_second, sparse, slowed = (score for score, _ in score_family(thrash, [0]))
    assert each_second.faults == slowed.faults == []
    assert sparse.forecasts[0].lead > 0


def test_a_ramp_meets_the_targets_that_the_full_card_rule_misses():
    results = score_family(ramp, [1])
    assert meets_targets(results, 1)
    assert not meets_targets([(rule, ours) for ours, rule in results], 1)


def test_the_full_card_rule_takes_a_pool_for_a_problem():
    cases = (generate(pool, seed, every=20) for seed in range(8))
    assert any(full_card_rule(snapshots, label_of(shape)).faults for shape, snapshots in cases)


@pytest.mark.parametrize("file", [label["file"] for label in read_labels(PLACEMENT)])
def test_misplaced_processes_raise_no_memory_or_health_alert(file):
    changes = replay(read_recording(PLACEMENT / file)[1], every=2)
    assert not [change for change in changes if change.alert.kind in KINDS]
