"""Writes the launcher's own lines to standard error, so that neither a failed nor a stuck write reaches the command."""

import contextlib
import fcntl
import io
import os
import select
import signal

STDERR = 2
# A terminal that was paused with Ctrl-S, or a socket that nobody reads, holds the launcher up for this long, once.
_MAX_STALL_SECONDS = 2


class OwnStderr(io.TextIOBase):
    """A text stream without a buffer. A buffer that cannot be flushed at exit would change the exit status."""

    def __init__(self) -> None:
        self._is_stalled = False

    def write(self, text: str) -> int:
        rest = text.encode(errors="backslashreplace")
        # With `stty tostop`, a write from the background would stop the whole job, unless the signal is blocked.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        with contextlib.suppress(OSError):
            while rest and self._wait_for_room():
                rest = rest[os.write(STDERR, rest[: select.PIPE_BUF]) :]
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return len(text)

    def _wait_for_room(self) -> bool:
        enlarge_full_pipe()
        self._is_stalled = not _has_room(0 if self._is_stalled else _MAX_STALL_SECONDS)
        return not self._is_stalled


def enlarge_full_pipe() -> None:
    """A parent may read the pipe only after our exit. If the command's output alone fits, ours must fit beside it."""
    if not _has_room(0):
        with contextlib.suppress(OSError):  # it is no pipe, or as large as it may be
            fcntl.fcntl(STDERR, fcntl.F_SETPIPE_SZ, 2 * fcntl.fcntl(STDERR, fcntl.F_GETPIPE_SZ))


def _has_room(within_seconds: float) -> bool:
    poller = select.poll()
    poller.register(STDERR, select.POLLOUT)
    return bool(poller.poll(within_seconds * 1000))
