from functools import partial

import msgspec
import pytest

from gpuwatch.alerts.lifecycle import Lifecycle, Timers, gpus_observed
from gpuwatch.detect.clock import SteadyClock
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Finding
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.job import Job
from gpuwatch.model.snapshot import DriverProblem, Snapshot

GPU = Gpu(index=0, uuid="GPU-a", memory_total=1 << 34, allocations=())
OTHER = Gpu(index=1, uuid="GPU-b", memory_total=1 << 34, allocations=())


def holding(kind="stray_context", severity="warning", pids=(7,), job="1", summary="It is so."):
    finding = Finding(
        kind=kind, severity=severity, confidence="high", gpus=(0,), gpu_uuids=("GPU-a",), pids=pids,
        users=("user1",), job=Job(kind="slurm", id=job), summary=summary, evidence=(), fix="",
    )  # fmt: skip
    return Condition(finding, pending_for=10, clear_after=20)


class Node:
    def __init__(self):
        self.time, self.clock, self.lifecycle = 1000, SteadyClock(), Lifecycle("node-01")

    def run(self, seconds, *conditions, unknown=(), gpus=(GPU, OTHER), **facts):
        """The changes over that long, at a sample every 2 s."""
        changes = []
        for _ in range(seconds // 2):
            self.time += 2
            snapshot = Snapshot(time=self.time, gpus=gpus, processes=(), **facts)
            evaluation = Evaluation(list(conditions), set(unknown))
            observed = partial(gpus_observed, evaluation=evaluation, snapshot=snapshot)
            changes += self.lifecycle.step(evaluation, self.clock.advance(snapshot), self.time, observed)
        return changes


@pytest.fixture
def node():
    return Node()


def test_it_fires_after_holding_without_a_break_and_resolves_with_the_same_id(node):
    assert node.run(10, holding()) + node.run(2) + node.run(10, holding()) == []
    (fired,) = node.run(2, holding())
    assert node.run(20) == []
    (resolved,) = node.run(2)
    assert (fired.state, resolved.state) == ("firing", "resolved")
    assert (resolved.id, resolved.started_at, resolved.time) == (fired.id, fired.time, node.time)
    assert node.run(20, holding())[0].id != fired.id


def test_a_condition_that_flickers_stays_one_alert(node):
    node.run(20, holding())
    assert [change for _ in range(20) for change in node.run(16) + node.run(2, holding())] == []


def test_new_pids_are_a_change_of_the_same_alert_and_new_text_is_none(node):
    (fired,) = node.run(20, holding())
    assert node.run(4, holding(summary="Now so.")) == []
    assert node.lifecycle.firing[0].summary == "Now so."
    (changed,) = node.run(4, holding(pids=(7, 8)))
    assert (changed.id, changed.pids, changed.revision) == (fired.id, (7, 8), 2)


def test_each_job_has_its_own_alert(node):
    assert len({alert.id for alert in node.run(20, holding(job="1"), holding(job="2"))}) == 2


def test_severity_has_hysteresis_both_ways(node):
    node.run(20, holding())
    assert node.run(8, holding(severity="critical")) + node.run(2, holding()) == []
    assert [alert.severity for alert in node.run(12, holding(severity="critical"))] == ["critical"]
    assert node.run(20, holding()) == []
    assert [alert.severity for alert in node.run(2, holding())] == ["warning"]


@pytest.mark.parametrize(
    "blindness",
    [
        {"unknown": [("stray_context", "GPU-a")]},
        {"unknown": [("stray_context", None)]},
        {"gpus": (Gpu(index=0, uuid="GPU-a", fault="hang"), OTHER)},
        {"gpus": (Gpu(index=0, uuid="GPU-a"), OTHER)},
        {"gpus": ()},
        {"gpus": (OTHER,), "driver_problem": DriverProblem(reason="error", message="")},
    ],
)
def test_missing_data_resolves_nothing(node, blindness):
    node.run(20, holding())
    assert node.run(600, **blindness) == []
    assert [alert.state for alert in node.run(30)] == ["resolved"]


def test_a_vanished_cards_alerts_stay_until_it_is_no_longer_awaited(node):
    node.run(20, holding())
    assert [alert.kind for alert in node.run(600, holding("hardware_fault"), gpus=(OTHER,))] == ["hardware_fault"]
    assert {alert.kind for alert in node.run(30, gpus=(OTHER,))} == {"hardware_fault", "stray_context"}


@pytest.mark.parametrize("jump", [3600, -3600])
def test_time_that_nobody_saw_neither_fires_nor_resolves(node, jump):
    node.run(20, holding(job="1"))
    node.run(4, holding(job="2"))
    node.time += jump
    assert node.run(2, holding(job="2")) == []
    assert {(alert.job.id, alert.state) for alert in node.run(30, holding(job="2"))} == {
        ("1", "resolved"),
        ("2", "firing"),
    }


def test_a_restart_keeps_ids_and_timers(node):
    (fired,) = node.run(20, holding(job="1"))
    node.run(10, holding(job="1"), holding(job="2"))
    timers = msgspec.msgpack.decode(msgspec.msgpack.encode(node.lifecycle.timers), type=dict[str, Timers])
    node.lifecycle = Lifecycle("node-01", node.lifecycle.firing, timers)
    assert [alert.job.id for alert in node.run(2, holding(job="1"), holding(job="2"))] == ["2"]
    assert fired.id in {alert.id for alert in node.run(30)}
