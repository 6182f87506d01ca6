"""Real processes, through the real /proc."""

import os
import pwd
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given, strategies

from gpuwatch.collect import accounts, procfs
from gpuwatch.collect.host import WallClock
from gpuwatch.collect.processes import ProcessTable
from gpuwatch.collect.subordinate import owner_in_namespace
from gpuwatch.collect.variables import allow_list
from gpuwatch.config.collection import CollectSettings
from tests.collect.support import frame, gpu, held, sample_until, settings
from tests.nvml_stub import build
from tests.support.system import need_root, wait_for

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}


@pytest.fixture
def table():
    table = ProcessTable(CollectSettings())
    yield table
    table.close()


@pytest.fixture
def sleeper(spawn):
    def start(*command, env=None, program=None, **options):
        process = spawn(command or ["sleeper"], executable=program or build.compiled("sleeper.c"), env=env, **options)
        wait_for(lambda: procfs.read_stat(process.pid).state == "S")
        return process

    return start


def look(table, pid, condition=lambda process: process.command):
    return wait_for(lambda: next((one for one in table.read([pid]) if one.pid == pid and condition(one)), None))


def test_a_process_is_read_with_its_ancestors(table, sleeper):
    env = {"CUDA_VISIBLE_DEVICES": "", "LOCAL_RANK": "1", "HF_TOKEN": "x", "RANK_SECRET": "x"}
    child = sleeper("python", "", "a b", "--password", "hunter2", env=env)
    process = look(table, child.pid, lambda process: process.user and process.command)
    assert process.command == ("python", "", "a b", "--password", "<redacted>")
    assert process.env == {"CUDA_VISIBLE_DEVICES": "", "LOCAL_RANK": "1"}
    assert (process.ppid, process.uid, process.state) == (os.getpid(), os.getuid(), "S")
    assert process.user == pwd.getpwuid(os.getuid()).pw_name
    assert set(process.groups) == set(subprocess.check_output(["id", "-Gn", process.user], text=True).split())
    assert process.start_time == pytest.approx(time.time(), abs=60)
    assert process.cgroup in Path("/proc/self/cgroup").read_text()
    assert process.libraries == ()
    family = {one.pid: one for one in table.read([child.pid])}
    assert family[os.getpid()].cpu_seconds == pytest.approx(time.process_time(), abs=1)
    assert all(one.ppid in family or one.ppid <= 1 for one in family.values())
    assert 1 not in family


def test_another_users_process_has_that_user(table, sleeper):
    need_root()
    child = sleeper("sleep", "600", program="/bin/sleep", user="nobody")
    assert look(table, child.pid, lambda process: process.user).user == "nobody"


def test_a_subordinate_uid_belongs_to_the_user_who_made_the_namespace(table, spawn):
    need_root()
    script = "echo; read mapped; exec setpriv --reuid 1000 sleep 600"
    child = spawn(["unshare", "--user", "--keep-caps", "sh", "-c", script], **PIPES)
    child.stdout.readline()
    Path(f"/proc/{child.pid}/uid_map").write_text(f"0 {pwd.getpwnam('nobody').pw_uid} 1\n1 100000 65536")
    child.stdin.write(b"\n")
    wait_for(lambda: procfs.read_uid(child.pid) == 100999)
    process = look(table, child.pid, lambda process: process.user)
    assert (process.uid, process.user) == (100999, "nobody")


@pytest.mark.parametrize(
    ("uid_map", "cgroup", "owner"),
    [
        (b"0 100000 1001\n1001 1001 1\n1002 101001 64535\n", None, 1001),  # --userns=keep-id
        (b"0 100000 1024\n", "/user.slice/user-1001.slice/user@1001.service/user.slice/libpod-1.scope", 1001),  # auto
        (b"0 100000 65536\n", "/system.slice/docker-1.scope", 100999),  # Docker's userns-remap
        (b"0 0 1\n1 100000 65536\n", "/machine.slice/libpod-1.scope", 100999),
    ],
)
def test_other_maps_name_their_user_or_leave_the_uid_as_it_is(uid_map, cgroup, owner):
    assert owner_in_namespace(100999, uid_map, cgroup) == owner


def test_an_empty_environment_is_not_a_wiped_one(table, sleeper):
    assert look(table, sleeper(env={}).pid).env == {}
    assert look(table, sleeper(env={"WIPE": "1", "CUDA_VISIBLE_DEVICES": "3"}).pid).env is None


def test_odd_bytes_in_names_and_arguments_are_harmless(table, sleeper, tmp_path):
    program = tmp_path / os.fsdecode(b"a) R 1 (\xff\n")
    program.symlink_to(build.compiled("sleeper.c"))
    child = sleeper(b"caf\xe9", "ok", program=program, env={b"SLURM_JOB_NAME": b"\xff"})
    process = look(table, child.pid)
    assert (process.command, process.env) == (("caf\ufffd", "ok"), {"SLURM_JOB_NAME": "\ufffd"})
    assert (process.state, process.ppid) == ("S", os.getpid())


def test_a_huge_command_line_is_cut(table, sleeper):
    assert len("".join(look(table, sleeper("x", *["y" * 1000] * 100).pid).command)) <= 4096


def test_an_exec_is_noticed(table, spawn):
    shell = spawn(["sh", "-c", "read line; RANK=5 exec sleep 600"], **PIPES)
    before = look(table, shell.pid)
    shell.stdin.write(b"\n")
    after = look(table, shell.pid, lambda process: process.command == ("sleep", "600"))
    assert (after.identity, after.env["RANK"]) == (before.identity, "5")


def test_a_new_title_is_noticed(table, spawn):
    retitle = """
import ctypes, time
input()
start, end = map(int, open("/proc/self/stat").read().split()[47:49])
ctypes.memmove(start, b"VLLM::Worker".ljust(end - start, b"\\0"), end - start)
time.sleep(600)
"""
    child = spawn([sys.executable, "-c", retitle], **PIPES)
    look(table, child.pid)
    child.stdin.write(b"\n")
    look(table, child.pid, lambda process: process.command == ("VLLM::Worker",))


def test_a_dead_parent_is_noticed(table, spawn, stack):
    shell = spawn(["sh", "-c", "sleep 600 & echo $!; wait"], **PIPES)
    pid = int(shell.stdout.readline())
    stack.callback(os.kill, pid, 9)
    assert look(table, pid).ppid == shell.pid
    shell.kill()
    shell.wait()
    assert look(table, pid).ppid != shell.pid
    assert shell.pid not in [one.pid for one in table.read([pid])]


def test_a_zombie_keeps_its_command_and_a_process_that_is_gone_is_left_out(table, sleeper):
    child = sleeper("train", env={"RANK": "0"})
    look(table, child.pid)
    child.kill()
    zombie = look(table, child.pid, lambda process: process.state == "Z")
    assert (zombie.command, zombie.env) == (("train",), {"RANK": "0"})
    child.wait()
    assert table.read([child.pid]) == ()


def test_a_reused_pid_inherits_nothing(table, sleeper, monkeypatch):
    child = sleeper("first")
    look(table, child.pid)
    read_stat = procfs.read_stat
    monkeypatch.setattr(procfs, "read_stat", lambda pid: read_stat(pid)._replace(start_ticks=1 << 40))
    monkeypatch.setattr(procfs, "read_raw_command", lambda _: None)
    assert look(table, child.pid, lambda _: True).command is None


def test_a_clock_step_is_measured_and_moves_no_start_time(table, sleeper, monkeypatch):
    child, clock, real = sleeper(), WallClock(), time.time
    before = look(table, child.pid)
    assert clock.read()[1] == 0
    monkeypatch.setattr(time, "time", lambda: real() - 3600)
    assert clock.read()[1] == pytest.approx(-3600, abs=1)
    assert clock.read()[1] == 0
    assert look(table, child.pid).start_time == before.start_time


def test_a_process_whose_files_block_holds_up_no_other(table, sleeper, monkeypatch, stack):
    stuck, other = sleeper("stuck"), sleeper("other")
    released, blocked, read = threading.Event(), [], procfs.read_raw_command
    stack.callback(released.set)

    def read_or_block(pid):
        if pid == stuck.pid:
            blocked.append(pid)
            released.wait()
        return read(pid)

    monkeypatch.setattr(procfs, "read_raw_command", read_or_block)
    look(table, stuck.pid, lambda process: process.state == "S" and process.command is None)
    wait_for(lambda: ("other",) in [one.command for one in table.read([stuck.pid, other.pid])])
    assert len(blocked) == 1
    released.set()
    assert look(table, stuck.pid).command == ("stuck",)


def test_a_slow_directory_costs_only_the_name_until_it_answers(table, sleeper, monkeypatch, stack):
    answered = threading.Event()
    stack.callback(answered.set)
    monkeypatch.setattr(accounts, "look_up", lambda _: answered.wait() and accounts.Account("user1", ("lab",)))
    child = sleeper()
    process = look(table, child.pid)
    assert (process.uid, process.user) == (os.getuid(), None)
    answered.set()
    assert look(table, child.pid, lambda process: process.user).groups == ("lab",)


def test_mapped_libraries_are_listed(table, spawn, tmp_path):
    names = [
        "libcudart-d0da41ae.so.11.0",
        "libnvrtc-builtins.so.12.1",
        "libcuda.so.535.1",
        "libtorch_cuda.so",
        "libz.so",
    ]
    folder = tmp_path / "cuda compat"
    folder.mkdir()
    for name in names:
        (folder / name).write_text("x")
    program = "import mmap, sys; maps = [mmap.mmap(f.fileno(), 0) for f in [open(n, 'r+') for n in sys.argv[1:]]]"
    child = spawn([sys.executable, "-uc", f"{program}; print(); input()", *names], cwd=folder, **PIPES)
    child.stdout.readline()
    (folder / names[2]).unlink()
    assert look(table, child.pid).libraries == tuple(sorted(str(folder / name) for name in names[:4]))


def test_new_settings_hide_arguments_and_keep_more_variables(stub, new_sampler, sleeper):
    child = sleeper("/opt/train --data /secret", "--lr", env={"NCCL_DEBUG": "INFO", "NCCL_TOKEN": "abcdef"})
    stub(frame(gpu(0, held(child.pid))))
    sampler = new_sampler()
    assert [one.env for one in sampler.sample().processes if one.pid == child.pid] == [{}]
    sampler.reconfigure(settings(hide_arguments=True, extra_variables=("NCCL_*",)))
    snapshot = sample_until(sampler, lambda snapshot: all(one.command for one in snapshot.processes))
    (process,) = (one for one in snapshot.processes if one.pid == child.pid)
    assert (process.command, process.env) == (("/opt/train",), {"NCCL_DEBUG": "INFO", "NCCL_TOKEN": "<redacted>"})
    assert {len(one.command) for one in snapshot.processes} == {1}


@pytest.mark.parametrize(
    ("lines", "path"),
    [
        ("0::/user.slice/session-1.scope", "/user.slice/session-1.scope"),
        (
            "5:cpu,cpuacct:/\n4:freezer:/slurm/uid_5/job_7/step_0\n0::/system.slice/slurmd.service",
            "/slurm/uid_5/job_7/step_0",
        ),
        ("4:freezer:/\n3:devices:/system.slice\n2:cpuset:/slurm/uid_5/job_7", "/slurm/uid_5/job_7"),
        ("4:freezer:/\n0::/user.slice", "/user.slice"),
        (f"0::/pod.slice:cri-containerd:{'a' * 64}", f"/pod.slice:cri-containerd:{'a' * 64}"),
        ("nonsense", None),
    ],
)
def test_the_cgroup_is_the_line_that_names_the_job(lines, path):
    assert procfs.parse_cgroups(lines.encode()) == path


@given(strategies.binary())
def test_any_bytes_parse_into_text_that_can_be_stored(raw):
    environment = procfs.parse_environment(b"RANK=" + raw, allow_list())
    parsed = [*procfs.parse_command(raw, False), *(environment or {}).values(), procfs.parse_cgroups(b"0::" + raw)]
    assert "\0".join(parsed).encode().decode() == "\0".join(parsed)


@pytest.mark.parametrize("bad", [{"nvml_deadline": 0}, {"extra_variables": ("*",)}, {"extra_variables": ("A=b",)}])
def test_bad_settings_are_refused_by_name(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))}"):
        CollectSettings(**bad)


def test_a_name_is_found_once_the_directory_service_is_back(monkeypatch):
    directory = {}
    monkeypatch.setattr(pwd, "getpwuid", directory.__getitem__)
    assert accounts.user_name(70001) == "70001"
    directory[70001] = pwd.struct_passwd(("user1", "x", 70001, 70001, "", "/", "/bin/sh"))
    assert accounts.user_name(70001) == "user1"


def test_a_descriptor_that_closes_meanwhile_does_not_hide_the_gpu(monkeypatch, tmp_path):
    folder = tmp_path / "7/fd"
    folder.mkdir(parents=True)
    (folder / "4").symlink_to("/dev/nvidiactl")
    monkeypatch.setattr(procfs, "PROC", str(tmp_path))
    monkeypatch.setattr(Path, "iterdir", lambda path: iter([path / "3", path / "4"]))
    assert procfs.holds_gpu_device(7)
