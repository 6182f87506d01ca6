"""Starts the NVML child processes, exchanges messages with them, and stops them."""

import contextlib
import select
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import Future

from gpuwatch.collect.background import DaemonThreadPool
from gpuwatch.collect.nvml import protocol
from gpuwatch.collect.nvml.protocol import BROKE, ChildMessage
from gpuwatch.collect.python_child import start_python

_EXIT_WAIT_SECONDS = 0.2  # a killed child that has not exited after this time counts as stuck
# Starting NVML may take this many deadlines: without persistence mode, it wakes every GPU in turn.
_START_DEADLINE_FACTOR = 6
# A new process closes the files that it inherits, which waits for as long as their network filesystem hangs.
_MAX_SPAWN_SECONDS = 5
_MAX_PAUSE_SECONDS = 0.05  # after a request; a healthy node with 8 GPUs takes under half of this
_PROGRAM = (
    "from gpuwatch.deferred_imports import UNUSED_BY_NVML_CHILD, defer_imports; defer_imports(UNUSED_BY_NVML_CHILD); "
    "from gpuwatch.collect.nvml.worker import main; main()"
)


class Interrupted(Exception):
    """Another thread has killed the children, so their silence says nothing about any GPU."""


class Child:
    def __init__(self) -> None:
        self._process = start_python(_PROGRAM)
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout
        self._readable = select.poll()
        self._readable.register(self._answers, select.POLLIN)
        self._buffer = bytearray()
        self._last_activity_at = time.monotonic()
        self._interrupted = False
        self.pid = self._process.pid
        self.started = False
        self.has_answered = False
        self.busy = False
        self.target: int | str | None = None  # what the child last said that it would query
        self.cpu_seconds = 0.0
        self._last_answer_cpu_seconds = 0.0

    def request(self, **arguments: object) -> None:
        self.busy = True
        self._last_activity_at = time.monotonic()
        with contextlib.suppress(BrokenPipeError):  # `messages` reports the crash
            self._requests.write(protocol.pack(arguments))
        # The child writes before each GPU. Waiting for about as long as it needs saves waking up for every one.
        # This is not time.sleep, which fails under libfaketime, the usual way to try a daemon with a wrong clock.
        select.select([], [], [], min(self._last_answer_cpu_seconds, _MAX_PAUSE_SECONDS))

    def messages(self, deadline: float, until: float) -> Iterator[ChildMessage]:
        """Yields messages up to DONE, FAILED or BROKE, or those that come by `until`. Each is due within `deadline`."""
        while self.busy:
            message = protocol.unpack(self._buffer) or self._receive(deadline, until)
            if self._interrupted:
                raise Interrupted
            if message is None:
                return
            match message:
                case (protocol.TARGET, target):
                    self.target = target
                    continue
                case (protocol.STARTED, *_):
                    self.started = True
                case (protocol.DONE, cpu_seconds):
                    self._last_answer_cpu_seconds = cpu_seconds - self.cpu_seconds
                    self.has_answered, self.cpu_seconds = True, cpu_seconds
            self.busy = message[0] not in (protocol.DONE, protocol.FAILED, BROKE)
            yield message

    def _receive(self, deadline: float, until: float) -> ChildMessage | None:
        while True:
            due = self._last_activity_at + deadline * (1 if self.started else _START_DEADLINE_FACTOR)
            # Short polls let an interrupt be noticed: a child stuck in the driver keeps its pipe open even when killed.
            wait = max(min(due, until) - time.monotonic(), 0)
            if not self._readable.poll(min(wait, _EXIT_WAIT_SECONDS) * 1000):
                if wait > _EXIT_WAIT_SECONDS and not self._interrupted:
                    continue
                return (BROKE, "hang") if time.monotonic() >= due else None
            if not (received := self._answers.read(1 << 16)):
                return BROKE, "crash"
            self._last_activity_at = time.monotonic()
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
        self._running: list[Child] = []
        self._stuck: list[Child] = []
        self._past_cpu_seconds = 0.0
        self._interrupted = False
        self._pool = DaemonThreadPool("spawn", 1)
        self._latest_spawn: Future[Child] | None = None

    @property
    def stuck_count(self) -> int:
        return len(self._stuck)

    @property
    def cpu_seconds(self) -> float:
        return self._past_cpu_seconds + sum(child.cpu_seconds for child in self._running)

    def spawn(self) -> Child:
        """Raises TimeoutError if the process does not start in time, and OSError if it cannot."""
        if not self._interrupted:
            self._running.append(self._start_child())
        if self._interrupted:  # another thread may have interrupted while the child was starting
            raise Interrupted
        return self._running[-1]

    def stop(self, child: Child) -> None:
        self._running.remove(child)
        self._past_cpu_seconds += child.cpu_seconds
        child.close()
        if not child.is_gone(wait=_EXIT_WAIT_SECONDS):
            self._stuck.append(child)

    def reap(self) -> list[int | str | None]:
        """Forgets the stuck children that have exited, and returns the targets of the rest."""
        self._stuck = [child for child in self._stuck if not child.is_gone()]
        return [child.target for child in self._stuck]

    def is_stuck_on(self, target: int | str | None) -> bool:
        """A target is not tried again while a child is stuck on it, so each GPU has at most one stuck child."""
        return any(child.target == target for child in self._stuck)

    def interrupt(self) -> None:
        """Safe from any thread. Kills them all, and makes whoever uses them raise Interrupted."""
        self._interrupted = True
        for child in tuple(self._running):
            child.interrupt()

    def close(self) -> None:
        self.interrupt()
        self._pool.close()
        for child in tuple(self._running):
            self.stop(child)
        self.reap()

    def _start_child(self) -> Child:
        """The first start has no deadline, since no readings wait for it and Python may be loading from a cold disk."""
        earlier = self._latest_spawn
        if earlier and not earlier.done():
            raise TimeoutError
        self._latest_spawn = self._pool.submit(Child)
        try:
            return self._latest_spawn.result(_MAX_SPAWN_SECONDS if earlier else None)
        except TimeoutError:
            self._latest_spawn.add_done_callback(_end_late_child)
            raise


def _end_late_child(spawn: Future[Child]) -> None:
    """Nothing else knows of this child, and it would keep the GPUs open through a release."""
    if not spawn.exception():
        spawn.result().close()
        spawn.result().is_gone(wait=_EXIT_WAIT_SECONDS)
