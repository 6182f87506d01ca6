"""Which text of a real process's real log is read."""

import contextlib
import json
import os
import subprocess
import time
from datetime import UTC, datetime

import pytest

from gpuwatch.collect import procfs
from gpuwatch.collect.logs import containers, explainer, followed, follower, oom_counters
from gpuwatch.collect.logs.files import Credentials, HeldFile
from gpuwatch.collect.logs.followed import MAX_READ_BYTES, FollowedProcess, Tail
from gpuwatch.collect.logs.watcher import LogWatcher
from gpuwatch.collect.sampler import Sampler
from gpuwatch.config.collection import CollectSettings
from gpuwatch.config.placement import ContainerSettings, KubernetesSettings
from gpuwatch.config.settings import Settings
from gpuwatch.explain.exits import explain_exit
from gpuwatch.model.process import Process
from tests.detect.rig import gpu, holding, node
from tests.postmortem.jobs import OOM, SECRET
from tests.support.system import need_root, wait_for

ID = "ab" * 32
NOBODY, GROUP = 65534, 4711


class Shell:
    """A shell that stands for a GPU process, and runs what it is sent."""

    def __init__(self, stack, folder, settings=None, **options):
        self.process = stack.enter_context(subprocess.Popen(["bash"], stdin=subprocess.PIPE, cwd=folder, **options))
        stack.callback(self.process.kill)
        self.pid, self._stack, self._settings, self.marker = self.process.pid, stack, settings, folder / "ran"
        self.start_ticks = procfs.read_stat(self.pid).start_ticks

    def run(self, script):
        self.marker.write_text("")
        self.marker.chmod(0o666)
        self.process.stdin.write(f"{script}\n/bin/echo >ran\n".encode())
        self.process.stdin.flush()
        wait_for(self.marker.read_text)
        return self

    def follow(self):
        self.followed = FollowedProcess(self.pid, self.start_ticks, self._settings or Settings())
        self._stack.callback(self.followed.close)
        self.followed.check()
        return self

    def end(self):
        self.process.stdin.close()
        self.process.wait()
        return self.followed.read_life(time.time()).text


@pytest.fixture
def shell(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda **options: Shell(
            stack, tmp_path, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        )


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        ("exec >>log 2>&1; echo start", "echo new", b"new\n"),
        ("exec >log 2>&1; echo start", "echo new", b"start\nnew\n"),
        ("exec >out 2>log", "echo error >&2; echo step", b"step\n\nerror\n"),
        ("exec >>log 2>&1", ": >log; echo new", b"new\n"),
        ("exec >>log 2>&1", "mv log log.1; echo other >log; echo new", b"new\n"),
        ("exec >>log 2>&1", "ln -s /etc/passwd link; mv link log; echo new", b"new\n"),
        ("exec 2<log", "echo new >>log", b""),
        ("mkfifo fifo; exec 2<>fifo >/dev/null", "echo new >&2", b""),
    ],
    ids=["appended", "its own", "two files", "truncated", "renamed", "replaced by a link", "read-only", "a FIFO"],
)
def test_only_what_it_wrote_to_a_regular_file_in_its_life_is_read(shell, tmp_path, before, after, text):
    (tmp_path / "log").write_text("an earlier run's error\n")
    job = shell().run(before)
    if "start" in before and ">>" not in before:
        job.run("echo elsewhere >/dev/null")
    assert job.follow().run(after).end() == text


def test_a_log_that_is_reopened_is_followed(shell):
    job = shell().run("exec >log 2>&1").follow().run("mv log log.1; exec >>log 2>&1")
    job.followed.check()
    assert job.run("echo new").end() == b"new\n"


def test_at_most_256_kib_are_read_and_no_line_is_cut(shell, monkeypatch):
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: sizes.append(size) or pread(file, size, at))
    flood = "yes a-whole-line | head -n 50000"
    job = shell().run("exec >out 2>log").follow().run(f"{flood}; {flood} >&2")
    assert set(job.end().split()) == {b"a-whole-line"}
    for reads_left in (3, 2, 1):
        subprocess.run(f"{flood} >>log", shell=True, cwd=job.marker.parent, check=True)
        job.followed.read_reports(reads_left)
    assert sum(sizes) == MAX_READ_BYTES


def test_a_file_that_the_user_cannot_read_is_not_read(shell, tmp_path):
    need_root()
    tmp_path.chmod(0o755)
    for mode, text in ((0o644, b"new\n"), (0o640, b""), (0o622, b"")):
        with (tmp_path / "log").open("w") as file:
            os.fchmod(file.fileno(), mode)
            job = shell(stdout=file, stderr=file, user=NOBODY, group=NOBODY, extra_groups=[])
        assert job.follow().run("echo new").end() == text


def test_a_log_is_read_by_its_group_and_not_once_the_right_is_taken_away(shell, tmp_path):
    need_root()
    tmp_path.chmod(0o755)
    for later_mode, text in ((0o660, b"new\n"), (0o620, b"")):
        with (tmp_path / "log").open("w") as file:
            os.fchown(file.fileno(), 0, GROUP)
            os.fchmod(file.fileno(), 0o660)
            job = shell(stdout=file, stderr=file, user=NOBODY, group=NOBODY, extra_groups=[GROUP])
        job.follow().run("echo new")
        (tmp_path / "log").chmod(later_mode)
        assert job.end() == text


def test_an_access_control_list_keeps_all_but_the_owner_out(tmp_path, monkeypatch):
    (tmp_path / "log").touch(0o644)
    with contextlib.closing(HeldFile(str(tmp_path / "log"))) as file:
        monkeypatch.setattr(os, "listxattr", lambda _: ["system.posix_acl_access"])
        assert [file.is_readable_by(Credentials(os.getuid() + n, frozenset())) for n in (0, 1)] == [True, False]


def test_after_its_exit_only_reports_of_that_exit_count(shell, tmp_path):
    job = shell().run("exec >>log 2>&1").follow()
    job.end()
    # bash pads a pid to five digits with spaces.
    reports = [f"run.sh: line 3:  {job.pid} Killed python a.py", "slurmstepd: error: Detected 1 oom_kill event"]
    launcher = ["-- Process 2 terminated with the following error:", "ValueError: bad"]
    with (tmp_path / "log").open("a") as file:
        file.write("\n".join([reports[0], OOM, reports[1], *launcher]))
    assert job.followed.read_reports(1).decode().splitlines() == reports + launcher


def test_a_shared_log_grows_only_for_the_process_that_writes(shell, tmp_path):
    job = shell().run("exec >>log 2>&1").follow()
    with (tmp_path / "log").open("a") as file:
        file.write("the notebook server saved a file\n")
    assert not job.followed.check()
    assert job.run("echo step").followed.check()
    assert not job.run("echo step >/dev/null").followed.check()


def docker_record(moment, text):
    return json.dumps({"log": f"{text}\n", "stream": "stderr", "time": stamp(moment)}) + "\n"


def cri_record(moment, text):
    return f"{stamp(moment)} stderr P {text[:2]}\n{stamp(moment)} stderr F {text[2:]}\n"


def stamp(moment):
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f123Z")


@pytest.mark.parametrize(
    ("cgroup", "path", "record", "is_read"),
    [
        (f"/system.slice/docker-{ID}.scope", f"containers/{ID}/{ID}-json.log", docker_record, True),
        (f"/machine.slice/libpod-{ID}.scope", f"overlay-containers/{ID}/userdata/ctr.log", cri_record, True),
        (f"/kubepods/pod{'1' * 32}/{ID}", f"containers/train_team_main-{ID}.log", cri_record, True),
        (f"/user.slice/user@0.service/docker-{ID}.scope", f"containers/{ID}/{ID}-json.log", docker_record, False),
        (f"/docker/{'cd' * 32}/{ID}", f"containers/{ID}/{ID}-json.log", docker_record, False),
    ],
    ids=["Docker", "Podman", "Kubernetes", "a cgroup that a user named", "a cgroup that a container named"],
)
def test_a_containers_log_is_read_through_rotation_and_removal(
    shell, tmp_path, monkeypatch, cgroup, path, record, is_read
):
    log = tmp_path / path
    log.parent.mkdir(parents=True)
    log.write_text(record(time.time() - 60, "an earlier run's error") + record(time.time() + 0.1, "first"))
    folders = ContainerSettings(docker_dir=str(tmp_path), podman_dir=str(tmp_path))
    job = shell(settings=Settings(containers=folders, kubernetes=KubernetesSettings(log_dir=str(tmp_path))))
    monkeypatch.setattr(procfs, "read_cgroup_path", lambda pid: cgroup if pid == job.pid else "/")
    monkeypatch.setattr(containers, "read_status", lambda _: {b"NSpid": [b"4120", b"1"]})
    job.follow()
    log.rename(f"{log}.1")
    log.write_text("not a record\n" + record(time.time(), "second") + record(time.time() + 60, "the next run's"))
    job.followed.check()
    log.unlink()
    assert job.end() == (b"first\nsecond\n" if is_read else b"")


def test_a_kill_in_its_jobs_cgroup_is_counted(shell, tmp_path, monkeypatch):
    counter = tmp_path / "memory.events"
    counter.write_text("oom 2\noom_kill 2\n")
    assert oom_counters.job_counter(1) is None
    monkeypatch.setattr(followed, "job_counter", lambda _: str(counter))
    job = shell().follow()
    for count in (2, 3):
        counter.write_text(f"oom 3\noom_kill {count}\n")
        job.followed.note_exit()
        assert job.followed.read_life(0).job_had_oom_kill == (count == 3)


def tail(text, node_had_oom_kill=False):
    return Tail(1, 0, text.encode(), False, node_had_oom_kill)


def test_a_bare_kill_is_an_oom_only_if_the_kernel_counted_one():
    for counted in (False, True):
        answer = explain_exit(tail("step 9\nrun.sh: line 3: 4120 Killed vllm serve bloom --memory-limit 9\n", counted))
        assert (answer.findings, answer.killed, answer.oom_killed) == ((), True, counted)


def test_the_error_is_redacted_and_names_its_rank():
    lines = ["Traceback (most recent call last):", '  File "a.py", line 1', f"KeyError: 'shard-17 --api-key {SECRET}'"]
    answer = explain_exit(tail("".join(f"[rank3]: {line}\n" for line in lines)))
    assert (answer.findings[0].kind, answer.failed_rank) == ("program_error", 3)
    assert ("shard-17" in repr(answer), SECRET in repr(answer)) == (True, False)


def test_children_start_at_a_bounded_rate_and_every_request_is_answered(monkeypatch):
    starts, answers = [], []
    monkeypatch.setattr(explainer, "_GATHER_SECONDS", 0)
    monkeypatch.setattr(explainer.Explainer, "_explain", lambda _, tails: starts.append(tails) or tails)
    with contextlib.closing(explainer.Explainer()) as service:
        for count in range(1, 11):
            service.submit(0, tail("error"), answers.append)
            wait_for(lambda count=count: len(answers) == count)
        for _ in range(20):
            service.submit(0, tail("error"), answers.append)
        time.sleep(0.1)
        assert (len(starts), len(answers)) == (10, 14)  # 16 wait for the next child, and 4 found the queue full


def test_a_log_that_hangs_delays_no_sample_and_no_other_user(shell, monkeypatch):
    stuck, other = (shell().run(f"exec >>log{n} 2>&1") for n in range(2))
    processes = [Process(pid=job.pid, start_ticks=job.start_ticks, uid=n) for n, job in enumerate((stuck, other))]
    check, released = FollowedProcess.check, []
    monkeypatch.setattr(
        FollowedProcess, "check", lambda it: (it.pid != stuck.pid or wait_for(lambda: released)) and check(it)
    )
    monkeypatch.setattr(follower, "LATE_READS_AFTER_SECONDS", (0.0,))
    busy = node(gpu(holding(stuck.pid, 1), holding(other.pid, 1)), processes=processes)
    with contextlib.closing(LogWatcher(Settings())) as watcher:
        wait_for(lambda: other.run("echo step") and watcher.attach(busy).growing_logs == (other.pid,))
        other.run(f"echo '{OOM}'").process.kill()
        (ended,) = wait_for(lambda: watcher.attach(node(gpu())).exits)
        released.append(True)
    assert (ended.pid, ended.findings[0].kind) == (other.pid, "oom_capacity")


def test_the_setting_turns_it_off_at_a_reload():
    with Sampler(Settings()) as sampler:
        for read_logs in (True, False, True):
            sampler.reconfigure(Settings(collect=CollectSettings(read_logs=read_logs)))
            sampler.sample()
            assert ("logs" in {source.name for source in sampler.health().sources}) == read_logs
