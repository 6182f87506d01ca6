"""Gives the command an error stream that looks like the real one, and captures it through the stderr relay."""

import contextlib
import fcntl
import os
import re
import socket
import subprocess
import sys
import termios
from collections.abc import Sequence
from pathlib import Path

from gpuwatch.launch.signals import signals_blocked

STDIN, STDOUT, STDERR = 0, 1, 2
# These programs drive the terminal through their error stream, or mix prompts into it.
_SHELL_OR_PROMPT = re.compile(r"(ba|da|z|k|c|tc|fi)?sh|i?python[\d.]*|julia|R")
_FULL_SCREEN = {"tmux", "screen", "gdb", "cuda-gdb"}


def is_interactive(command: Sequence[str]) -> bool:
    name, arguments = Path(command[0]).name, command[1:]
    only_prompts = arguments[:1] == ["-i"] or all(argument.startswith("-") for argument in arguments)
    return os.isatty(STDIN) and (name in _FULL_SCREEN or bool(_SHELL_OR_PROMPT.fullmatch(name) and only_prompts))


class Capture:
    def __init__(self, lease_descriptor: int, enabled: bool) -> None:
        source, self._sink = _open_channel()
        self._terminal = os.ttyname(self._sink) if os.isatty(self._sink) else None
        # Where both streams go to one file or pipe they share the channel, which keeps their lines in order.
        # A terminal keeps its standard output, through which full-screen programs set its modes.
        shared = not self._terminal and _is_same_file(STDOUT, STDERR)
        streams = ([STDOUT, STDERR] if shared else [STDERR]) if enabled else []
        self.redirections = dict.fromkeys(streams, self._sink)
        self.follow_window_size()
        self._control, theirs = socket.socketpair()
        # The relay blocks signals and leaves the shell's job, so it runs while the command handles one or is stopped.
        with theirs, signals_blocked():
            script = Path(__file__).with_name("stderr_relay.py")
            self._relay = subprocess.Popen(
                [sys.executable, "-I", "-S", script, str(theirs.fileno()), str(lease_descriptor)],
                stdin=source,
                stdout=STDERR,
                stderr=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(), lease_descriptor),
                start_new_session=True,
            )
        os.close(source)

    def started(self, pid: int) -> None:
        os.close(self._sink)
        with contextlib.suppress(OSError):
            self._control.sendall(b"%d\n" % pid)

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
            with self._control, self._control.makefile("rb") as answer:
                self._control.sendall(b"?")
                return answer.read().decode(errors="replace")
        except OSError:
            return ""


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
