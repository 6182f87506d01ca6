"""The simulated cluster, as the real detectors see it."""

import pytest

from gpuwatch.alerts.inhibition import without_symptoms
from gpuwatch.config.settings import Settings
from gpuwatch.demo.cluster import build_cluster
from gpuwatch.pipeline.node import Pipeline

ORIGIN = 1_800_000_000
HOUR = 3600
LASTING = {"stray_context", "idle_holder", "stalled_job", "hardware_fault", "link_degraded"}
LEAKS = {"memory_leak", "oom_risk"}


def steps_of(node, start, end, interval):
    pipeline = Pipeline(node.name, Settings())
    steps = [pipeline.step(node.snapshot(time, time - interval)) for time in range(start, end + 1, interval)]
    assert not pipeline.detector_failures
    return steps


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 6, 7, 120])
def test_the_cluster_has_the_size_asked_for_and_unique_names(size):
    nodes = build_cluster(size, ORIGIN)
    assert len({node.name for node in nodes}) == len(nodes) == size


def test_a_snapshot_depends_only_on_its_time():
    for first, second in zip(build_cluster(10, ORIGIN), build_cluster(10, ORIGIN), strict=True):
        second.snapshot(ORIGIN + 50 * HOUR, ORIGIN)
        assert first.snapshot(ORIGIN, ORIGIN - 2) == second.snapshot(ORIGIN, ORIGIN - 2)


@pytest.mark.parametrize("size", [1, 4])
def test_the_incidents_are_there_at_the_start_and_still_a_day_later(size):
    runs = [steps_of(node, ORIGIN - 3 * HOUR, ORIGIN + 24 * HOUR, 120) for node in build_cluster(size, ORIGIN)]

    def kinds(since, until):
        steps = [step for run in runs for step in run if since <= step.report.time - ORIGIN <= until]
        # The bad riser and the hot card also make stragglers, which their own alerts inhibit.
        assert "straggler" not in {alert.kind for step in steps for alert in without_symptoms(step.firing)}
        return {alert.kind for step in steps for alert in step.firing} - {"straggler"}

    assert kinds(0, 0) - {"memory_leak"} == LASTING | {"oom_risk"}
    assert kinds(24 * HOUR, 24 * HOUR) >= LASTING
    assert kinds(22 * HOUR, 24 * HOUR) >= LEAKS
    assert kinds(0, 24 * HOUR) == LASTING | LEAKS | {"throttled"}


def test_healthy_nodes_raise_nothing_as_their_jobs_come_and_go():
    kinds, free = set(), 0
    for node in build_cluster(14, ORIGIN)[4:]:
        steps = steps_of(node, ORIGIN, ORIGIN + 10 * HOUR, 240)
        assert [alert.summary for step in steps for alert in step.changes] == []
        assert len({process.job.id for step in steps for process in step.report.processes}) > 1
        kinds |= {process.job.kind for step in steps for process in step.report.processes}
        free += sum(not gpu.allocations for gpu in steps[0].report.gpus)
    assert kinds >= {"slurm", "kubernetes", "torchrun", "process"}
    assert free > 0
