"""Gives the command an error stream that looks like the real one, and captures it through the stderr relay."""

import contextlib
import fcntl
import os
import re
import socket
import subprocess
import sys
import termios
import time
from collections.abc import Sequence
from pathlib import Path

from gpuwatch.launch import stderr_relay
from gpuwatch.launch.own_stderr import STDERR, enlarge_full_pipe
from gpuwatch.launch.signals import signals_blocked

STDIN, STDOUT = 0, 1
_RESTART_DELAY_SECONDS = 0.2  # so that a relay which cannot start is not tried in a busy loop
# The relay has at most 128 KiB left to pass on when the command ends. If its reader takes longer, it goes on alone.
_MAX_FINISH_SECONDS = 30
# These programs drive the terminal through their error stream, or mix prompts into it.
_SHELL_OR_PROMPT = re.compile(r"(ba|da|z|k|c|tc|fi)?sh|i?python[\d.]*|julia|R")
_FULL_SCREEN = {"tmux", "screen", "gdb", "cuda-gdb"}


def is_interactive(command: Sequence[str]) -> bool:
    name, arguments = Path(command[0]).name, command[1:]
    only_prompts = arguments[:1] == ["-i"] or all(argument.startswith("-") for argument in arguments)
    return os.isatty(STDIN) and (name in _FULL_SCREEN or bool(_SHELL_OR_PROMPT.fullmatch(name) and only_prompts))


class StderrCapture:
    """It keeps a copy of the channel's read end, so that the relay's death sends the command no SIGPIPE."""

    def __init__(self, lease_descriptor: int, enabled: bool) -> None:
        source, self._sink = _open_channel()
        self._source = os.fdopen(source, "rb", buffering=0)
        self._lease = os.fdopen(os.dup(lease_descriptor), "rb", buffering=0)
        self._command_pid = b""
        self.relay_pids: list[int] = []
        self._terminal = os.ttyname(self._sink) if os.isatty(self._sink) else None
        # Where both streams go to one file or pipe they share the channel, which keeps their lines in order.
        # A terminal keeps its standard output, through which full-screen programs set its modes.
        shared = not self._terminal and _is_same_file(STDOUT, STDERR)
        streams = ([STDOUT, STDERR] if shared else [STDERR]) if enabled else []
        self.redirections = dict.fromkeys(streams, self._sink)
        self.follow_window_size()
        self._start_relay()

    def _start_relay(self) -> None:
        """If it cannot start, `control` is at its end of file, as it is when the relay has died."""
        self.control, theirs = socket.socketpair()
        self.control.sendall(self._command_pid)
        script, descriptors = Path(stderr_relay.__file__), (theirs.fileno(), self._lease.fileno())
        # The relay blocks signals and leaves the shell's job, so it runs while the command handles one or is stopped.
        # Its command line avoids our folders, so that `pkill -f gpuwatch` does not end it together with us.
        with theirs, signals_blocked(), contextlib.suppress(OSError):
            self._relay = subprocess.Popen(
                [Path(sys.executable).resolve(), "-I", "-S", script.name, *map(str, descriptors)],
                cwd=script.parent,
                stdin=self._source,
                stdout=STDERR,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
            self.relay_pids.append(self._relay.pid)

    def started(self, pid: int) -> None:
        os.close(self._sink)
        self._command_pid = b"%d\n" % pid
        with contextlib.suppress(OSError):
            self.control.sendall(self._command_pid)

    def check_relay(self) -> None:
        """Call it when `control` is readable. It replaces a relay that has died."""
        if self.control.fileno() < 0 and self._source.closed:
            return
        try:
            notice = self.control.recv(1, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except OSError:
            notice = b""
        if notice:
            self._source.close()
            return
        self.control.close()
        if not self._source.closed:
            time.sleep(_RESTART_DELAY_SECONDS)
            self._start_relay()

    def follow_window_size(self) -> None:
        if self._terminal:
            # The terminal is opened each time, because the relay sees no end of file while we hold it open.
            with (
                contextlib.suppress(OSError),
                os.fdopen(os.open(self._terminal, os.O_WRONLY | os.O_NOCTTY), "wb") as ours,
            ):
                fcntl.ioctl(ours, termios.TIOCSWINSZ, fcntl.ioctl(STDERR, termios.TIOCGWINSZ, bytes(8)))

    def finish(self) -> str:
        """The start and the end of the output. All that the command wrote has been passed on when this returns."""
        try:
            self.check_relay()
            enlarge_full_pipe()
            self.control.settimeout(_MAX_FINISH_SECONDS)
            with self.control, self.control.makefile("rb") as answer:
                self.control.sendall(b"?")
                return answer.read().removeprefix(stderr_relay.CLOSED_NOTICE).decode(errors="replace")
        except OSError:
            return ""
        finally:
            self._source.close()
            self._lease.close()


def _open_channel() -> tuple[int, int]:
    """Returns the read and write ends. They are a terminal if the real stream is one, which keeps bars and colours."""
    if not os.isatty(STDERR):
        return os.pipe()
    try:
        master, slave = os.openpty()
    except OSError:
        return os.pipe()
    modes = termios.tcgetattr(slave)
    modes[1] &= ~termios.OPOST  # the real terminal adds the carriage returns
    termios.tcsetattr(slave, termios.TCSANOW, modes)
    return master, slave


def _is_same_file(first: int, second: int) -> bool:
    try:
        return os.path.sameopenfile(first, second)
    except OSError:
        return False
