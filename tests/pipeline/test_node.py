import pytest
from msgspec import Struct, msgpack, structs

from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.settings import Settings
from gpuwatch.detect.base import Detector
from gpuwatch.detect.clock import SteadyClock
from gpuwatch.detect.engine import Engine
from gpuwatch.detect.node import DETECTORS
from gpuwatch.detect.postmortem.ring_buffer import RingBuffer
from gpuwatch.model.evaluation import Evaluation
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.kinds import LIVE_KINDS
from gpuwatch.model.process import Process
from gpuwatch.model.snapshot import DriverProblem, Snapshot
from gpuwatch.ownership.resolve import Ownership
from gpuwatch.pipeline.node import Pipeline
from tests.support.system import RECORDINGS


def at(time, **facts):
    return Snapshot(time=time, **{"gpus": (), "processes": (), **facts})


def darknet():
    return list(read_recording(RECORDINGS / "placement/darknet.jsonl.gz")[1])


def test_a_step_of_the_clock_that_the_collector_saw_is_no_gap():
    clock = SteadyClock()
    moments = [clock.advance(each) for each in (at(100), at(102), at(-3496, clock_step=-3600), at(-3494))]
    assert [(moment.now, moment.after_gap) for moment in moments] == [(0, False), (2, False), (4, False), (6, False)]


def test_a_gap_is_judged_by_the_usual_interval_which_may_change():
    clock = SteadyClock()
    gaps = [clock.advance(at(time)).after_gap for time in (0, 2, 4, 12, 14, 314, 614, 914, 1214, 1514)]
    assert gaps == [False, False, False, False, False, True, True, True, False, False]


def test_every_live_kind_has_a_detector_or_is_the_hubs():
    detected = {kind for detector in DETECTORS for kind in detector.kinds}
    assert LIVE_KINDS.keys() - detected == {"node_down", "hub_overloaded", "clock_skew", "duplicate_node", "straggler"}
    assert len({detector.name for detector in DETECTORS}) == len(DETECTORS)


def test_a_failing_detector_leaves_its_kinds_unknown_and_the_others_running():
    class Broken(Detector):
        name, kinds, state_type = "broken", ("throttled",), Struct

        def observe(self, attributed):
            raise ZeroDivisionError

    engine, clock, ownership = Engine(Settings(), [Broken, *DETECTORS]), SteadyClock(), Ownership("node-01", Settings())
    *_, evaluation = (engine.observe(ownership.attributed(each, clock.advance(each))) for each in darknet()[:30])
    assert ("throttled", None) in evaluation.unknown
    assert [condition.finding.kind for condition in evaluation.conditions] == ["stray_context"]
    assert engine.failures == {"broken": 30}


@pytest.mark.parametrize(
    ("step", "name"),
    [
        ("gpuwatch.detect.health.jobs_hit.JobsHit.apply", "jobs_hit"),
        ("gpuwatch.detect.health.escalation.Escalation.apply", "escalation"),
        ("gpuwatch.detect.postmortem.recorder.PostMortemRecorder.observe", "postmortem"),
    ],
)
def test_a_failure_in_a_step_around_the_detectors_costs_no_alert_and_is_counted(monkeypatch, step, name):
    monkeypatch.setattr(step, lambda *_: 1 / 0)
    pipeline = Pipeline("node-01", Settings())
    *_, last = map(pipeline.step, darknet()[:40])
    assert [alert.kind for alert in last.firing] == ["stray_context"]
    assert pipeline.detector_failures == {name: 40}


def test_a_detector_that_its_saved_state_breaks_starts_afresh():
    class State(Struct):
        divisor: int = 1

    class Dividing(Detector):
        name, kinds, state_type = "dividing", ("throttled",), State

        def observe(self, attributed):
            return 1 / self.state.divisor and Evaluation()

    engine = Engine(Settings(), [Dividing])
    engine.restore({"dividing": msgpack.encode(State(divisor=0))})
    assert [bool(engine.observe(None).unknown) for _ in range(12)] == [True] * 10 + [False] * 2


def test_restarting_or_reloading_before_every_sample_changes_no_alert():
    steady, restarted, changes = Pipeline("node-01", Settings()), Pipeline("node-01", Settings()), []
    for snapshot in darknet():
        step = restarted.step(snapshot)
        assert step.changes == steady.step(snapshot).changes
        changes += step.changes
        restarted = Pipeline("node-01", Settings(), step.firing, restarted.checkpoint())
        restarted.reconfigure(Settings())
    assert [alert.state for alert in changes] == ["firing", "resolved"]


def test_a_damaged_checkpoint_costs_only_the_trends(caplog):
    assert len(Pipeline("node-01", Settings(), checkpoint=b"\xc1junk").step(darknet()[0]).report.gpus) == 8
    assert "start afresh" in caplog.text


def test_sparse_utilization_samples_are_shown_smoothed():
    pipeline = Pipeline("node-01", Settings())
    for time in range(0, 120, 2):
        allocation = Allocation(pid=7, memory_used=1 << 30, sm_utilization=100 * (time % 4 == 0))
        report = pipeline.step(at(time, gpus=(Gpu(index=0, uuid="GPU-a", allocations=(allocation,)),))).report
    assert 40 < report.gpus[0].allocations[0].sm_utilization < 60


def changes_when(edit, case="darknet"):
    """Over a recording's first two minutes, of which the second is edited."""
    pipeline = Pipeline("node-01", Settings())
    snapshots = list(read_recording(RECORDINGS / f"placement/{case}.jsonl.gz")[1])[:60]
    steps = map(pipeline.step, [*snapshots[:30], *map(edit, snapshots[30:])])
    return [(alert.kind, alert.state) for step in steps for alert in step.changes]


def test_a_gpu_that_may_no_longer_be_opened_is_blindness_and_no_hardware_fault():
    changes = changes_when(lambda snapshot: structs.replace(snapshot, gpus=snapshot.gpus[1:], denied_gpus=(0,)))
    assert changes == [("stray_context", "firing"), ("monitor_blind", "firing")]
    assert changes_when(lambda snapshot: structs.replace(snapshot, denied_gpus=(8,))) == [("stray_context", "firing")]


def test_a_card_that_fails_while_a_driver_upgrade_awaits_its_reboot_is_still_reported():
    def edit(snapshot):
        gpus = (*snapshot.gpus[:7], structs.replace(snapshot.gpus[7], row_remap_failed=True))
        return structs.replace(snapshot, gpus=gpus, driver_problem=DriverProblem(reason="version_mismatch", message=""))

    assert {kind for kind, _ in changes_when(edit)} == {"stray_context", "driver_mismatch", "hardware_fault"}


@pytest.mark.parametrize("case", ["darknet", "slurm-constrained"])
def test_a_card_that_drops_out_and_renumbers_the_rest_gets_nobody_accused(case):
    def edit(snapshot):
        first, lost, *rest = snapshot.gpus
        row = [first, *rest, structs.replace(lost, fault="lost", allocations=None)]
        return structs.replace(snapshot, gpus=tuple(structs.replace(gpu, index=n) for n, gpu in enumerate(row)))

    assert {kind for kind, _ in changes_when(edit, case)} - {"stray_context"} == {"hardware_fault"}


def test_a_storm_of_short_processes_leaves_little_behind():
    pipeline, ring_buffer = Pipeline("node-01", Settings()), RingBuffer()
    for batch in range(60):
        pids = range(1000 + 100 * batch, 1100 + 100 * batch)
        allocations = tuple(Allocation(pid=pid, memory_used=1 << 26) for pid in pids)
        gpu = Gpu(index=0, uuid="GPU-a", memory_total=80 << 30, memory_free=70 << 30, allocations=allocations)
        snapshot = at(batch / 4, gpus=(gpu,), processes=tuple(Process(pid=pid, command=("trial",)) for pid in pids))
        pipeline.step(snapshot)
        ring_buffer.add(snapshot.time, snapshot)
        if batch == 1:
            early = len(pipeline.checkpoint())
    assert len(pipeline.checkpoint()) < 2 * early
    assert len(list(ring_buffer.readings())) < 35
