"""Passes on to the command each signal that was meant for it, exactly once.

The command stays in our process group, so that the terminal, job control and pipelines work as they would without
us. A signal for the whole group, such as Ctrl-C, thus reaches it directly; one for our pid alone must be passed on.
Nothing in a signal says which it was. So an idle process, the sentinel, waits in the group with every signal blocked.
A signal that is pending there was sent to the group.
"""

import contextlib
import os
import re
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from signal import Signals
from typing import NoReturn

STOPS = (Signals.SIGTSTP, Signals.SIGTTIN, Signals.SIGTTOU)
_PASSED_ON = (
    *(Signals.SIGHUP, Signals.SIGINT, Signals.SIGQUIT, Signals.SIGTERM, Signals.SIGUSR1, Signals.SIGUSR2),
    *(Signals.SIGALRM, Signals.SIGABRT, Signals.SIGXCPU, Signals.SIGURG, Signals.SIGWINCH, Signals.SIGCONT),
    *(Signals.SIGVTALRM, Signals.SIGPROF, Signals.SIGIO, Signals.SIGPWR),
    *range(Signals.SIGRTMIN, Signals.SIGRTMAX + 1),
    *STOPS,
)
_FROM_KEYBOARD = (Signals.SIGINT, Signals.SIGQUIT, *STOPS)
# systemd, Slurm and `timeout` signal processes one after another, so the sentinel may be a moment behind us.
_GROUP_DELIVERY_SECONDS = 0.03


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A process that is started within this block inherits the blocked signals."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class SignalForwarder:
    """Catches signals from the moment it is made until `close`. For the main thread only."""

    def __init__(self) -> None:
        self._arrivals, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        # What was ignored, as under nohup, stays ignored, and the command inherits that.
        caught = [number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN]
        self._handlers = {number: signal.signal(number, _only_wake) for number in [*caught, Signals.SIGCHLD]}
        self._sentinel = _start_sentinel()
        self._sent_to_group: set[int] = set()

    def arrived(self) -> list[int]:
        try:
            return [number for number in os.read(self._arrivals, 4096) if number != Signals.SIGCHLD]
        except BlockingIOError:
            return []

    def wait(self, descriptor: int) -> dict[int, bool]:
        """Waits for a signal, a child's change, or input on `descriptor` unless that is -1.

        Maps each signal that came to whether the group got it too.
        """
        poller = select.poll()
        if descriptor >= 0:
            poller.register(descriptor, select.POLLIN)
        poller.register(self._arrivals, select.POLLIN)
        poller.poll()
        numbers = self.arrived()
        if not numbers:
            return {}
        time.sleep(_GROUP_DELIVERY_SECONDS)
        numbers = _without_superseded(numbers + self.arrived())
        pending = self._pending_in_sentinel()
        answer = {number: number in pending | self._sent_to_group for number in numbers}
        self._sent_to_group = pending - set(numbers)  # these came just now, and are in the next batch
        return answer

    def close(self) -> None:
        """Signals stay without effect, except the keyboard's, since they are for a command that has its status."""
        for number, handler in self._handlers.items():
            if number in (*_FROM_KEYBOARD, Signals.SIGCHLD):
                signal.signal(number, handler)
        signal.set_wakeup_fd(-1)
        os.close(self._arrivals)
        os.close(self._wakeup)
        _stop_sentinel(self._sentinel)

    def _pending_in_sentinel(self) -> set[int]:
        """A pending signal cannot be cleared from outside, so the sentinel is replaced."""
        old = self._sentinel
        with contextlib.suppress(OSError):  # if no process can be started, the old sentinel is kept
            self._sentinel = _start_sentinel()
        try:
            match = re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{old.pid}/status").read_text())
        except OSError:
            match = None
        if old is not self._sentinel:
            _stop_sentinel(old)
        mask = int(match[1], 16) if match else 0
        return {number for number in _PASSED_ON if mask >> (number - 1) & 1}


def stop_like_the_command(number: int) -> None:
    """The shell watches us, not the command, and must see the job stop. Returns once we are continued."""
    handler = signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.signal(number, handler)


def exit_like_the_command(status: int) -> NoReturn:
    """A negative status is a signal. A shell script ends on Ctrl-C only if its child died of it, not on status 130.

    Python's own shutdown is skipped, because it waits for stuck threads and can change the status.
    """
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would overwrite the command's
        with contextlib.suppress(OSError, ValueError):  # SIGKILL and the C library's own signals cannot be changed
            signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)  # only a container's first process survives this
    os._exit(128 - status if status < 0 else status)


def _only_wake(number: int, frame: object) -> None:
    """Python writes the signal's number to the wakeup pipe, which is all that is needed."""


def _without_superseded(numbers: list[int]) -> list[int]:
    """Of several orders to stop and to continue, only the last one stands."""
    orders = [number for number in numbers if number in (*STOPS, Signals.SIGCONT)]
    return [number for number in numbers if number not in orders] + orders[-1:]


def _start_sentinel() -> "subprocess.Popen[bytes]":
    # The sentinel reads a pipe from us, so it ends when we do. It must not be named like us, or a signal that is sent
    # to every process named gpuwatch would look like one for the group.
    cat = shutil.which("cat", path=os.defpath)
    command = [cat] if cat else [sys.executable, "-I", "-S", "-c", "import sys; sys.stdin.read()"]
    with signals_blocked():
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _stop_sentinel(sentinel: "subprocess.Popen[bytes]") -> None:
    with sentinel:
        sentinel.kill()
