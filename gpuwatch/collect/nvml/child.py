"""The agent's hold on its NVML children."""

import contextlib
import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import gpuwatch
from gpuwatch.collect.nvml import protocol
from gpuwatch.collect.nvml.protocol import BROKE, Message

_DYING_TIME = 0.2  # for a killed child to go, before it counts as stuck
# Without persistence mode, starting NVML wakes every GPU in turn.
_START_DEADLINES = 6
# -S leaves out `site`, with whatever the environment's .pth files would import; the parent's path stands in for it.
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from gpuwatch.collect.nvml.worker import main; main()"


class Interrupted(Exception):
    """Another thread has killed the children, so their silence says nothing about any GPU."""


class Child:
    def __init__(self) -> None:
        path = [*filter(None, sys.path), str(Path(gpuwatch.__file__).parents[1])]
        self._process = subprocess.Popen(
            [sys.executable, "-S", "-c", _PROGRAM, *path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            env={name: value for name, value in os.environ.items() if not name.startswith("GPUWATCH_")},
            start_new_session=True,  # Ctrl-C and Ctrl-Z are for the parent
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout
        self._readable = select.poll()
        self._readable.register(self._answers, select.POLLIN)
        self._buffer = bytearray()
        self._heard = time.monotonic()
        self._interrupted = False
        self.pid = self._process.pid
        self.started = False
        self.has_answered = False
        self.busy = False
        self.touching: int | str | None = None
        self.cpu_seconds = 0.0

    def ask(self, **request: object) -> None:
        self.busy = True
        self._heard = time.monotonic()
        with contextlib.suppress(BrokenPipeError):  # `listen` finds out
            self._requests.write(protocol.pack(request))

    def listen(self, deadline: float, until: float) -> Iterator[Message]:
        """Its messages up to DONE, FAILED or BROKE, or as many as come by `until`. Each is due within `deadline`."""
        while self.busy:
            message = protocol.unpack(self._buffer) or self._receive(deadline, until)
            if self._interrupted:
                raise Interrupted
            if message is None:
                return
            match message:
                case (protocol.TOUCHING, touching):
                    self.touching = touching
                    continue
                case (protocol.STARTED, *_):
                    self.started = True
                case (protocol.DONE, cpu_seconds):
                    self.has_answered, self.cpu_seconds = True, cpu_seconds
            self.busy = message[0] not in (protocol.DONE, protocol.FAILED, BROKE)
            yield message

    def _receive(self, deadline: float, until: float) -> Message | None:
        while True:
            due = self._heard + deadline * (1 if self.started else _START_DEADLINES)
            # In rollups: a child that is stuck in the driver does not close its pipe even when it is killed.
            wait = max(min(due, until) - time.monotonic(), 0)
            if not self._readable.poll(min(wait, _DYING_TIME) * 1000):
                if wait > _DYING_TIME and not self._interrupted:
                    continue
                return (BROKE, "hang") if time.monotonic() >= due else None
            if not (received := self._answers.read(1 << 16)):
                return BROKE, "crash"
            self._heard = time.monotonic()
            self._buffer += received
            if message := protocol.unpack(self._buffer):
                return message

    def interrupt(self) -> None:
        """Safe from any thread."""
        self._interrupted = True
        self._process.kill()

    def close(self) -> None:
        self.busy = False
        self._process.kill()
        self._requests.close()
        self._answers.close()

    def is_gone(self, wait: float = 0) -> bool:
        try:
            self._process.wait(wait)
        except subprocess.TimeoutExpired:
            return False
        return True


class Children:
    """Every child, from its start until it is gone. One that is stuck inside the driver outlives SIGKILL."""

    def __init__(self) -> None:
        self._living: list[Child] = []
        self._stuck: list[Child] = []
        self._past_cpu_seconds = 0.0
        self._interrupted = False

    @property
    def stuck_count(self) -> int:
        return len(self._stuck)

    @property
    def cpu_seconds(self) -> float:
        return self._past_cpu_seconds + sum(child.cpu_seconds for child in self._living)

    def spawn(self) -> Child:
        if not self._interrupted:
            self._living.append(Child())
        if self._interrupted:  # perhaps only since the line above
            raise Interrupted
        return self._living[-1]

    def bury(self, child: Child) -> None:
        self._living.remove(child)
        self._past_cpu_seconds += child.cpu_seconds
        child.close()
        if not child.is_gone(wait=_DYING_TIME):
            self._stuck.append(child)

    def reap(self) -> list[int | str | None]:
        """What the children that are still stuck were touching."""
        self._stuck = [child for child in self._stuck if not child.is_gone()]
        return [child.touching for child in self._stuck]

    def is_stuck_on(self, touching: int | str | None) -> bool:
        """Nothing is tried again while a child is stuck on it, so each GPU holds at most one."""
        return any(child.touching == touching for child in self._stuck)

    def interrupt(self) -> None:
        """Safe from any thread. Kills them all, and makes whoever uses them raise Interrupted."""
        self._interrupted = True
        for child in tuple(self._living):
            child.interrupt()

    def close(self) -> None:
        self.interrupt()
        for child in tuple(self._living):
            self.bury(child)
        self.reap()
