"""Whatever goes wrong with `gpuwatch run` or its error stream, the command ends as it does without it."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launch.rig import is_running, python
from tests.support.disks import fill_disk
from tests.support.system import wait_for

# Writes each line of its input to its error stream, and says so on its output.
ECHO = ["sh", "-c", 'while read line; do echo "$line" >&2; echo written; done; exit 7']
# The launcher, with one of its functions replaced by one that raises.
BROKEN = """
import pkgutil, sys
from gpuwatch.cli.main import main
def fail(*arguments, **options):
    raise RuntimeError("planted")
for name in sys.argv.pop(1).split():
    owner, _, attribute = name.rpartition(".")
    setattr(pkgutil.resolve_name(f"gpuwatch.{owner}"), attribute, fail)
main()
"""


def bare_status(command, **options):
    return subprocess.run(command, input=b"a\nb\n", stdout=subprocess.DEVNULL, timeout=60, **options).returncode


def echo(process, line):
    process.stdin.write(f"{line}\n")
    process.stdin.flush()
    assert process.stdout.readline() == "written\n"


def relays_of(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [int(pid) for pid in children if b"stderr_relay" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def writes_of(pid):
    return int(Path(f"/proc/{pid}/io").read_text().partition("syscw:")[2].split()[0])


def test_output_is_held_back_while_the_logs_disk_is_full(rig, small_disk):
    lines = [str(number) * 5000 for number in range(4)]
    with (small_disk / "log").open("w") as log:
        process = rig.start(*ECHO, stderr=log)
    echo(process, "first")
    wait_for(lambda: "first" in (small_disk / "log").read_text())
    ballast, [relay] = fill_disk(small_disk), relays_of(process)
    for line in lines:
        before = writes_of(relay)
        echo(process, line)
        wait_for(lambda before=before: writes_of(relay) > before)
    assert lines[-1] not in (small_disk / "log").read_text()
    ballast.unlink()
    process.communicate(timeout=60)
    assert process.returncode == 7
    assert (small_disk / "log").read_text().splitlines()[1:6] == ["first", *lines]


@pytest.mark.parametrize("stream", ["closed", "read-only"])
def test_an_error_stream_that_cannot_be_written_changes_nothing(rig, stream):
    command = ["sh", "-c", "for n in $(seq 20000); do echo some words of progress >&2; done; exit 7"]
    with Path(os.devnull).open() as read_only:
        options = {"stderr": read_only} if stream == "read-only" else {"preexec_fn": lambda: os.close(2)}
        assert rig.run(*command, **options).returncode == bare_status(command, **options) == 7


def test_a_pipe_that_is_read_only_after_the_end_holds_nothing_up(rig):
    """The command's output just fits in the pipe, which leaves no room for the launcher's own lines."""
    reader, writer = os.pipe()
    size = fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)
    command = python(f"import os; os.write(2, b'x' * {size}); os._exit(7)")
    assert bare_status(command, stderr=writer) == 7
    assert len(os.read(reader, size)) == size
    process = rig.start(*command, stderr=writer)
    os.close(writer)
    assert process.wait(25) == 7
    with os.fdopen(reader) as pipe:
        assert f"\n{'x' * size}\ngpuwatch: python exited with status 7" in pipe.read()


def test_a_stuck_error_stream_does_not_hold_up_a_command_that_writes_nothing(rig):
    command = ["sh", "-c", "exit 7"]
    unread, stream = map(rig.enter_context, socket.socketpair())
    with contextlib.suppress(BlockingIOError):
        while stream.send(bytes(4096), socket.MSG_DONTWAIT):
            pass
    assert rig.run(*command, stderr=stream).returncode == bare_status(command, stderr=stream) == 7
    assert unread.recv(1) == b"\0"


def test_a_killed_relay_is_replaced(rig):
    process = rig.start(*ECHO)
    echo(process, "first")
    [relay] = relays_of(process)
    assert b"gpuwatch" not in Path(f"/proc/{relay}/cmdline").read_bytes()  # a kill by our name must spare it
    os.kill(relay, signal.SIGKILL)
    wait_for(lambda: not is_running(relay))
    lines = [f"{number} {'x' * 4000}" for number in range(10)]
    for line in lines:
        echo(process, line)
    stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 7
    assert "\n".join([*lines, "gpuwatch: sh exited with status 7"]) in stderr
    assert "left" not in stderr


@pytest.mark.parametrize(
    "functions",
    [
        "launch.watch.RunMonitor.start launch.supervise._pass_on collect.sampler.Sampler.close",
        "launch.watch.RunMonitor._record_sample collect.schedulers._SchedulerPoller._run launch.summary.describe_peaks",
    ],
    ids=["main thread", "other threads and the summary"],
)
def test_the_launchers_own_errors_leave_the_status_alone(rig, functions):
    with Path("/dev/full").open("w") as full:  # a traceback that cannot be flushed makes Python exit with 120
        result = rig.run(
            "sh", "-c", "sleep 0.2; exit 7", launcher=[sys.executable, "-c", BROKEN, functions], stderr=full
        )
    assert result.returncode == 7
    assert rig.leases() == ()


def test_signals_that_the_command_survives_do_not_end_the_launcher(rig):
    """The last one comes from a process that it left behind, while the launcher writes its summary."""
    late = "(while kill -0 $$; do sleep 0.05; done; sleep 0.3; kill -USR1 0) 2>/dev/null &"
    script = f"trap '' USR1 PROF {signal.SIGRTMIN + 1}; kill -PROF 0; kill -{signal.SIGRTMIN + 1} 0; {late} exit 7"
    assert rig.run("sh", "-c", script).returncode == 7
