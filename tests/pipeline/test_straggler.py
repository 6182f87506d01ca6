"""`straggler`, on a lone agent and on the hub. A rank is given as the readings that differ from a healthy one's."""

import random

import msgspec
import pytest

from gpuwatch.agent.trimming import trimmed_report
from gpuwatch.alerts.inhibition import without_symptoms
from gpuwatch.config.settings import Settings
from gpuwatch.detect.cluster.straggler.readings import ranks_by_job
from gpuwatch.model.cluster import ClusterNode
from gpuwatch.model.gpu import POWER_CAP, SOFTWARE_THERMAL
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.cluster import ClusterPipeline
from gpuwatch.pipeline.node import Pipeline
from gpuwatch.pipeline.replay import replay_cluster
from gpuwatch.text import GIB
from tests.support.distributed import SLURM, START, TORCHRUN, frame

HEALTHY = {
    "utilization": 100,
    "sm_clock_mhz": 1980,
    "clock_event_reasons": 0,
    "nvlinks_up": 18,
    "pcie_width": 16,
    "pcie_max_width": 16,
    "pcie_generation": 5,
    "pcie_max_generation": 5,
}
OK, IDLE, SLOW = {}, {"utilization": 35}, {"sm_clock_mhz": 1100}
SPINNING = {"memory_utilization": 0, "power_watts": 119}


def snapshot(ranks, at, number=0, job=SLURM, is_numbered=True, ports=()):
    """Beside a GPU's readings, a rank may have `gib` of memory, a `program`, and a `neighbour`'s utilization."""
    shown = frame(number, ["trains"] * len(ranks), at, job)
    for index, (gpu, process, rank) in enumerate(zip(shown["gpus"], list(shown["processes"]), ranks, strict=True)):
        gpu |= HEALTHY | rank | {"memory_used": int(rank.get("gib", 14) * GIB)}
        gpu["allocations"][0] |= {"memory_used": gpu["memory_used"], "sm_utilization": gpu["utilization"]}
        process["command"] = ["python", rank.get("program", "train.py")]
        process["env"] = process["env"] | {"RANK": str(number * len(ranks) + index)} if is_numbered else job
        if "neighbour" in rank:
            gpu["allocations"].append({"pid": 900 + index, "memory_used": GIB, "sm_utilization": rank["neighbour"]})
            other = {"pid": 900 + index, "ppid": 1, "user": "user2", "command": ["python", "other.py"], "env": {}}
            shown["processes"].append(other)
    shown["ports"] = [
        {"device": f"mlx5_{at}", "up": rate != 0, "gigabits_per_second": rate} for at, rate in enumerate(ports)
    ]
    return msgspec.convert(shown, Snapshot)


def snapshots(*phases, every=20, offset=0, **options):
    """Each phase is its length in seconds and its ranks."""
    found, start = [], offset
    for seconds, ranks in phases:
        found += [snapshot(ranks, at, **options) for at in range(start, start + seconds, every)]
        start += seconds
    return found


def stragglers(steps):
    return [alert for step in steps for alert in step.changes if alert.kind == "straggler"]


def alone(*phases, **options):
    pipeline = Pipeline("node-0", Settings())
    steps = list(map(pipeline.step, snapshots(*phases, **options)))
    assert not pipeline.detector_failures
    return steps


def on_hub(*nodes):
    return stragglers(replay_cluster({f"node-{n}": iter(each) for n, each in enumerate(nodes)}, Settings()))


@pytest.mark.parametrize(
    ("rank", "reason", "said"),
    [
        (IDLE, "idle_rank", "35% busy, while its peers wait for it at 100%. The program is likely at fault"),
        (IDLE | {"sm_clock_mhz": 800, "pcie_generation": 1}, "idle_rank", "The program is likely at fault"),
        ({"utilization": 2}, "idle_rank", "2% busy"),
        (SLOW, "slow_clock", "1100 MHz, and its peers' at 1980 MHz. The card is at fault"),
        ({"sm_clock_mhz": 1400, "clock_event_reasons": POWER_CAP, "power_limit_watts": 400}, "slow_clock", "The card"),
        ({"pcie_width": 4}, "pcie_link", "Gen5 x4, has 25% of its peers' bandwidth. The card's link is at fault"),
        ({"pcie_generation": 1}, "pcie_link", "Gen1 x16"),
        ({"nvlinks_up": 12}, "nvlink", "12 NVLinks up, and its peers have 18"),
        ({"neighbour": 45}, "shared_gpu", "other.py (pid 902, user2), which takes 45% of it. That other program"),
    ],
)
def test_a_lone_agent_names_the_rank_and_what_is_at_fault(rank, reason, said):
    fired, resolved = stragglers(alone((100, [OK] * 4), (800, [OK, OK, rank, OK]), (300, [OK] * 4)))
    assert (fired.severity, fired.source, fired.gpus, fired.pids) == ("warning", "agent", (2,), (102,))
    assert fired.reason == reason and said in fired.summary
    assert fired.summary.startswith("Slurm job 77 (user1) is held back by rank 2 (pid 102) on GPU 2 of node-0: ")
    assert 700 <= fired.time - START <= 800
    assert (resolved.id, resolved.state) == (fired.id, "resolved")


QUIET = {
    "unequal stages": [{"utilization": percent} for percent in (100, 70, 35, 80)],
    "a small stage": [OK, OK, IDLE | {"gib": 8}, OK],
    "a stage of two ranks": [OK, OK, IDLE, IDLE],
    "rank 0 works harder": [OK, IDLE, IDLE, IDLE],
    "rank 0 logs": [{"utilization": 56}, OK, OK, OK],
    "another model of card": [OK, OK, OK, SLOW | {"name": "NVIDIA A100", "nvlinks_up": 12, "pcie_generation": 4}],
    "another program": [OK, OK, OK, IDLE | {"program": "serve.py"}],
    "the busiest card meets the power cap": [OK, OK, OK, {"sm_clock_mhz": 1400, "clock_event_reasons": POWER_CAP}],
    "a narrow slot": [OK, OK, OK, {"pcie_width": 4, "pcie_slot_width": 4}],
    "an idle neighbour": [OK, OK, OK, {"neighbour": 3}],
    "every GPU is shared": [{"neighbour": 40}] * 4,
    "unknown readings": [OK, OK, OK, dict.fromkeys(HEALTHY)],
    "a stall": [SPINNING, SPINNING, SPINNING, {"utilization": 0, "memory_utilization": 0}],
}


@pytest.mark.parametrize("ranks", QUIET.values(), ids=QUIET)
def test_healthy_differences_are_quiet(ranks):
    assert stragglers(alone((800, ranks), every=30)) == []


def test_an_idle_rank_0_is_shown_and_not_sent():
    assert [alert.severity for alert in stragglers(alone((800, [IDLE, OK, OK, OK])))] == ["info"]


def test_processes_without_rank_numbers_count_only_if_they_advance_together():
    def found(odd):
        return [alert.gpus for alert in stragglers(alone((800, [OK, OK, odd, OK]), is_numbered=False))]

    assert found(IDLE) == [(2,)]
    assert found(IDLE | {"memory_utilization": 7}) == found(SLOW | {"gib": 12.5}) == []


def test_a_short_lapse_is_passed_over_and_a_long_one_starts_the_time_again():
    def found(lapse):
        return len(stragglers(alone((400, [OK, IDLE]), (lapse, [OK, OK]), (400, [OK, IDLE]), every=10)))

    assert (found(40), found(180)) == (1, 0)


def test_ranks_that_dip_at_random_are_quiet():
    dice = random.Random(1)
    phases = [(20, [{"utilization": dice.choice([0, 30, 100, 100, 100])} for _ in range(4)]) for _ in range(180)]
    assert stragglers(alone(*phases)) == []


@pytest.mark.parametrize("job", [SLURM, TORCHRUN], ids=["slurm", "torchrun"])
@pytest.mark.parametrize(("ranks", "gpus"), [([OK, IDLE], (1,)), ([SLOW, SLOW], (0, 1))])
def test_across_nodes_only_the_hub_raises_it_and_once(job, ranks, gpus):
    parts = enumerate([[OK, OK], ranks, [OK, OK]])
    (alert,) = on_hub(*(snapshots((800, each), number=n, offset=7 * n, job=job) for n, each in parts))
    assert (alert.source, alert.node, alert.gpus) == ("hub", "node-1", gpus)
    assert alert.nodes == ("node-0", "node-1", "node-2")


@pytest.mark.parametrize(
    ("ports", "is_slow"),
    [((400, 200, 25), True), ((0, 400, 25), True), ((400, 400, 0), False), ((400, None, 25), False)],
    ids=["degraded", "down", "management port down", "unknown rate"],
)
def test_a_node_with_a_slower_network_port_is_named(ports, is_slow):
    nodes = enumerate([(400, 400, 25), ports])
    alerts = on_hub(*(snapshots((800, [OK]), number=n, ports=each) for n, each in nodes))
    assert [(alert.node, alert.reason) for alert in alerts] == [("node-1", "network_link")] * is_slow


def test_the_silence_of_its_peers_node_does_not_resolve_it():
    (alert,) = on_hub(snapshots((700, [OK])), snapshots((1100, [SLOW]), number=1))
    assert alert.state == "firing"


def test_another_jobs_ranks_are_no_peers():
    assert on_hub(snapshots((800, [OK, OK])), snapshots((800, [SLOW]), number=2, job={"SLURM_JOB_ID": "78"})) == []


def test_a_stall_that_was_reported_on_another_node_keeps_it_from_being_sent():
    (alert,) = on_hub(snapshots((800, [SPINNING])), snapshots((800, [IDLE]), number=1))
    assert alert.severity == "info"


@pytest.mark.parametrize(
    ("ranks", "kind"),
    [
        ([OK, OK, SLOW | {"clock_event_reasons": SOFTWARE_THERMAL}, OK], "throttled"),
        ([OK, OK, {"pcie_width": 4}, OK], "link_degraded"),
        ([SPINNING, SPINNING, IDLE, SPINNING], "stalled_job"),
    ],
)
def test_an_alert_about_the_same_cause_inhibits_it(ranks, kind):
    firing = alone((800, ranks))[-1].firing
    assert {alert.kind for alert in firing} == {kind, "straggler"}
    assert {alert.kind for alert in without_symptoms(firing)} == {kind}


def test_a_link_alert_does_not_inhibit_a_straggler_with_another_cause():
    firing = alone((800, [OK, OK, {"pcie_width": 4, "neighbour": 50}, OK]))[-1].firing
    assert {"link_degraded", "straggler"} <= {alert.kind for alert in without_symptoms(firing)}


def test_the_alert_outlasts_a_restart_a_reload_and_its_nodes_silence_and_ends_with_the_job():
    agent, hub, changes = Pipeline("node-0", Settings(), has_hub=True), ClusterPipeline(Settings()), []
    for at in range(0, 1800, 10):
        if at == 300:
            hub.reconfigure(Settings())
        if at == 800:
            hub = ClusterPipeline(Settings(), changes)
        if not 1100 < at < 1500:
            report = agent.step(snapshot([OK, SLOW], at)).report
            report = report if at < 1500 else msgspec.structs.replace(report, processes=())
            node = ClusterNode(name="node-0", push_interval=10, last_push_at=at, last_sample_at=at, report=report)
        changes += stragglers([hub.step([node], at, at)])
    fired, resolved = changes
    assert fired.time <= 660 and resolved.time >= 1500 and resolved.id == fired.id


@pytest.mark.parametrize("trimmed_nodes", [[0], [1], [0, 1]])
def test_a_report_that_was_trimmed_of_its_ranks_does_not_resolve_it_and_the_end_of_the_job_does(trimmed_nodes):
    agents = [Pipeline(f"node-{number}", Settings(), has_hub=True) for number in range(2)]
    hub, changes = ClusterPipeline(Settings()), []
    for at in range(0, 1600, 10):
        nodes = []
        for number, rank in enumerate([OK, SLOW]):
            sample = snapshot([rank], at, number)
            if at >= 1300:
                empty = tuple(msgspec.structs.replace(gpu, allocations=()) for gpu in sample.gpus)
                sample = msgspec.structs.replace(sample, gpus=empty, processes=())
            report = agents[number].step(sample).report
            report = trimmed_report(report, 0) if at >= 800 and number in trimmed_nodes else report
            nodes.append(
                ClusterNode(name=report.node, push_interval=10, last_push_at=at, last_sample_at=at, report=report)
            )
        changes += stragglers([hub.step(nodes, at, at)])
    fired, resolved = changes
    assert fired.time < 800 and resolved.time >= 1300 and resolved.id == fired.id


def test_a_ranks_neighbour_is_the_busiest_process_of_any_other_job():
    shown = frame(0, ["trains"], 0, SLURM)
    (gpu,), (rank,) = shown["gpus"], shown["processes"]
    gpu["allocations"][0]["sm_utilization"] = 40
    shown["processes"].append(rank | {"pid": 900})  # the job's own data loader
    shown["processes"] += [{"pid": pid, "ppid": 1, "user": f"user{pid}", "command": ["a"]} for pid in (901, 902)]
    gpu["allocations"] += [{"pid": 900 + at, "sm_utilization": load} for at, load in enumerate([30, 5, 20])]
    report = Pipeline("node-0", Settings()).step(msgspec.convert(shown, Snapshot)).report
    seen = {
        each.process.pid: (each.neighbour.pid, each.typical().neighbour_utilization)
        for _, ranks in ranks_by_job(report, START)
        for each in ranks
    }
    assert seen == {rank["pid"]: (902, 25), 901: (rank["pid"], 90), 902: (rank["pid"], 75)}
