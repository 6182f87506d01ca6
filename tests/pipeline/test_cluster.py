"""The hub's detectors, over several nodes' snapshots."""

import msgspec
import pytest

from gpuwatch.agent.trimming import trimmed_report
from gpuwatch.config.settings import Settings
from gpuwatch.model.cluster import ClusterNode
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.cluster import ClusterPipeline, ClusterStep
from gpuwatch.pipeline.replay import replay_cluster
from tests.support.distributed import SLURM, START, TORCHRUN, frames

TRAINING, SPINNING = ["trains"] * 2, ["spins"] * 2


def replayed(*nodes):
    recordings = {f"node-{n}": iter(msgspec.convert(each, list[Snapshot])) for n, each in enumerate(nodes)}
    return list(replay_cluster(recordings, Settings()))


def hub_changes(*nodes):
    return [alert for step in replayed(*nodes) if isinstance(step, ClusterStep) for alert in step.changes]


def hanging(number, behaviours, **options):
    return frames(number, (100, TRAINING), (800, behaviours), (200, TRAINING), offset=3 * number, **options)


@pytest.mark.parametrize("job", [SLURM, TORCHRUN], ids=["slurm", "torchrun"])
@pytest.mark.parametrize(
    ("behaviours", "said"),
    [
        (["spins", "idles"], "leaves GPU 1 idle"),
        (["spins", "stopped"], "is stopped"),
        (["spins", "stopped in a kernel"], "is stopped"),
        (["idles", "stopped"], "is stopped"),
    ],
)
def test_one_alert_names_the_node_and_rank_that_the_others_wait_for(behaviours, said, job):
    fired, resolved = hub_changes(
        *(hanging(n, each, job=job) for n, each in enumerate([SPINNING, behaviours, SPINNING]))
    )
    assert (fired.kind, fired.source, fired.node, fired.gpus, fired.pids) == (
        "stalled_job",
        "hub",
        "node-1",
        (1,),
        (103,),
    )
    assert fired.nodes == ("node-0", "node-1", "node-2")
    assert f"likely waiting for rank 3 (pid 103) on node-1, which {said}." in fired.summary
    assert "103` on node-1" in fired.fix
    assert 700 <= fired.time - START <= 720
    assert (resolved.id, resolved.state) == (fired.id, "resolved")
    assert 900 <= resolved.time - START <= 1000


@pytest.mark.parametrize(
    "others",
    [
        [hanging(1, SPINNING)],
        [hanging(1, TRAINING)],
        [hanging(1, ["idles", "stopped"], job={"SLURM_JOB_ID": "78"})],
        [hanging(1, ["idles", "idles"]), hanging(2, ["idles", "idles"])],
    ],
    ids=["all spin", "the others work", "another job", "most of the job idles"],
)
def test_the_hub_is_quiet_when_no_rank_of_the_job_stands_out(others):
    assert hub_changes(hanging(0, SPINNING), *others) == []


def test_the_hubs_alert_and_an_agents_about_one_gpu_have_different_ids():
    steps = replayed(frames(0, (700, SPINNING)), frames(1, (700, ["spins", "stopped in a kernel"])))
    alerts = [alert for step in steps for alert in step.changes]
    assert len({alert.id for alert in alerts}) == len(alerts) == 5


def test_a_rank_that_idles_after_the_job_has_recovered_is_not_blamed():
    recovering = frames(0, (700, SPINNING), (200, TRAINING))
    saving = frames(1, (700, SPINNING), (60, ["trains", "idles"]), (140, TRAINING), offset=-5)
    assert hub_changes(recovering, saving) == []


def test_a_rank_that_stops_late_in_a_stall_is_named_after_half_a_minute():
    (alert,) = hub_changes(frames(0, (900, SPINNING)), frames(1, (800, SPINNING), (100, ["spins", "stopped"])))
    assert (alert.node, alert.time - START) == ("node-1", 830)


@pytest.mark.parametrize("first", ["node-0", "node-1"])
@pytest.mark.parametrize(("was_known", "named_at"), [(False, 5), (True, 35)])
def test_a_stall_that_began_while_the_hub_was_away_is_named_before_the_agents_alerts_are_sent(
    first, was_known, named_at
):
    """A stall that the hub knew before its restart has been sent, so nothing is gained by judging it in haste."""
    steps = replayed(frames(0, (800, SPINNING)), frames(1, (800, ["spins", "stopped"])))[-3:-1]
    steps.sort(key=lambda step: step.report.node != first)
    times = {"push_interval": 20, "last_push_at": 0, "last_sample_at": 0}
    nodes = [ClusterNode(name=step.report.node, firing=step.firing if was_known else (), **times) for step in steps]
    hub, changes = ClusterPipeline(Settings()), []
    for now in range(40):
        for node, step, pushes_at in zip(nodes, steps, (2, 5), strict=True):
            if now == pushes_at:
                node.report, node.firing = step.report, step.firing
        changes += [(now, alert.node) for alert in hub.step(nodes, START + 800 + now, now).changes]
    assert changes == [(named_at, "node-1")]


def test_another_users_run_with_the_same_rendezvous_address_is_not_blamed():
    other = hanging(1, ["idles", "stopped"], job=TORCHRUN, user="user2")
    assert hub_changes(hanging(0, SPINNING, job=TORCHRUN), other) == []


def test_a_process_that_is_no_rank_is_not_blamed_for_idling():
    server = hanging(2, ["idles"])
    for each in server:
        each["processes"][0]["env"] = SLURM
    assert hub_changes(hanging(0, SPINNING), hanging(1, SPINNING), server) == []


def test_a_stall_does_not_resolve_because_its_ranks_are_trimmed_from_a_report(monkeypatch):
    step = ClusterPipeline.step

    def step_with_trimming(self, nodes, time, *rest):
        if time > START + 750:
            nodes = [msgspec.structs.replace(node, report=trimmed_report(node.report, 0)) for node in nodes]
        return step(self, nodes, time, *rest)

    monkeypatch.setattr(ClusterPipeline, "step", step_with_trimming)
    _, resolved = hub_changes(hanging(0, SPINNING), hanging(1, ["spins", "stopped"]))
    assert resolved.time - START >= 900


def test_a_stall_within_one_node_is_left_to_its_agent():
    assert hub_changes(hanging(0, ["spins", "stopped"]), hanging(1, TRAINING, job={"SLURM_JOB_ID": "78"})) == []


@pytest.mark.parametrize("then", [["spins"], [], SPINNING], ids=["rank killed", "node's ranks killed", "spins too"])
def test_the_stall_resolves_only_when_the_waiting_ranks_stop_spinning(then):
    waiting = frames(0, (1200, SPINNING), (200, []))
    fired, resolved = hub_changes(waiting, frames(1, (700, ["spins", "stopped"]), (500, then), (200, [])))
    assert (resolved.id, resolved.state) == (fired.id, "resolved")
    assert resolved.time - START >= 1200


@pytest.mark.parametrize("first", ["node-0", "node-1"])
def test_a_restarted_hub_keeps_the_stall_whichever_node_reports_first(first):
    *steps, last = replayed(frames(0, (700, SPINNING)), frames(1, (700, ["spins", "stopped"])))
    nodes = {}
    for step in steps[-2:]:
        times = {"push_interval": 10, "last_push_at": 0, "last_sample_at": 0}
        nodes[step.report.node] = ClusterNode(name=step.report.node, firing=step.firing, **times)
    restarted = ClusterPipeline(Settings(), last.firing)
    for now, step in enumerate(sorted(steps[-2:], key=lambda step: step.report.node != first)):
        nodes[step.report.node].report = step.report
        after = restarted.step(list(nodes.values()), START + 700 + now, now)
        assert (after.changes, [alert.id for alert in after.firing]) == ([], [last.firing[0].id])


@pytest.mark.parametrize(("seconds", "is_noted"), [(-3000, False), (-3000, True), (3000, True)])
def test_a_step_of_one_nodes_clock_is_no_outage(seconds, is_noted):
    after = frames(1, (300, TRAINING), offset=300 + seconds)
    after[0]["clock_step"] = seconds if is_noted else 0
    assert hub_changes(frames(0, (600, TRAINING)), frames(1, (300, TRAINING)) + after) == []


@pytest.mark.parametrize("sibling", ["idles", "spins"])
@pytest.mark.parametrize("silent", [0, 1])
def test_a_node_that_falls_silent_does_not_resolve_the_stall(silent, sibling):
    nodes = [frames(0, (1200, SPINNING)), frames(1, (1200, [sibling, "stopped"]))]
    nodes[silent] = nodes[silent][:80]
    changes = [(alert.kind, alert.node, alert.state) for alert in hub_changes(*nodes)]
    assert changes == [("stalled_job", "node-1", "firing"), ("node_down", f"node-{silent}", "firing")]


def test_a_gap_in_one_recording_is_an_outage_of_that_node():
    whole = frames(1, (400, TRAINING))
    down, back = hub_changes(frames(0, (400, TRAINING)), whole[:10] + whole[30:])
    assert (down.kind, down.node, down.source, down.nodes) == ("node_down", "node-1", "hub", ("node-1",))
    assert (down.time - START, back.time - START, back.state) == (130, 300, "resolved")


def test_sparse_samples_a_late_start_and_a_gap_in_all_recordings_are_no_outage():
    sparse, dense = frames(0, (3000, TRAINING), every=120), frames(1, (2700, TRAINING), offset=305)
    assert hub_changes(sparse, dense) == []
    first, second = (frames(n, (3000, TRAINING), offset=n) for n in range(2))
    assert hub_changes(first[:20] + first[200:], second[:20] + second[200:]) == []
