"""How a log's findings are joined with what the card and the kernel showed, and who sees them."""

import contextlib

import pytest
from msgspec.structs import replace

from benchmarks.synthetic import START, process
from gpuwatch.collect.kmsg import KernelLog
from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.daemon import ServerSettings
from gpuwatch.config.settings import Settings
from gpuwatch.model.exits import OomKill, ProcessExit
from gpuwatch.model.finding import node_finding
from gpuwatch.model.gpu import XidDetail
from gpuwatch.server.routes import SHARED_ROUTES
from tests.detect.rig import Rig, gpu, holding, node
from tests.detect.test_postmortem import only, postmortems_of, recorded
from tests.detect.test_stalls import SPINNING, showing
from tests.support.app import AS_ADMIN, local_app

RUNNING, EMPTY = node(gpu(holding(100, 5))), node(gpu())
PRIVATE = "patient-4711"


def exit_of(pid, kind, at=9, confidence="high", **fields):
    finding = replace(node_finding(kind, "warning", PRIVATE, [PRIVATE], PRIVATE), confidence=confidence)
    return ProcessExit(pid=pid, time=START + at, findings=(finding,), **fields)


def ending(*exits, before=RUNNING, after=EMPTY):
    return Rig().play(10, before).play(4, replace(after, awaited_exits=(100,))).play(0, replace(after, exits=exits))


def test_a_failure_on_an_empty_card_is_confirmed_and_its_recording_replays_without_the_logs_text(tmp_path):
    (record,) = ending(exit_of(100, "program_error")).postmortems
    postmortem = record.postmortem
    assert (postmortem.confirmed, postmortem.findings[0].pids, postmortem.findings[0].fix) == (True, (100,), PRIVATE)
    assert PRIVATE not in repr(postmortem.without_log_text())
    (tmp_path / "last.jsonl.gz").write_bytes(record.recording)
    snapshots = list(read_recording(tmp_path / "last.jsonl.gz")[1])
    assert PRIVATE not in repr(snapshots)
    assert postmortems_of(snapshots)[0].postmortem.without_log_text() == postmortem.without_log_text()


def test_a_full_cards_post_mortem_waits_for_the_log_and_a_later_answer_replaces_it(tmp_path):
    full = node(gpu(holding(100, 79)))
    assert only(ending(exit_of(100, "oom_capacity"), before=full)).confirmed
    waiting = Rig().play(10, full).pipeline.step(replace(EMPTY, time=START + 10, awaited_exits=(100,)))
    assert (len(waiting.report.awaited_jobs), waiting.postmortems) == (1, [])
    late = replace(EMPTY, exits=(exit_of(100, "oom_capacity"),))
    first, second = ending(before=full).play(200, EMPTY).play(0, late).postmortems
    assert [record.postmortem.confirmed for record in (first, second)] == [False, True]
    with local_app(tmp_path) as local:
        for record in (first, second, first):
            local.state.history.add_postmortem(record)
        assert [each["confirmed"] for each in local.client.get("/api/v1/postmortems").json["postmortems"]] == [True]


@pytest.mark.parametrize(("gib", "kind", "cause"), [(60, "oom_neighbour", "neighbour"), (1, "oom_capacity", "unknown")])
def test_an_oom_that_the_log_cannot_account_for_is_joined_with_the_neighbour(gib, kind, cause):
    before, after = node(gpu(holding(100, 5), holding(200, gib))), node(gpu(holding(200, gib)))
    postmortem = only(ending(exit_of(100, "oom_capacity", confidence="medium"), before=before, after=after))
    assert (postmortem.findings[0].kind, postmortem.likely_cause) == (kind, cause)
    assert "pid 200, user2" in postmortem.findings[0].evidence[-1]


@pytest.mark.parametrize(
    ("code", "pid", "logged", "kind"),
    [
        (31, 100, None, "kernel_fault"),
        (31, 200, None, None),
        (45, 100, None, None),
        (48, None, "kernel_fault", "hardware_fault"),
        (31, 200, "program_error", "program_error"),
    ],
)
def test_an_xid_is_the_cause_if_it_names_the_process_or_broke_the_card(code, pid, logged, kind):
    faulted = node(gpu(holding(100, 5), xids=(code,), xid_details=(XidDetail(code=code, pid=pid),)))
    exits = (exit_of(100, logged),) if logged else ()
    rig = Rig().play(10, RUNNING).play(0, faulted).play(0, replace(EMPTY, exits=exits))
    assert [record.postmortem.findings[0].kind for record in rig.postmortems] == [kind] * bool(kind)
    assert all(f"Xid {code}" in " ".join(record.postmortem.evidence) for record in rig.postmortems)


def test_a_process_that_dies_long_after_its_gpu_was_lost_gets_the_xid():
    lost = node(replace(gpu(), allocations=None, fault="lost"))
    fell = replace(lost, gpus=(replace(lost.gpus[0], xids=(79,)),))
    rig = Rig().play(10, RUNNING).play(0, fell).play(600, lost)
    rig.play(0, replace(lost, exits=(exit_of(100, "collective_timeout", 610),)))
    assert (only(rig).findings[0].kind, only(rig).secondary) == ("hardware_fault", False)


def test_oom_kills_are_read_from_the_kernels_own_log_lines(tmp_path):
    path = tmp_path / "kmsg"
    path.touch()
    with contextlib.closing(KernelLog(str(path))) as log:
        path.write_text(
            "3,1,10,-;Memory cgroup out of memory: Killed process 100 (python) total-vm:9kB\n"
            "3,2,20,-;Out of memory: Kill process 200 (python) score 900 or sacrifice child\n"
            "11,3,30,-;Out of memory: Killed process 300 (from user space)\n"
        )
        assert log.read().oom_kills == (OomKill(pid=100, by_cgroup=True), OomKill(pid=200))


def test_the_kernels_oom_kill_confirms_without_a_log():
    killed = replace(RUNNING, oom_kills=(OomKill(pid=100, by_cgroup=True),))
    postmortem = only(Rig().play(10, RUNNING).play(0, killed).play(4, EMPTY))
    assert (postmortem.confirmed, postmortem.findings[0].kind) == (True, "oom_host")
    other = replace(RUNNING, oom_kills=(OomKill(pid=999),))
    assert not Rig().play(10, RUNNING).play(0, other).play(4, EMPTY).postmortems


def test_ending_a_stray_as_its_alert_asks_leaves_no_post_mortem():
    snapshots = recorded("placement/darknet")
    tight = max(snapshots, key=lambda snapshot: len(snapshot.gpus[0].allocations))
    stray = min(tight.gpus[0].allocations, key=lambda allocation: allocation.memory_used).pid
    # Its own cards are nearly full too, as training usually leaves them.
    full = replace(tight, gpus=tuple(replace(g, memory_used=g.memory_total, memory_free=0) for g in tight.gpus))
    left = (replace(g, allocations=tuple(a for a in g.allocations if a.pid != stray)) for g in full.gpus)
    rig = Rig().play(120, full)
    assert not rig.play(4, replace(full, gpus=tuple(left))).postmortems


def test_a_reused_pid_does_not_give_one_users_log_to_another():
    reused = node(gpu(holding(100, 5)), processes=[replace(process(100, "user2"), start_time=START + 20)])
    rig = ending(exit_of(100, "program_error")).play(10, reused)
    rig.play(0, replace(EMPTY, exits=(exit_of(100, "oom_capacity", 26),)))
    found = [(record.postmortem.victim.user, record.postmortem.findings[0].kind) for record in rig.postmortems]
    assert found == [("user1", "program_error"), ("user2", "oom_capacity")]


def ranks(first):
    cgroup = "/system.slice/slurmstepd.scope/job_7/step_0"
    processes = [replace(process(100 + n), cgroup=cgroup, env={"RANK": str(first + n)}) for n in range(2)]
    return node(*(gpu(holding(100 + n, 5), index=n) for n in range(2)), processes=processes)


def test_a_job_on_many_nodes_gets_the_first_ranks_error_once_and_only_its_owner_and_admins_read_it(tmp_path):
    idle = node(gpu(), gpu(index=1))
    stories = {
        # The ranks of this node share a log, which names rank 3, and rank 2 happens to exit first.
        "b": (
            2,
            {
                24: exit_of(100, "program_error", 20, failed_rank=3),
                26: exit_of(101, "program_error", 21, failed_rank=3),
            },
        ),
        "a": (0, {24: exit_of(100, "network_fault", 19)}),  # this node's clock is behind
        "c": (4, {620: exit_of(101, "collective_timeout", 619)}),
    }
    server = ServerSettings(trusted_proxies=("192.0.2.1",), user_header="X-User")
    with local_app(tmp_path, Settings(server=server)) as local:
        for name, (first, exits) in stories.items():
            frames = {t: ranks(first) if t < min(exits) else idle for t in range(0, max(exits) + 1, 2)}
            frames |= {t: replace(idle, exits=(each,)) for t, each in exits.items()}
            local.feed([replace(frame, time=START + t) for t, frame in frames.items()], name)
        (postmortem,) = local.client.get("/api/v1/usage/job?id=7").json["postmortems"]
        assert (postmortem["node"], postmortem["rank"], postmortem["findings"][0]["kind"]) == ("b", 3, "program_error")
        for path in ("usage/job?id=7", "postmortems", f"postmortems/{postmortem['id']}"):
            callers = [{}, {"X-User": "user2"}, {"X-User": "user1"}, AS_ADMIN]
            proxy = {"REMOTE_ADDR": "192.0.2.1"}
            texts = [local.client.get(f"/api/v1/{path}", headers=each, environ_base=proxy).text for each in callers]
            assert [PRIVATE in text for text in texts] == [False, False, True, True]


def test_no_other_route_shows_a_logs_text_even_to_admins(tmp_path):
    running = ranks(0)
    failed = replace(running, exits=(exit_of(100, "program_error", 20),))
    with local_app(tmp_path) as local:
        local.feed([replace(running if t < 20 else failed, time=START + t) for t in range(0, 21, 2)])
        paths = [route.path for route in SHARED_ROUTES if route.method == "GET" and "<" not in route.path]
        details = [f"/api/v1/{each}" for each in ("nodes/node-01", "jobs/7", "users/user1", "usage/job?id=7")]
        answers = {path: local.client.get(path, headers=AS_ADMIN) for path in paths + details}
    assert {answers[path].status_code for path in ["/metrics", "/api/v1/notifications", *details]} == {200}
    assert {path for path, answer in answers.items() if PRIVATE in answer.text} == {"/api/v1/postmortems", details[-1]}


def test_a_sweep_of_failing_jobs_leaves_room_for_other_users():
    rig = Rig()
    for pid in [*range(100, 140), 200]:
        rig.play(0, node(gpu(holding(pid, 5)))).play(0, replace(EMPTY, exits=(exit_of(pid, "program_error"),)))
    assert [record.postmortem.victim.user for record in rig.postmortems] == ["user1"] * 30 + ["user2"]


def logging(snapshot, pid, every):
    return lambda t: replace(snapshot, growing_logs=(pid,) if t % every == 0 else ())


def test_a_growing_log_is_evidence_against_a_stall():
    spinning = showing(SPINNING, sm_activity=0.8)
    assert not Rig(10).play(1500, logging(spinning, 100, 300)).changes
    rig = Rig(10).play(700, logging(spinning, 200, 10))  # a neighbour's log says nothing about it
    assert rig.play(0, logging(spinning, 100, 10)).play(200, spinning).alert.kind == "stalled_job"
    assert not rig.play(200, logging(spinning, 100, 20)).firing


@pytest.mark.parametrize(("every", "kinds"), [(600, []), (10_000, ["idle_holder"])])
def test_a_growing_log_is_evidence_against_an_idle_holder(every, kinds):
    idle = node(gpu(holding(100, 9, 0), utilization=0), processes=[replace(process(100), cpu_seconds=5.0)])
    rig = Rig(60).play(2400, logging(idle, 100, every))
    assert [alert.kind for alert in rig.pipeline.step(replace(idle, time=START + rig.now)).firing] == kinds
