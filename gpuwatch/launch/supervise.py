"""Starts the command, forwards signals to it, and waits for its end."""

import contextlib
import ctypes
import errno
import logging
import os
import resource
import shutil
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from gpuwatch.launch.capture import StderrCapture
from gpuwatch.launch.signals import STOPS, SignalForwarder, stop_like_the_command

log = logging.getLogger(__name__)

_POLL_AFTER_ERROR_SECONDS = 0.2
_PR_SET_CHILD_SUBREAPER = 36
_WNOTHREAD = 0x20000000  # leaves alone the children of other threads, such as the sampler's


class CannotStart(Exception):
    """Carries a shell's status: 127 for a command that is not there, and 126 for one that will not run."""

    def __init__(self, name: str, error: OSError) -> None:
        missing = error.errno == errno.ENOENT
        super().__init__(f"cannot run {name}: {'command not found' if missing else error.strerror}")
        self.status = 127 if missing else 126


class Ending(Struct, frozen=True):
    status: int  # the exit status, or minus the signal that killed it
    interrupted: bool  # somebody asked it to stop, so that its failure needs no explanation


def check_runnable(name: str) -> None:
    """Fails early, so that a mistyped command does not first wait hours for a GPU."""
    if not shutil.which(name):
        exists = shutil.which(name, os.F_OK) or ("/" in name and os.access(name, os.F_OK))
        code = errno.EACCES if exists else errno.ENOENT
        raise CannotStart(name, OSError(code, os.strerror(code)))


def supervise(
    command: Sequence[str],
    environment: Mapping[str, str],
    lease_descriptor: int,
    capture: StderrCapture,
    on_start: Callable[[int], None],
) -> Ending:
    # Orphans then stay our descendants, which is how the command's processes are told from everyone else's.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with contextlib.closing(SignalForwarder()) as forwarder:
        early = forwarder.arrived()
        pid = _spawn(command, environment, lease_descriptor, capture.redirections)
        errors = _ErrorLog()
        with errors:
            capture.started(pid)
            # SIGXCPU for our own CPU time would be passed on to the command. The command has its own copy of the limit.
            hard_limit = resource.getrlimit(resource.RLIMIT_CPU)[1]
            resource.setrlimit(resource.RLIMIT_CPU, (hard_limit, hard_limit))
            on_start(pid)
        arrived = dict.fromkeys(early, False)
        interrupted = False
        while True:
            interrupted |= bool(arrived.keys() & {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
            with errors:
                _pass_on(arrived, pid, capture)
            arrived = {}
            if (status := _reap(pid)) is not None:
                return Ending(status, interrupted or signal.SIGINT in forwarder.arrived())
            with errors:
                arrived = forwarder.wait(capture.control.fileno())
                capture.check_relay()


class _ErrorLog(contextlib.AbstractContextManager[None]):
    """While the command runs, no error may end the launcher, whose exit a scheduler takes for the end of the job."""

    _has_logged = False

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self._has_logged:
            self._has_logged = True
            log.error("supervising the command failed; the command goes on", exc_info=error)
        time.sleep(_POLL_AFTER_ERROR_SECONDS)
        return True


def _spawn(command: Sequence[str], environment: Mapping[str, str], lease: int, redirections: dict[int, int]) -> int:
    """Every other inherited descriptor stays open too: MPI, make and `<(...)` pass things that way."""
    actions = [(os.POSIX_SPAWN_DUP2, source, stream) for stream, source in redirections.items()]
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    os.set_inheritable(lease, True)
    try:
        return os.posix_spawnp(command[0], [*command], environment, file_actions=actions, setsigdef=ignored_by_python)
    except OSError as error:
        if error.errno == errno.ENOEXEC and _is_text(script := shutil.which(command[0]) or command[0]):
            return _spawn(["/bin/sh", script, *command[1:]], environment, lease, redirections)  # it has no #! line
        raise CannotStart(command[0], error) from None


def _is_text(path: str) -> bool:
    try:
        with Path(path).open("rb") as file:
            return b"\0" not in file.read(256)
    except OSError:
        return False


def _pass_on(arrived: dict[int, bool], pid: int, capture: StderrCapture) -> None:
    if arrived.keys() & {signal.SIGWINCH, signal.SIGCONT}:
        capture.follow_window_size()
    for number, sent_to_group in arrived.items():
        with contextlib.suppress(OSError):
            # SIGWINCH goes again, because the command may have asked for the new size before we had copied it.
            if not sent_to_group or number == signal.SIGWINCH or os.getpgid(pid) != os.getpgrp():
                os.kill(pid, number)


def _reap(command: int) -> int | None:
    """Collects the orphans that have ended, and the command's status once it has one."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | _WNOTHREAD)
        if pid == 0:
            return None
        if pid == command and not os.WIFSTOPPED(status):
            return os.waitstatus_to_exitcode(status)
        # After SIGSTOP, whoever sent it will continue the command alone, and we would stay stopped for ever.
        if pid == command and os.WSTOPSIG(status) in STOPS:
            stop_like_the_command(os.WSTOPSIG(status))
