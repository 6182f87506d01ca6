import pytest

from gpuwatch.config.settings import Settings
from gpuwatch.model.gpu import MigInstance
from gpuwatch.model.schedulers import SchedulerFacts, SlurmJob
from gpuwatch.model.snapshot import DriverProblem, Visibility
from gpuwatch.pipeline.node import Pipeline
from tests.placement.nodes import Node, Use, busy, gist, idle, slurm_cgroup

HOUR, MINUTE = 3600, 60


def using_cpu(share):
    return lambda time: round(5 + share * time, 2)


@pytest.mark.parametrize("interval", [30, 300])
@pytest.mark.parametrize(
    ("options", "words", "fix"),
    [
        ({"cpu_seconds": using_cpu(0.0011)}, "has been idle for 30 min", "kill 1000"),
        ({}, "has been idle", "kill 1000"),
        ({"state": "T", "cpu_seconds": 5}, "is stopped", "kill -CONT 1000"),
        ({"ppid": lambda time: 999 if time < 100 else 1}, "left behind by a dead parent", "kill 1000"),
        ({"ppid": 1, "env": {"LOCAL_RANK": "1"}}, "left behind by a dead parent", "kill 1000"),
        ({"ppid": 1}, "has been idle", "kill 1000"),
        ({"cgroup": slurm_cgroup(7)}, "Slurm job 7", "scancel 7"),
    ],
)
def test_an_idle_holder_is_reported_after_half_an_hour_as_what_it_is(options, words, fix, interval):
    node = Node(gpus=1)
    pid = node.run("python a.py", {0: idle(9000)}, **options)
    [(at, alert)] = node.changes(2100, interval)
    assert (at, gist(alert), alert.wasted_bytes) == (1800, ("idle_holder", "warning", [0], [pid]), 9000 << 20)
    assert words in alert.summary
    assert fix in alert.fix


def test_an_idle_bare_context_is_only_shown():
    node = Node(gpus=1)
    node.run("python -m ipykernel_launcher", {0: idle(518)})
    alert = node.one_alert(1900, MINUTE, within=1800)
    assert (alert.severity, "kernel" in alert.fix) == ("info", True)


def test_an_idle_holder_beside_a_busy_neighbour_is_found_and_clears_when_it_works():
    node = Node(gpus=1)
    pid = node.run("python a.py", {0: Use(9000, works=lambda time: time >= 2000)})
    node.run("python b.py", {0: busy(72_000)}, user="user2")
    (_, alert), (resolved_at, _) = node.changes(2100, 20)
    assert (alert.pids, [victim.user for victim in alert.at_risk], resolved_at) == ((pid,), ["user2"], 2040)


def test_the_fix_does_not_end_a_job_whose_other_processes_work():
    node = Node(gpus=1)
    pid = node.run("python a.py", {0: idle(9000)}, cgroup=slurm_cgroup(7))
    node.run("python b.py", {0: busy(9000)}, cgroup=slurm_cgroup(7))
    assert f"`kill {pid}`" in node.one_alert(1800, 300, within=1800).fix


def light_server(node):
    node.run("python serve.py", {0: idle(9000)}, cpu_seconds=using_cpu(0.006))


def server_with_a_request_every_twenty_minutes(node):
    node.run("python serve.py", {0: idle(9000)}, cpu_seconds=lambda time: 3 * (time // 1200))


def server_that_only_the_cards_activity_shows(node):
    node.cards[0]["sm_activity"] = lambda time: 0.08 if time % 600 == 0 else 0
    node.run("python serve.py", {0: idle(9000)}, cpu_seconds=using_cpu(0.001))


def rank_that_waits_for_the_others(node):
    node.ranks(lambda rank: {rank: Use(9000, works=rank == 0)}, count=2)


def activity_that_cannot_be_told_apart(node):
    node.run("python a.py", {0: busy(3000, sampled=None)})
    node.run("python b.py", {0: idle(9000, sampled=None)}, user="user2")


def display_server(node):
    node.run("/usr/bin/Xorg", {0: idle(2000, kind="graphics")}, user="root")


@pytest.mark.parametrize(
    "arrange",
    [
        light_server,
        server_with_a_request_every_twenty_minutes,
        server_that_only_the_cards_activity_shows,
        rank_that_waits_for_the_others,
        activity_that_cannot_be_told_apart,
        display_server,
    ],
)
def test_quiet_work_is_not_idleness(arrange):
    node = Node(gpus=2)
    arrange(node)
    assert node.changes(2 * HOUR, 2 * MINUTE) == []


def test_idle_time_carries_over_a_restart_but_the_time_unwatched_does_not_count():
    node = Node(gpus=1)
    node.run("python a.py", {0: idle(9000)})
    before = Pipeline("node-01", Settings())
    assert not any(before.step(snapshot).firing for snapshot in node.snapshots(1200, MINUTE))
    after = Pipeline("node-01", Settings(), checkpoint=before.checkpoint())
    times = [time for time in range(HOUR, HOUR + 900, MINUTE) if after.step(node.snapshot(time)).changes]
    assert times == [HOUR + 600]


def test_an_idle_alert_survives_the_loss_of_the_timers():
    node = Node(gpus=1)
    node.run("python a.py", {0: idle(9000)})
    before = Pipeline("node-01", Settings())
    firing = [before.step(snapshot) for snapshot in node.snapshots(1800, MINUTE)][-1].firing
    after = Pipeline("node-01", Settings(), firing)
    assert [alert.kind for alert in firing] == ["idle_holder"]
    assert not any(after.step(node.snapshot(time)).changes for time in range(1860, 4000, MINUTE))


def job_with(gres):
    return SchedulerFacts(slurm_jobs=(SlurmJob(id="7", name="train", user="user1", gres=gres),))


def test_a_granted_gpu_with_nothing_on_it_is_reported_until_the_job_ends():
    node = Node(gpus=2, schedulers=lambda time: job_with("gpu:2(IDX:0-1)") if time < 2400 else SchedulerFacts())
    node.run("python a.py", {0: busy(9000)}, cgroup=slurm_cgroup(7), until=2400)
    (at, alert), (resolved_at, _) = node.changes(2500, MINUTE)
    assert (at, resolved_at, gist(alert)) == (1800, 2400, ("idle_allocation", "warning", [1], []))
    assert alert.summary == "Slurm job 7 (train, user1) holds GPU 1 and has run nothing on it for 30 min."
    assert "--gres=gpu:1" in alert.fix


def test_a_silent_scheduler_does_not_resolve_an_idle_allocation():
    silent = SchedulerFacts(unknown=("slurm",))
    node = Node(gpus=1, schedulers=lambda time: job_with("gpu:1(IDX:0)") if time < 2000 else silent)
    assert "scancel 7" in node.one_alert(3000, MINUTE, within=1800).fix


@pytest.mark.parametrize("case", ["short programs", "through Docker", "hidden", "unreadable", "shard"])
def test_a_granted_gpu_that_may_be_in_use_is_not_sent_as_idle(case):
    node = Node(gpus=1, schedulers=job_with("shard:1(1/4)" if case == "shard" else "gpu:1(IDX:0)"))
    if case == "short programs":
        node.cards[0]["utilization"] = lambda time: 30 if time % 900 == 0 else 0
    elif case == "through Docker":
        node.run("python a.py", {0: busy(9000)}, cgroup=f"/docker/{'a' * 64}")
    elif case == "hidden":
        node.unlisted[0], node.fields["hidden_by"] = 9000, Visibility(pid_namespace=True)
    elif case == "unreadable":
        node.unreadable = [0]
    assert [alert for _, alert in node.loud(HOUR, 5 * MINUTE) if alert.kind == "idle_allocation"] == []


@pytest.mark.parametrize("neighbour", [False, True])
def test_memory_with_no_process_is_reported_after_two_minutes_and_clears(neighbour):
    node = Node(gpus=2)
    node.unlisted[1] = lambda time: 20_000 if time < 200 else 0
    if neighbour:
        node.run("python a.py", {1: busy(55_000)})
    (at, alert), (resolved_at, _) = node.changes(300, 10)
    assert (at, resolved_at, gist(alert)) == (120, 230, ("orphan_memory", "warning", [1], []))
    assert (alert.wasted_bytes, len(alert.at_risk)) == (20_000 << 20, neighbour)
    assert "fuser -v /dev/nvidia1" in alert.fix


def test_a_dead_pid_that_the_driver_still_lists_is_orphan_memory():
    node = Node(gpus=1, boot_id="boot")
    pid = node.run("python a.py", {0: idle(9000)}, hidden=True)
    assert gist(node.one_alert(2000, MINUTE, within=120)) == ("orphan_memory", "warning", [0], [pid])


@pytest.mark.parametrize(
    ("card", "unlisted", "size"),
    [
        pytest.param({}, 600, 9000, id="the driver's reserve"),
        pytest.param({}, lambda time: 9000 * (time < 100), 9000, id="a slow exit"),
        pytest.param({}, lambda time: 2000 + 30 * time, 9000, id="still growing"),
        pytest.param({}, 9000, None, id="no size for the process"),
        pytest.param({"unified_memory": True}, 9000, 9000, id="the host's own memory"),
        pytest.param({"name": "NVIDIA GH200 480GB"}, 9000, 9000, id="files cached by the kernel"),
        pytest.param({"mig_instances": (MigInstance(uuid="MIG-a"),)}, 9000, 9000, id="MIG"),
    ],
)
def test_other_unlisted_memory_is_not_sent(card, unlisted, size):
    node = Node(gpus=1)
    node.cards[0] |= card
    node.unlisted[0] = unlisted
    node.run("python a.py", {0: busy(size)})
    assert node.loud(300, 20) == []


@pytest.mark.parametrize(
    ("hidden_by", "listed", "remedy"),
    [
        (Visibility(pid_namespace=True), False, "--pid=host"),
        (Visibility(pid_namespace=True), True, "--pid=host"),
        (Visibility(hidepid=True), True, "gid="),
        (Visibility(), True, "hidepid"),
        (Visibility(), False, "--pid=host"),
    ],
)
def test_hidden_processes_are_one_blind_alert_and_never_orphan_memory(hidden_by, listed, remedy):
    node = Node(gpus=2, hidden_by=hidden_by)
    for gpu in (0, 1):
        if listed:
            node.run("python a.py", {gpu: Use(9000, works=gpu == 0)}, hidden=True)
        else:
            node.unlisted[gpu], node.cards[gpu]["utilization"] = 9000, 90 * (gpu == 0)
    alert = node.one_alert(400, 10)
    assert gist(alert) == ("monitor_blind", "warning", [], [])
    assert remedy in alert.fix


def test_a_namespace_is_reported_only_once_it_hides_something_and_then_stays_reported():
    node = Node(gpus=1, hidden_by=Visibility(pid_namespace=True))
    node.run("python mine.py", {0: busy(9000)})
    node.unlisted[0] = lambda time: 9000 * (100 <= time < 200 or time > 400)
    assert [(at, alert.state) for at, alert in node.changes(500, 10)] == [(120, "firing")]


@pytest.mark.parametrize(
    ("reason", "had_gpus", "fires"), [("no_permission", 0, True), ("error", 1, True), ("no_library", 0, False)]
)
def test_a_driver_that_cannot_be_reached_is_blindness_unless_there_never_was_one(reason, had_gpus, fires):
    problem = DriverProblem(reason=reason, message="NVML says no.")
    pipeline = Pipeline("node-01", Settings())
    pipeline.step(Node(gpus=had_gpus).snapshot())
    firing = [pipeline.step(Node(gpus=0, driver_problem=problem).snapshot(time)) for time in range(2, 30, 2)][-1].firing
    assert [alert.evidence for alert in firing if alert.kind == "monitor_blind"] == [("NVML says no.",)] * fires


def test_an_unreadable_process_list_is_blindness_and_resolves_nothing():
    node = Node(gpus=2)
    node.run("python a.py", {1: busy(9000), 0: idle(500)})
    node.unreadable = lambda time: [0] if 40 <= time < 200 else []
    changes = [(at, alert.kind, alert.state) for at, alert in node.changes(260, 10)]
    assert changes == [
        (20, "stray_context", "firing"),
        (60, "monitor_blind", "firing"),
        (230, "monitor_blind", "resolved"),
    ]
