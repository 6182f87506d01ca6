"""Has the ends of logs explained in a short-lived child, so that the agent never loads `explain`."""

import contextlib
import logging
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from gpuwatch.collect.logs.followed import Tail
from gpuwatch.collect.python_child import start_python
from gpuwatch.model.exits import ProcessExit

log = logging.getLogger(__name__)

# A child needs about a second of CPU, but may get little of it on a node whose jobs use every core.
_DEADLINE_SECONDS = 120
# Ten children may start in a row, and after that one every 15 s.
_MAX_BURST, _REFILL_SECONDS = 10, 15
# The queue holds at most 8 MiB. One user's crash loop leaves room for others, and a node's ranks all fit.
_MAX_QUEUED, _MAX_QUEUED_PER_USER = 32, 16
_GATHER_SECONDS = 0.1  # a job's ranks exit together, and can share a child
_PROGRAM = "from gpuwatch.explain.exits import main; main()"


class _Request(NamedTuple):
    uid: int
    tail: Tail
    on_answer: Callable[[ProcessExit], None]


class Explainer:
    """Any thread may call any method. Its own thread runs only while there is work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[_Request] = deque()
        self._is_running = False
        self._closed = threading.Event()
        self._child: subprocess.Popen[bytes] | None = None
        self._next_start = float("-inf")

    def submit(self, uid: int, tail: Tail, on_answer: Callable[[ProcessExit], None]) -> None:
        """`on_answer` is always called. It gets no findings if the log is empty, or the queue is full."""
        with self._lock:
            own = sum(request.uid == uid for request in self._queue)
            if tail.text.strip() and len(self._queue) < _MAX_QUEUED and own < _MAX_QUEUED_PER_USER:
                self._queue.append(_Request(uid, tail, on_answer))
                if not self._is_running:
                    threading.Thread(target=self._run, name="explain", daemon=True).start()
                    self._is_running = True
                return
        on_answer(tail.unexplained())

    def _run(self) -> None:
        while not self._closed.wait(max(self._next_start - time.monotonic(), _GATHER_SECONDS)):
            earliest = time.monotonic() - (_MAX_BURST - 1) * _REFILL_SECONDS
            self._next_start = max(self._next_start, earliest) + _REFILL_SECONDS
            with self._lock:
                requests, self._queue = self._queue, deque()
            answers = self._explain([request.tail for request in requests])
            for request, answer in zip(requests, answers, strict=True):
                request.on_answer(answer)
            with self._lock:
                if not self._queue:
                    self._is_running = False
                    return

    def _explain(self, tails: list[Tail]) -> list[ProcessExit]:
        try:
            with start_python(_PROGRAM) as child:
                self._child = child
                try:
                    output = child.communicate(msgspec.msgpack.encode(tails), _DEADLINE_SECONDS)[0]
                except subprocess.TimeoutExpired:
                    child.kill()
                    output = child.communicate()[0]
        except OSError as error:
            log.warning("cannot start a process to explain a job's log: %s", error)
            output = b""
        # The child answers a line at a time, so a log that it cannot finish does not cost the earlier answers.
        answers = []
        with contextlib.suppress(msgspec.DecodeError):
            for line in output.splitlines():
                answers.append(msgspec.json.decode(line, type=ProcessExit))
        if len(answers) < len(tails) and not self._closed.is_set():
            log.warning("the log of pid %d could not be explained", tails[len(answers)].pid)
        return answers + [tail.unexplained() for tail in tails[len(answers) :]]

    def close(self) -> None:
        self._closed.set()
        if self._child:
            self._child.kill()
