"""low_utilization on made-up nodes, with a set clock."""

import pytest
from msgspec.structs import replace

from gpuwatch.config.efficiency import EfficiencySettings
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Duration
from gpuwatch.detect.efficiency.serving import is_serving
from gpuwatch.model.gpu import MigInstance
from gpuwatch.model.gpu_sizes import GpuSize
from gpuwatch.model.host_use import HostReading
from gpuwatch.model.job import Job, Owner
from gpuwatch.model.process import Process
from gpuwatch.model.schedulers import Pod, PodContainer, SchedulerFacts, SlurmJob
from gpuwatch.pipeline.node import Pipeline
from gpuwatch.pipeline.replay import replay_cluster
from gpuwatch.server.metrics.processes import process_families
from gpuwatch.text import GIB
from tests.placement.nodes import START, Node, busy, idle, pod_uid, slurm_cgroup

HOUR = 3600
CALM = {"cpus_used": 0.5, "busiest_process_cpu": 30, "io_wait": 0, "cpu_pressure": 1}
MIG = {"mig_enabled": True, "utilization": None}


def slurm_node(*utilizations, host=CALM, mib=60_000, granted=None, command="python train.py"):
    """Slurm job 7 has 4 CPUs and 16 GiB, and a process on a GPU for each utilization."""
    last = (granted or len(utilizations)) - 1
    answer = SlurmJob(id="7", name="train", gres=f"gpu:{last + 1}(IDX:0-{last})", cpus=4, ram=16 * GIB)
    node = Node(schedulers=SchedulerFacts(slurm_jobs=(answer,)))
    uses = {index: busy(mib, sampled=None) for index in range(len(utilizations))}
    pid = node.run(command, uses, cgroup=slurm_cgroup(7), cpu_seconds=lambda time: time / 3)
    for card, utilization in zip(node.cards, utilizations, strict=False):
        card["utilization"] = utilization
    node.fields["host_readings"] = (HostReading(pids=(pid,), **host),) if host else ()
    return node


def changes(node, seconds=HOUR + 300, kind="low_utilization", sizes=(), restart_at=None, interval=60, **settings):
    settings = Settings(efficiency=EfficiencySettings(**settings))
    pipeline, found = Pipeline("node-01", settings), []
    for snapshot in node.snapshots(seconds, interval):
        pipeline.cluster_gpu_sizes = sizes
        step = pipeline.step(snapshot)
        assert not pipeline.detector_failures
        found += [alert for alert in step.changes if alert.kind == kind]
        if snapshot.time - START == restart_at:
            pipeline = Pipeline("node-01", settings, step.firing, pipeline.checkpoint())
    return found


def test_it_fires_after_an_hour_under_the_threshold_and_survives_a_restart():
    for restart_at in (1800, HOUR + 60):
        (alert,) = changes(slurm_node(14), restart_at=restart_at)
        assert (alert.time - START, alert.severity, alert.gpus, alert.users) == (HOUR, "warning", (0,), ("user1",))
    assert alert.summary == (
        "train (user1, Slurm job 7) has averaged 14% utilization on GPU 0 for 60 min: the readings do not show why."
    )
    assert not changes(slurm_node(15))
    (alert,) = changes(slurm_node(40), low_utilization_percent=50, low_utilization_after=Duration(600))
    assert alert.time - START == 600
    assert not changes(slurm_node(0), low_utilization_percent=0)


@pytest.mark.parametrize(
    ("host", "reason", "shown"),
    [
        ({"cpus_used": 3.8, "busy_workers": 4}, "cpu_limit", "It used 3.8 of its 4 CPUs"),
        ({"cpus_used": 1, "cpu_pressure": 70}, "cpu_limit", "for a CPU for 70% of the time"),
        ({"cpus_used": 2.2, "busy_workers": 2, "busiest_process_cpu": 99}, "data_loaders", "2 worker processes"),
        ({"cpus_used": 1, "busiest_process_cpu": 99}, "cpu_bound", "its busiest process 99% of a core"),
        ({"io_wait": 60}, "io_wait", "on I/O for 60% of the time"),
        ({"io_pressure": 45, "ram_used": 15 * GIB}, "io_wait", "Give it more RAM"),
        ({"io_wait": 10, "cpus_used": float("nan")}, "unknown", "could not be read"),
    ],
)
def test_the_host_s_readings_name_the_reason(host, reason, shown):
    (alert,) = changes(slurm_node(4, host=CALM | host))
    assert alert.reason == reason
    assert shown in " ".join([*alert.evidence, alert.fix])


def test_a_job_that_works_on_one_of_its_gpus_is_told_to_ask_for_one():
    (alert,) = changes(slurm_node(50, 0, 0, 0, host=CALM | {"busiest_process_cpu": 100}))
    assert (alert.reason, alert.gpus) == ("unused_gpus", (0, 1, 2, 3))
    assert "only 1 of its 4 GPUs" in alert.summary and "`--gres=gpu:1`" in alert.fix


def test_a_small_job_is_pointed_to_the_smallest_gpu_that_fits():
    def size(name, gib, **fields):
        return GpuSize(name=name, memory_total=gib * GIB, node="node-09", **fields)

    sizes = (
        *(size(f"1g.{gib}gb", gib, is_mig=True) for gib in (5, 10)),
        size("Tesla K80", 12, compute_capability="3.7"),
        size("NVIDIA L4", 24, compute_capability="8.9"),
    )
    for node, advice in [
        (slurm_node(3, mib=6000), "Run it on a 1g.10gb MIG instance (10 GiB, as on node-09)"),
        (slurm_node(14, mib=2000), "the smaller NVIDIA L4"),  # a seventh of the card could not do its work
        (slurm_node(3, 3, mib=6000), "the smaller NVIDIA L4"),
        (slurm_node(3, mib=22_000), "No smaller GPU"),
    ]:
        (alert,) = changes(node, sizes=sizes)
        assert alert.reason == "small_job" and advice in alert.fix


def test_a_replayed_cluster_knows_the_cards_of_its_other_nodes():
    small = Node(gpus=1, total=16_384)
    recordings = {"big": slurm_node(3, mib=6000), "small": small}
    steps = replay_cluster({name: iter(node.snapshots(HOUR, 60)) for name, node in recordings.items()}, Settings())
    (alert,) = [alert for step in steps for alert in step.changes if alert.kind == "low_utilization"]
    assert "(16 GiB, as on small)" in alert.fix


def test_a_job_s_use_of_the_host_is_exported_in_base_units_and_unknown_readings_are_not():
    report = Pipeline("node-01", Settings()).step(slurm_node(3, host=CALM | {"ram_used": GIB}).snapshot()).report
    samples = [sample for family in process_families(report, Settings().metrics) for sample in family.samples]
    exported = {each.name.removeprefix("gpuwatch_job_"): each for each in samples if "_job_" in each.name}
    assert {name: sample.value for name, sample in exported.items()} == {
        "cpus_used": 0.5,
        "cpus_granted": 4,
        "busiest_process_cpu_ratio": 0.3,
        "io_wait_ratio": 0,
        "cpu_pressure_ratio": 0.01,
        "ram_used_bytes": GIB,
        "ram_limit_bytes": 16 * GIB,
    }
    labels = {"node": "node-01", "user": "user1", "job_kind": "slurm", "job_id": "7", "job_name": "train"}
    assert exported["cpus_used"].labels == labels


def test_a_server_is_info():
    (alert,) = changes(slurm_node(3, command="vllm serve llama"))
    assert alert.severity == "info" and "traffic" in alert.summary
    for command, workload, serves in [
        ("tritonserver", None, True),
        ("python api_server.py", None, True),
        ("lmdeploy serve api_server llama", None, True),
        ("python -m fastchat.serve.model_worker", None, True),
        ("python app.py", "Deployment", True),
        ("python observer.py", "PyTorchJob", False),
    ]:
        job = Job(kind="kubernetes", id="a/b", workload_kind=workload)
        owner = Owner(user=None, job=job, tree=Job(kind="process", id="node-01:1"))
        assert is_serving(Process(pid=1, command=tuple(command.split())), owner) == serves


@pytest.mark.parametrize(("parent", "severity"), [("uvicorn app:app --workers 2", "info"), ("python a.py", "warning")])
def test_a_server_s_workers_are_info(parent, severity):
    node = Node(gpus=1)
    worker = "python -c 'from multiprocessing.spawn import spawn_main; spawn_main()' --multiprocessing-fork"
    node.run(worker, {0: busy(9000)}, parent=node.run(parent))
    node.cards[0]["utilization"] = 3
    assert [alert.severity for alert in changes(node)] == [severity]


def test_it_repeats_neither_idle_allocation_nor_idle_holder_nor_a_stray_context():
    one_of_four = slurm_node(50, granted=4)
    assert len(changes(one_of_four, kind="idle_allocation")) == 3 and not changes(one_of_four)

    for stops_at in (0, 400):
        node = Node(gpus=1)
        works = lambda time, stops_at=stops_at: time < stops_at or time > 2 * HOUR  # noqa: E731
        node.run("python train.py", {0: idle(9000, works=works)}, cpu_seconds=5)
        assert changes(node, kind="idle_holder")
        assert not changes(node, 2 * HOUR + 900) and not changes(
            node, low_utilization_after=Duration(1200), seconds=1700
        )

    node = Node()
    node.run("python train.py", {3: busy(9000), 0: idle(410), 1: idle(410)}, cpu_seconds=lambda time: time)
    node.cards[3]["utilization"] = 30
    assert not changes(node)


def test_a_slow_start_is_forgiven_and_hovering_at_the_threshold_is_one_alert():
    assert not changes(slurm_node(lambda time: 0 if time < HOUR - 420 else 95), 2 * HOUR)
    hovering = slurm_node(lambda time: 90 if time > 4 * HOUR else 17 if time // HOUR % 2 else 13)
    fired, resolved = changes(hovering, 5 * HOUR)
    assert (fired.time - START, resolved.state) == (HOUR, "resolved")
    assert 4 * HOUR < resolved.time - START < 4 * HOUR + 600


def test_moving_to_another_gpu_starts_no_alert_and_a_rank_s_restart_no_second_one():
    node = Node()
    node.run("python train.py", {0: busy(9000, until=HOUR), 1: idle(9000, since=HOUR)}, cpu_seconds=lambda time: time)
    assert not changes(node, HOUR + 1200)

    node = Node()
    node.run("python train.py", {0: busy(9000), 1: busy(lambda time: 0 if time == HOUR + 120 else 9000, sampled=None)})
    node.cards[0]["utilization"] = node.cards[1]["utilization"] = 3
    assert [alert.gpus for alert in changes(node, HOUR + 600)] == [(0, 1)]


def test_unknown_utilization_neither_fires_nor_resolves_and_the_job_s_end_resolves():
    assert not changes(slurm_node(None))
    assert len(changes(slurm_node(lambda time: 3 if time <= HOUR else None), 2 * HOUR)) == 1
    node = Node(gpus=1)
    node.run("python train.py", {0: busy(9000)}, until=HOUR + 60)
    node.cards[0]["utilization"] = 3
    assert [alert.state for alert in changes(node)] == ["firing", "resolved"]


def test_jobs_that_share_a_card_are_info_and_a_busy_card_excuses_them():
    node = Node(gpus=1)
    for user in ("user1", "user2"):
        node.run("python train.py", {0: busy(9000)}, user=user)
    assert not changes(node)
    node.cards[0]["utilization"] = 5
    assert [alert.severity for alert in changes(node)] == ["info", "info"]


def test_mig_instances_are_judged_by_their_own_activity():
    def instance(name, activity):
        return MigInstance(uuid=f"MIG-{name}", profile="1g.10gb", memory_total=10 * GIB, graphics_activity=activity)

    pod = Pod(
        uid=pod_uid(),
        namespace="lab",
        name="empty",
        running=True,
        containers=(PodContainer(name="main", device_ids=("MIG-c",)),),
    )
    node = Node(gpus=1, schedulers=SchedulerFacts(pods=(pod,)))
    instances = instance("a", 90), instance("b", 2), instance("c", 0)
    node.cards[0] |= MIG | {"mig_instances": instances}
    for name in "ab":
        node.run("python train.py", {0: busy(9000, mig_uuid=f"MIG-{name}")})
    (low,), (empty,) = changes(node), changes(node, kind="idle_allocation")
    assert (low.mig_uuid, low.severity) == ("MIG-b", "warning")
    assert (empty.job.pod, empty.severity, empty.wasted_bytes) == ("empty", "warning", 10 * GIB)

    node.cards[0]["mig_instances"] = tuple(replace(each, graphics_activity=None) for each in instances)
    assert not changes(node)
    assert [alert.severity for alert in changes(node, kind="idle_allocation")] == ["info"]
