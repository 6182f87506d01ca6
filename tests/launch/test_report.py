"""What `gpuwatch run` sees on the cards, and says at the end."""

import os
import re
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gpuwatch.config.settings import Settings
from gpuwatch.launch import failure, summary
from gpuwatch.launch.grants import Leasable
from gpuwatch.launch.short_lived import ShortLivedFindings
from gpuwatch.launch.watch import Observations, RunMonitor
from gpuwatch.model.finding import node_finding
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.job import Job
from gpuwatch.model.process import Process
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.text import GIB
from tests.launch.rig import card, python, uuid
from tests.support.daemons import Daemon
from tests.support.system import wait_for

CONTEXT = 518 << 20
OUT_OF_MEMORY = "RuntimeError: CUDA error: out of memory"


def work(pid, size=20 * GIB):
    return {"pid": pid, "memory_used": size, "sm_utilization": 90}


def wait_for_samples(launcher, samples=5):
    """The NVML child writes a message for each GPU and two more in each sample, so its writes count the samples."""
    children = subprocess.check_output(["ps", "-o", "pid=,args=", "-ww", "--ppid", str(launcher.pid)], text=True)
    (reader,) = (line.split()[0] for line in children.splitlines() if "nvml.worker" in line)

    def writes():
        return int(Path(f"/proc/{reader}/io").read_text().split("syscw:")[1].split()[0])

    enough = writes() + (samples + 1) * 4
    wait_for(lambda: writes() >= enough, what="the launcher to sample")


def play(rig, *arguments, frames, then="true"):
    rig.show(card(0), card(1))
    launcher, pid, _ = rig.hold(*arguments, then=then)
    for frame in frames(pid):
        rig.show(*frame)
        wait_for_samples(launcher)
    stderr = launcher.communicate("\n", timeout=60)[1]
    return launcher.returncode, stderr


def with_a_stray(pid):
    return [[card(0, [{"pid": pid, "memory_used": CONTEXT}]), card(1, [work(pid)])]]


def test_the_peak_is_the_commands_own_and_a_clean_run_passes_the_guard(rig):
    def frames(pid):
        return [[card(0, [work(pid, size * GIB)]), card(1, [work(os.getpid())])] for size in (30, 10)]

    status, stderr = play(rig, "--fail-on", "stray_context", frames=frames)
    peak, utilization = stderr.splitlines()[2:]
    assert (status, peak) == (0, "gpuwatch: peak memory 30 GiB of 80 GiB on GPU 0")
    assert 0 < int(re.fullmatch(r"gpuwatch: mean utilization (\d+)% on GPU 0", utilization)[1]) <= 90


def test_a_stray_in_a_short_command_is_told_and_fails_only_a_guard(rig):
    status, stderr = play(rig, "--gpus", 2, frames=with_a_stray)
    assert status == 0
    assert "holds 518 MiB on GPU 0 though it works on GPU 1" in stderr
    status, stderr = play(rig, "--gpus", 2, "--fail-on", "stray_context", frames=with_a_stray)
    assert (status, stderr.splitlines()[-1]) == (1, "gpuwatch: --fail-on: found stray_context")


def test_work_outside_the_lease_is_told_and_the_commands_own_status_wins(rig):
    def frames(pid):
        return [[card(0), card(1, [work(pid)])]]

    status, stderr = play(rig, "--fail-on", "unassigned_gpu", frames=frames, then="exit 7")
    assert (status, stderr.splitlines()[-1]) == (7, "gpuwatch: --fail-on: found unassigned_gpu")


def test_a_context_outside_the_lease_is_reported_once_as_it_goes_from_idle_to_working(rig):
    def frames(pid):
        idle = {"pid": pid, "memory_used": CONTEXT, "sm_utilization": 0}
        return [[card(0, [work(pid)]), card(1, [there])] for there in (idle, idle, work(pid))]

    rig.env["GPUWATCH_PLACEMENT_MISPLACED_AFTER"] = "1"
    status, stderr = play(rig, "--fail-on", "stray_context,unassigned_gpu", frames=frames)
    assert (status, stderr.splitlines()[-1]) == (1, "gpuwatch: --fail-on: found unassigned_gpu")
    assert "stray_context" not in stderr


@pytest.mark.parametrize(
    ("watched", "fail_on", "reported"),
    [
        ("stray_context:warning unassigned_gpu:warning", [], ["unassigned_gpu"]),
        ("stray_context:critical unassigned_gpu:warning", [], ["stray_context"]),
        ("stray_context:warning unassigned_gpu:info", ["unassigned_gpu"], ["stray_context"]),
        ("stray_context:warning unassigned_gpu:warning", ["stray_context"], ["stray_context"]),
        ("memory_leak:warning oom_risk:critical", [], ["oom_risk"]),
        ("memory_leak:warning oom_risk:critical", ["memory_leak", "oom_risk"], ["oom_risk"]),
        ("memory_leak:warning oom_risk:critical", ["memory_leak"], ["oom_risk", "memory_leak"]),
        ("stalled_job:warning kernel_fault:warning hardware_fault:critical", [], ["hardware_fault"]),
        ("throttled:warning stray_context:warning", [], ["stray_context", "throttled"]),
    ],
)
def test_a_symptom_is_reported_beside_its_cause_only_if_the_guard_needs_it(watched, fail_on, reported):
    about = {"gpu_uuids": (uuid(0),), "job": Job(kind="lease", id="node:7")}
    findings = [replace(node_finding(*one.split(":"), "", [], ""), **about) for one in watched.split()]
    assert [finding.kind for finding in summary.findings_to_report(findings, fail_on)] == reported


def test_a_library_that_is_really_mapped_is_judged_against_the_driver(rig, tmp_path):
    (tmp_path / "libcudart.so.13").write_bytes(b"stands in for the library")
    script = (
        "import mmap, os; f = open('libcudart.so.13', 'r+b'); m = mmap.mmap(f.fileno(), 0); input(f'{os.getpid()}\\n')"
    )
    rig.show(card(0), card(1))
    launcher = rig.start("--fail-on", "driver_too_old", *python(script), cwd=tmp_path)
    rig.show(card(0, [{"pid": int(launcher.stdout.readline()), "memory_used": CONTEXT}]), card(1))
    wait_for_samples(launcher, samples=2)
    assert "has loaded CUDA 13, but the driver supports only CUDA 12.2" in launcher.communicate("\n", timeout=60)[1]
    assert launcher.returncode == 1


def test_a_guard_that_could_not_see_does_not_pass(rig):
    rig.show(card(0))
    launcher, _, _ = rig.hold("--fail-on", "stray_context")
    rig.show(card(0, stub_fault="lost"))
    stderr = launcher.communicate("\n", timeout=60)[1]
    assert launcher.returncode == 1
    assert "hardware_fault" in stderr
    assert "the GPUs could not be watched" in stderr


def test_a_failure_is_explained_with_what_was_on_the_card(rig):
    def frames(pid):
        return [[card(0, [work(pid, 4 * GIB), work(os.getpid(), 76 * GIB)]), card(1)]]

    status, stderr = play(rig, frames=frames, then=f"seq 200000 >&2; echo '{OUT_OF_MEMORY}' >&2; exit 1")
    assert status == 1
    assert "oom_neighbour" in stderr.partition("exited with status 1")[2]


def test_a_failure_is_not_blamed_on_a_card_that_the_command_was_not_given():
    full = Gpu(index=0, uuid=uuid(0), memory_total=80 * GIB, memory_used=79 * GIB, allocations=(Allocation(pid=9),))
    ours = Gpu(index=1, uuid=uuid(1), memory_total=40 * GIB, memory_used=0, allocations=())
    snapshot = Snapshot(time=0, gpus=(full, ours), processes=())
    cause, *_ = failure.explain_failure(
        1, OUT_OF_MEMORY, [Leasable(ours)], Observations(snapshot, snapshot, {50: None}), None
    )
    assert (cause.kind, cause.pids, "40 GiB" in cause.summary) == ("oom_capacity", (), True)


def test_a_gpu_number_beyond_the_lease_is_explained_in_the_launchers_terms(rig):
    result = rig.run("--gpus", 2, "sh", "-c", "printf 'RuntimeError: CUDA error: invalid device ordinal' >&2; exit 1")
    assert "ordinal\ngpuwatch: sh exited" in result.stderr
    assert "It was given 2 GPUs, which it must call cuda:0 to cuda:1." in result.stderr


def test_a_kill_is_blamed_on_host_memory_only_if_the_kernel_killed_something(monkeypatch):
    snapshot = Snapshot(time=0, gpus=(), processes=())
    monkeypatch.setattr(failure, "read_oom_kills", lambda _: 5)

    def causes(kills_before):
        return [
            one.kind
            for one in failure.explain_failure(-9, "epoch 3", [], Observations(snapshot, snapshot), kills_before)
        ]

    assert (causes(4), causes(5)) == (["oom_host"], [])


def test_errors_that_a_command_survived_are_not_explained(rig):
    result = rig.run("sh", "-c", f"echo '{OUT_OF_MEMORY}' >&2")
    lines = [line for line in result.stderr.splitlines() if "mean utilization" not in line]
    assert lines[-1] == "gpuwatch: peak memory unknown: no sample showed it holding any"


def test_an_orphan_is_named_with_its_memory_and_keeps_no_lease(rig):
    rig.show(card(0), card(1))
    launcher = rig.start("sh", "-c", "(env -i setsid sleep 600 & echo $!); read line")
    orphan = int(launcher.stdout.readline())
    try:
        rig.show(card(0, [work(orphan)]), card(1))
        wait_for_samples(launcher, samples=1)
        launcher.stdin.close()
        launcher.wait(60)
        assert rig.leases() == ()
    finally:
        os.kill(orphan, signal.SIGKILL)
    assert f"it left 1 process running\n  sleep (pid {orphan}), holding 20 GiB on GPU 0\n" in launcher.stderr.read()


def test_an_agent_counts_the_lease_and_warns_off_a_card_that_it_saw_fail(rig, tmp_path):
    rig.show(card(0), card(1), card(2))
    with Daemon(
        "agent", tmp_path, "--interval", "0.2", env=rig.env, config='placement.misplaced_after = "1s"'
    ) as agent:
        agent.wait_ready()
        rig.show(card(0, xids=[119]), card(1), card(2))
        wait_for(lambda: agent.alerts("hardware_fault"))
        _, pid, gpus = rig.hold()
        assert gpus == ["1"]
        rig.show(card(0), card(1), card(2, [work(pid)]))
        (alert,) = wait_for(lambda: agent.alerts("unassigned_gpu"))
        assert (alert["job"]["kind"], alert["gpus"]) == ("lease", [2])


def short_lived_kinds(*sizes_on_gpu_0):
    short_lived = ShortLivedFindings(Settings())
    for time, size in enumerate(sizes_on_gpu_0):
        there = Allocation(pid=50, memory_used=size, sm_utilization=0)
        home = Allocation(pid=50, memory_used=20 * GIB, sm_utilization=90)
        gpus = tuple(
            Gpu(
                index=n,
                uuid=uuid(n),
                memory_total=80 * GIB,
                utilization=a.sm_utilization,
                allocations=(a,) if size else (),
            )
            for n, a in enumerate([there, home])
        )
        processes = (Process(pid=50, user="user1", command=("train",), env={}),) if size else ()
        short_lived.observe(Snapshot(time=time / 5, gpus=gpus, processes=processes), {50} if size else ())
    return [finding.kind for finding in short_lived.findings()]


def test_a_start_or_an_exit_is_not_taken_for_a_stray():
    assert short_lived_kinds(*[CONTEXT] * 20, *[20 * GIB] * 5) == []
    assert short_lived_kinds(*[20 * GIB] * 20, CONTEXT, 0) == []
    assert short_lived_kinds(CONTEXT, 0, 0) == ["stray_context"]


def test_utilization_is_the_mean_over_time_on_each_leased_gpu(monkeypatch):
    def snapshot(*percents):
        gpus = tuple(Gpu(index=index, uuid=uuid(index), utilization=each) for index, each in enumerate(percents))
        return Snapshot(time=0, gpus=gpus, processes=())

    clock, start = [0], snapshot(0, 0, 0)
    monkeypatch.setattr("gpuwatch.launch.watch.time", SimpleNamespace(monotonic=lambda: clock[0]))
    slots = [Leasable(gpu) for gpu in start.gpus[:2]]
    watch = RunMonitor(None, Settings(), slots, start, guarding=False)
    assert summary.describe_utilization(slots, watch._seen) is None
    for clock[0], percent in [(0.5, 0), (1, 0), (10, 100)]:
        watch._record_utilization(snapshot(percent, None, 50))
    assert summary.describe_utilization(slots, watch._seen) == "mean utilization 90% on GPU 0"
