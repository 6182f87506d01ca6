"""A thread that follows one user's GPU processes. A file system that hangs then holds up only that user's logs."""

import contextlib
import logging
import math
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from gpuwatch.collect.logs.followed import FollowedProcess, Tail
from gpuwatch.config.settings import Settings

log = logging.getLogger(__name__)

_MIN_CHECK_SECONDS, _MAX_CHECK_SECONDS = 0.25, 5
# Only a check then finds the exit, and the next command must not have had long to write to the same log.
_MAX_CHECK_SECONDS_WITHOUT_PIDFD = 1
# A shell and slurmstepd report an exit within a second. torchrun first gives its other workers 30 s to stop.
LATE_READS_AFTER_SECONDS = (1.0, 6.0, 35.0)
# A read that returns later than this after the exit is dropped: the file may hold another run's output by then.
READ_DEADLINE_SECONDS = 10


@dataclass(eq=False)
class LogWatch:
    """What the sampling thread and a follower share about one process."""

    pid: int
    start_ticks: int
    left_gpu_at: float | None = None  # by the monotonic clock
    has_written: bool = False  # the follower sets this, and the sampling thread clears it
    has_exited: bool = False
    has_log: bool = True  # or a job whose OOM kills are counted; assumed until the first check
    is_answered: bool = False  # its log has been explained, or needs no explanation
    is_done: bool = False  # either thread sets this, and both then forget the process


@dataclass
class _LogState:
    process: FollowedProcess
    first_seen: float
    due: float = 0
    exited_at: tuple[float, float] | None = None  # by the monotonic clock, and in Unix seconds
    tail: Tail | None = None
    late_reads: list[float] = field(default_factory=lambda: list(LATE_READS_AFTER_SECONDS))


class Follower:
    def __init__(self, settings: Settings, on_tail: Callable[[LogWatch, Tail], None]) -> None:
        self.settings, self._on_tail = settings, on_tail
        self._new: deque[LogWatch] = deque()
        self._entries: dict[LogWatch, _LogState] = {}
        self._wakeups, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._thread = threading.Thread(target=self._run, name="logs", daemon=True)
        self._thread.start()
        self.watches: list[LogWatch] = []  # for the sampling thread

    def follow(self, watch: LogWatch) -> None:
        self.watches.append(watch)
        self._new.append(watch)
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            os.write(self._waker, b"\0")

    @property
    def is_idle(self) -> bool:
        """A thread that hangs keeps its entries, so it is never idle, and its user never gets a second thread."""
        return not self.watches and not self._new and not self._entries

    def close(self) -> None:
        os.close(self._waker)

    def _run(self) -> None:
        while (exited := self._wait()) is not None:
            while self._new:
                watch = self._new[0]
                process = FollowedProcess(watch.pid, watch.start_ticks, self.settings)
                self._entries[watch] = _LogState(process, time.monotonic())
                self._new.popleft()
            for watch, entry in list(self._entries.items()):
                try:
                    if entry.process.pidfd in exited or (not watch.is_done and entry.due <= time.monotonic()):
                        self._advance(watch, entry, entry.process.pidfd in exited)
                except Exception:
                    log.exception("following the log of pid %d failed", watch.pid)
                    watch.is_done = True
                if watch.is_done:
                    entry.process.close()
                    del self._entries[watch]
        for entry in self._entries.values():
            entry.process.close()
        os.close(self._wakeups)

    def _wait(self) -> set[int] | None:
        """Returns the pidfds of the processes that have exited, or None once the follower is closed."""
        poll = select.poll()
        poll.register(self._wakeups, select.POLLIN)
        for entry in self._entries.values():
            if entry.process.pidfd is not None and not entry.exited_at:
                poll.register(entry.process.pidfd, select.POLLIN)
        due = min((entry.due for entry in self._entries.values()), default=None)
        events = dict(poll.poll(None if due is None else max(due - time.monotonic(), 0) * 1000))
        if self._wakeups in events and not os.read(self._wakeups, 4096):
            return None
        return set(events)

    def _next_check(self, now: float, age: float) -> float:
        # A young process is checked more often, since programs redirect their output as they start. A log must also be
        # seen to grow several times before its process would be reported as stalled or idle.
        shortest_wait = min(self.settings.health.stall_after, self.settings.placement.idle_after)
        interval = max(_MIN_CHECK_SECONDS, min(age / 2, shortest_wait / 4, _MAX_CHECK_SECONDS))
        # Checks fall on multiples of the interval, so that one wake-up serves all the processes.
        return (math.floor(now / interval) + 1) * interval

    def _advance(self, watch: LogWatch, entry: _LogState, has_exited: bool) -> None:
        now, process = time.monotonic(), entry.process
        if not entry.exited_at:
            if not has_exited and (has_written := process.check()) is not None:
                if has_written:
                    watch.has_written = True
                watch.has_log = process.has_sources
                entry.due = self._next_check(now, age=now - entry.first_seen)
                if process.pidfd is None:
                    entry.due = min(entry.due, now + _MAX_CHECK_SECONDS_WITHOUT_PIDFD)
                return
            entry.exited_at, entry.due, watch.has_exited = (now, time.time()), now + process.read_delay, True
            process.note_exit()
            if process.read_delay:
                return
        exited_at, unix_time = entry.exited_at
        if entry.tail is None:
            entry.tail = process.read_life(unix_time)
            watch.is_done |= time.monotonic() - exited_at > READ_DEADLINE_SECONDS
        else:
            is_first = len(entry.late_reads) == len(LATE_READS_AFTER_SECONDS)
            reports = process.read_reports(len(entry.late_reads))
            del entry.late_reads[0]
            entry.tail = entry.tail._replace(text=b"\n".join(filter(None, [entry.tail.text, reports])))
            if is_first or reports:
                self._on_tail(watch, entry.tail)
        if entry.late_reads:
            entry.due = exited_at + entry.late_reads[0]
        else:
            watch.is_done = True
