"""Nothing that one user does on a node cuts it off from the hub, or hides a fault or another user's alert."""

import fcntl
import gzip
import os
import random
from collections import Counter
from contextlib import ExitStack

import msgspec
import pytest
from msgspec.structs import replace

from benchmarks.synthetic import START, process
from gpuwatch.agent.latest import LatestSample
from gpuwatch.agent.trimming import trimmed_report
from gpuwatch.collect.accounts import user_name
from gpuwatch.collect.leases import PREFIX, LeaseRecord
from gpuwatch.collect.procfs import parse_environment
from gpuwatch.collect.variables import allow_list
from gpuwatch.config.placement import PlacementSettings
from gpuwatch.config.values import Duration
from gpuwatch.detect.postmortem.rate_limit import RateLimiter
from gpuwatch.detect.postmortem.ring_buffer import RingBuffer
from gpuwatch.model.exits import ProcessExit
from gpuwatch.model.lease import Lease
from gpuwatch.model.summary import summarize
from gpuwatch.pipeline.node import Step
from tests.agent.link import fail, linked
from tests.detect.rig import Rig, gpu, holding, node
from tests.launch.rig import leases_in
from tests.store.building import postmortem
from tests.support.alerts import make_alert
from tests.support.system import need_root

NO_SUCH_PID = 1 << 23
NAMES = ("SLURM_JOB_NAME", "SLURM_JOB_ACCOUNT", "SLURM_JOB_PARTITION", "SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")
LOST = replace(gpu(index=7), fault="lost", allocations=None)


def noise(seed, chars=4096):
    """Text that hardly compresses."""
    return "".join(map(chr, random.Random(seed).choices(range(0x4E00, 0x9FFF), k=chars)))


@pytest.fixture
def link(tmp_path, monkeypatch):
    with linked(tmp_path, monkeypatch, placement=PlacementSettings(idle_allocation_after=Duration(1))) as link:
        yield link


def play(link, snapshot, samples=3):
    link.play(replace(snapshot, time=START + 10 * number) for number in range(samples))


def firing_on(hub):
    return Counter((alert.kind, *alert.users) for alert in hub.state.alerts.firing())


def crowd(count, job_of=lambda pid: pid):
    """user1 has that many processes with long variables on GPU 0, and user2 has one small process there."""
    pids = range(1000, 1000 + count)
    texts = {job: noise(job, 4096 if count < 200 else 300) for job in set(map(job_of, pids))}
    processes = [
        replace(
            process(pid, "user1"),
            env={"SLURM_JOB_ID": str(job_of(pid)), **dict.fromkeys(NAMES, texts[job_of(pid)])},
        )
        for pid in pids
    ]
    allocations = [*(holding(pid, 70 / count) for pid in pids), holding(9000, 0.01)]
    return node(gpu(*allocations), LOST, processes=[*processes, process(9000, "user2")])


def test_one_users_lease_files_are_bounded_and_hide_nobody_elses(tmp_path):
    need_root()
    with ExitStack() as held:

        def lease(number, uid, is_held=True):
            path = tmp_path / f"{PREFIX}{number}"
            path.write_bytes(msgspec.json.encode(LeaseRecord(pid=NO_SUCH_PID + number, uuids=("0", "1"))))
            os.chown(path, uid, uid)
            if is_held:
                fcntl.flock(held.enter_context(path.open()), fcntl.LOCK_EX)

        lease(0, 2000)
        for number in range(1, 5000):
            lease(number, 1000, is_held=number > 4500)
        lease(5000, 3000)
        users = Counter(each.user for each in leases_in(tmp_path))
    assert users == {user_name(1000): 64, user_name(2000): 1, user_name(3000): 1}


def test_one_users_alerts_are_bounded_and_the_rest_are_counted(link):
    cards = [gpu(index=index) for index in range(7)]
    uuids = tuple(card.uuid for card in cards)
    flood = [Lease(pid=NO_SUCH_PID + number, gpu_uuids=uuids, user="user1") for number in range(100)]
    play(link, node(*cards, LOST, leases=(*flood, Lease(pid=9000, gpu_uuids=uuids[:1], user="user2"))))
    link.push()
    expected = {("idle_allocation", "user1"): 64, ("idle_allocation", "user2"): 1, ("hardware_fault",): 1}
    assert firing_on(link.hub) == expected
    assert link.hub.state.cluster.get("node-01").report.omitted_alerts == 700 - 64
    link.agent.latest_feed = link.feed, LatestSample("node-01", link.agent.state.cluster, link.agent.state.settings)
    assert link.agent.client.get("/metrics").text.count("\ngpuwatch_alert_start_time_seconds{") == 66


def test_long_variables_leave_the_report_small_and_whole(link):
    play(link, crowd(140, job_of=lambda pid: 7))
    link.push()
    report = link.hub.state.cluster.get("node-01").report
    assert len(report.processes) == 141 and len(msgspec.msgpack.encode(report)) < 400_000
    assert firing_on(link.hub)["hardware_fault",] == 1


def test_a_process_keeps_a_bounded_environment_with_its_short_values_whole():
    variables = {f"CUDA_MPS_{number}": "x" * 5000 for number in range(100)} | {"SLURM_JOB_ID": "4242"}
    kept = parse_environment("".join(f"{name}={value}\0" for name, value in variables.items()).encode(), allow_list())
    assert kept["SLURM_JOB_ID"] == "4242" and sum(map(len, kept.values())) <= 8192


def test_long_search_paths_do_not_cut_a_list_of_gpus_short():
    uuids = ",".join(f"GPU-{number:036}" for number in range(8))
    variables = dict.fromkeys(("PATH", "LD_LIBRARY_PATH", "PYTHONPATH"), "/opt/module/lib:" * 250)
    variables |= {f"OMPI_COMM_WORLD_{number}": "1" for number in range(30)} | {"CUDA_VISIBLE_DEVICES": uuids}
    raw = "".join(f"{name}={value}\0" for name, value in variables.items()).encode()
    kept = parse_environment(raw, allow_list(["*PATH"]))
    assert kept["CUDA_VISIBLE_DEVICES"] == uuids and sum(map(len, kept.values())) <= 8192


def test_a_report_of_too_many_processes_is_trimmed_at_their_owners_cost(link):
    play(link, crowd(600))
    link.push()
    report = link.hub.state.cluster.get("node-01").report
    assert report.trimmed and len(msgspec.msgpack.encode(report)) <= 512 << 10
    assert {process.pid for process in report.processes} == {each.pid for each in report.gpus[0].allocations} > {9000}
    assert "too large" in "".join(link.agent.state.notices.values())
    rows = link.hub.client.get("/api/v1/usage?by=job&limit=1000").json["rows"]
    assert 512 <= len(rows) <= 514


def test_a_real_sweep_of_48_processes_on_each_of_8_gpus_arrives_whole(link):
    options = tuple(f"model.layer_{number}.dropout=0.1" for number in range(100))
    processes = [replace(process(pid, "user1"), command=("python", "train.py", *options)) for pid in range(1000, 1384)]
    cards = [gpu(*(holding(each.pid, 1) for each in processes[index::8]), index=index) for index in range(8)]
    play(link, node(*cards, processes=processes), samples=1)
    link.push()
    report = link.hub.state.cluster.get("node-01").report
    assert report == link.step.report and len(report.processes) == 384


@pytest.mark.parametrize("max_bytes", [4000, 0])
def test_trimming_makes_no_card_look_free_that_is_not(link, max_bytes):
    cards = [gpu(index=index) for index in range(3)]
    leases = [Lease(pid=NO_SUCH_PID + n, gpu_uuids=(cards[n == 99].uuid,), user="user1") for n in range(100)]
    play(link, node(*cards, leases=tuple(leases)), samples=1)
    report = trimmed_report(link.step.report, max_bytes)
    assert report.trimmed and [card.state == "free" for card in summarize(report, []).gpus] == [False, False, True]


def test_a_fault_names_every_user_that_it_hit_however_many_jobs_one_has():
    pids = [*range(100, 200), 200, *range(300, 400)]
    processes = [process(pid, "user2" if pid == 200 else "user1") for pid in pids]
    rig = Rig().play(0, node(gpu(*(holding(pid, 0.1) for pid in pids)), processes=processes))
    rig.play(0, node(replace(gpu(), fault="lost", allocations=None)))
    assert Counter(hit.user for hit in rig.alert.at_risk) == {"user1": 63, "user2": 1}


@pytest.mark.parametrize(("max_bytes", "status"), [(100_000, None), (20_000, 413), (2_000, 413)])
def test_behind_a_proxy_with_a_low_limit_the_node_stays_up_and_its_fault_gets_through(link, max_bytes, status):
    play(link, crowd(150), samples=1)
    flood = [make_alert(node="node-01", job=str(n), evidence=(noise(n, 300),), severity="critical") for n in range(200)]
    other = make_alert(node="node-01", job="other", users=("user2",), severity="critical")
    lost = make_alert("hardware_fault", "node-01", gpu=7, job=None, severity="critical")
    link.feed.publish(Step(link.step.report, [], [*flood, other, lost], []))
    link.hub.meddle = lambda body: len(body) > max_bytes and fail(status)
    for _ in range(12):
        link.push()
        assert {lost.id, other.id} <= {alert.id for alert in link.hub.state.alerts.firing()}
        link.set_time(link.agent.now + 10)
        link.hub.hub.evaluate()
    (shown,) = link.hub.client.get("/api/v1/nodes").json["nodes"]
    assert shown["up"] and [card["state"] for card in shown["gpus"]] == ["in_use", "faulty"]
    assert link.hub.client.get("/api/v1/alerts?state=resolved").json["alerts"] == []

    link.hub.meddle = lambda body: None
    link.push(31)
    assert not link.hub.state.cluster.get("node-01").report.trimmed
    assert link.hub.state.alerts.detail(flood[0].id) and link.agent.state.notices == {}


def test_a_neighbours_processes_do_not_make_a_postmortem_too_large_to_store(link):
    crowded = crowd(300)
    victim = holding(9000, 9.9)
    full = replace(crowded, gpus=(gpu(*crowded.gpus[0].allocations[:-1], victim),))
    growing = replace(crowded, gpus=(gpu(*crowded.gpus[0].allocations[:-1], replace(victim, memory_used=1 << 30)),))
    after = replace(crowded, gpus=(gpu(*crowded.gpus[0].allocations[:-1]),), processes=crowded.processes[:-1])
    link.play(replace(each, time=START + 2 * number) for number, each in enumerate([growing, full, full, after]))
    link.push(3)
    (found,) = link.hub.client.get("/api/v1/postmortems").json["postmortems"]
    assert found["victim"] in found["holders"] and len(found["holders"]) <= 32


def test_one_users_failures_do_not_use_up_the_hours_postmortems():
    limiter = RateLimiter()

    def is_admitted(number, user):
        found = postmortem(str(number), pid=number).postmortem
        found = replace(found, victim=replace(found.victim, user=user))
        return bool(limiter.admit(number, found, f"GPU {number}", was_forecast=True))

    assert sum(is_admitted(number, "user1") for number in range(50)) == 15
    assert is_admitted(50, "user2")


def test_when_hundreds_of_processes_end_together_another_users_is_still_looked_into():
    crowded = crowd(300)
    exits = (ProcessExit(pid=9000, time=START, killed=True),)
    rig = Rig().play(0, crowded).play(0, node(gpu(), LOST, awaited_exits=(9000,)))
    rig.play(0, node(gpu(), LOST, exits=exits))
    assert [record.postmortem.victim.pid for record in rig.postmortems] == [9000]
    assert len(rig.pipeline._recorder._departures) == 256


@pytest.mark.parametrize(("processes", "is_kept"), [(10, True), (140, False)])
def test_a_postmortems_recording_is_bounded_and_keeps_its_last_snapshots(processes, is_kept):
    snapshot, buffer = crowd(processes), RingBuffer()
    for second in range(100):
        buffer.add(second, replace(snapshot, time=START + second))
    recording = buffer.recording("node-01")
    assert len(recording) <= 1 << 20 and bool(recording) == is_kept
    if is_kept:
        assert msgspec.json.decode(gzip.decompress(recording).splitlines()[-1])["time"] == START + 99
