"""The stderr relay: a small process that can outlive `gpuwatch run`. It is run as a script, without packages.

It copies the command's error output from standard input to standard output, and captures its start and its end. If
`gpuwatch run` is killed, the output still flows, and the lease is held for as long as the command lives, even if the
command closed the descriptors that it inherited.

Over the control socket it is sent the command's pid on one line. Any later byte asks for what it captured.
It sends CLOSED_NOTICE there when it has closed its input, so that the launcher closes its copy too.
"""

import os
import select
import sys

KEPT_START_BYTES = 64 * 1024  # where programs print their versions and cards
KEPT_END_BYTES = 512 * 1024  # room for the tracebacks of every rank
CLOSED_NOTICE = b"\0"
# While the log cannot be written, as on a full disk, this much of the latest output is held back for later.
_MAX_UNWRITTEN_BYTES = 1024 * 1024
_CHUNK_BYTES = 64 * 1024
# This empties any pipe or terminal, and still ends if a process that was left behind writes for ever.
_MAX_FINAL_CHUNKS = 256
_POLL_SECONDS = 0.1
_SOURCE, _TARGET = 0, 1


class _Relay:
    def __init__(self, control: int) -> None:
        self.is_open = True
        self.unwritten = bytearray()
        self._control: int | None = control
        self._start, self._end = bytearray(), bytearray()
        self._has_gap = False
        os.set_blocking(_SOURCE, False)

    def copy(self) -> bool:
        """Whether there was anything to copy."""
        try:
            data = os.read(_SOURCE, _CHUNK_BYTES)
        except BlockingIOError:
            self._pass_on()
            return False
        except OSError:  # a terminal raises EIO, instead of giving end of file, once its last writer is gone
            data = b""
        self._capture(data)
        self.unwritten += data
        self._pass_on()
        if not data:
            self._close()
        return self.is_open

    def close_control(self) -> None:
        if self._control is not None:
            os.close(self._control)
            self._control = None

    def _pass_on(self) -> None:
        try:
            _write_all(_TARGET, self.unwritten)
        except BrokenPipeError:  # the reader is gone, so the command's next write must fail as it would without us
            self._close()
        except OSError:  # a full disk or a terminal that hung up sends no signal to a command that runs without us
            del self.unwritten[:-_MAX_UNWRITTEN_BYTES]

    def _close(self) -> None:
        if self.is_open:
            self.is_open = False
            os.close(_SOURCE)
            os.close(_TARGET)
            if self._control is not None:
                _send(self._control, CLOSED_NOTICE)

    def captured(self) -> bytes:
        for _ in range(_MAX_FINAL_CHUNKS):
            if not self.is_open or not self.copy():
                break
        return bytes(self._start + (b"\n" if self._has_gap else b"") + self._end)

    def _capture(self, data: bytes) -> None:
        room = KEPT_START_BYTES - len(self._start)
        self._start += data[:room]
        self._end += data[room:]
        if len(self._end) > KEPT_END_BYTES:
            del self._end[:-KEPT_END_BYTES]
            self._has_gap = True


def _write_all(descriptor: int, data: bytearray) -> None:
    """Removes from `data` what it has written."""
    while data:
        try:
            del data[: os.write(descriptor, data)]
        except BlockingIOError:
            select.select([], [descriptor], [])


def _send(control: int, data: bytes) -> None:
    try:
        _write_all(control, bytearray(data))
    except OSError:  # the launcher is gone
        return


def _receive(control: int) -> bytes:
    try:
        return os.read(control, 32)
    except OSError:
        return b""


def _is_alive(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:  # noqa: PTH123 (pathlib would double the start-up time)
            return file.read().rpartition(b")")[2].split()[0] != b"Z"
    except (OSError, IndexError):
        return False


def _ready(descriptors: list[int], seconds: float | None = None) -> list[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poller.poll(None if seconds is None else seconds * 1000)]


def main(control: int, lease: int) -> None:
    relay, received = _Relay(control), b""
    while not received.partition(b"\n")[2]:
        retries = relay.is_open and bool(relay.unwritten)
        ready = _ready([control, _SOURCE] if relay.is_open else [control], _POLL_SECONDS if retries else None)
        if _SOURCE in ready or retries:
            relay.copy()
        if control in ready:
            if not (more := _receive(control)):
                break
            received += more
    pid, _, wants_output = received.partition(b"\n")
    if wants_output:
        _send(control, relay.captured())
    relay.close_control()
    while pid and not wants_output and _is_alive(int(pid)):
        if _ready([_SOURCE] if relay.is_open else [], _POLL_SECONDS):
            relay.copy()
    os.close(lease)
    while relay.is_open:
        _ready([_SOURCE])
        relay.copy()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
