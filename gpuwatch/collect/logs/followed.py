"""One GPU process's logs, from when it is first seen until shortly after it exits. Every method may block."""

import contextlib
import os
import re
import time
from typing import NamedTuple

from gpuwatch.collect import procfs
from gpuwatch.collect.logs.containers import RELAY_DELAY_SECONDS, ContainerLog, open_container_log
from gpuwatch.collect.logs.files import read_credentials
from gpuwatch.collect.logs.oom_counters import job_counter, node_counter, read_oom_kills, read_recent_oom_kills
from gpuwatch.collect.logs.streams import STDERR, STDOUT, StreamLog, bytes_written, open_stream_log, stream_identity
from gpuwatch.config.settings import Settings
from gpuwatch.model.exits import ProcessExit

MAX_READ_BYTES = 256 << 10  # for one process, over all its logs
_MAX_LATE_BYTES = 48 << 10  # the part of that for what is written after its exit
_MAX_STDOUT_BYTES = 64 << 10  # the part for standard output, where errors go to another log

# After a process's exit, its log may go on with the next command's output. Only reports of the exit itself count:
# a scheduler's or a shell's line, or everything from where a launcher starts to relay its worker's error.
_REPORT_LINE = (
    rb"slurmstepd|srun: |error: \*\*\* (?:JOB|STEP) |oom[-_]kill event|=>> PBS: |^TERM_[A-Z]+"
    rb"|^(?:Killed|Aborted|Segmentation fault|Bus error|Illegal instruction)\b|(?:: +|(?i:pid)[ :=]+)%d\b"
)
_LAUNCHER_REPORT = re.compile(rb"-- Process \d+ terminated with|ProcessExitedException|ChildFailedError")


class Tail(NamedTuple):
    """What is known of an exit before its log is explained."""

    pid: int
    time: float
    text: bytes
    job_had_oom_kill: bool
    node_had_oom_kill: bool

    def unexplained(self) -> ProcessExit:
        return ProcessExit(pid=self.pid, time=self.time, oom_killed=self.job_had_oom_kill)


class FollowedProcess:
    def __init__(self, pid: int, start_ticks: int, settings: Settings) -> None:
        self.pid, self._start_ticks, self._settings = pid, start_ticks, settings
        self._streams: dict[int, StreamLog] = {}  # by descriptor; a file that is behind both is here twice
        self._container: ContainerLog | None = None
        self._looked_for_container = False
        self._written: int | None = None
        self._counters = job_counter(pid), node_counter()
        self._oom_kills: list[int | None] = [None, None]
        self._had_oom_kill = [False, False]
        self._late_bytes_left = _MAX_LATE_BYTES
        self._is_in_launcher_report = False
        # It becomes readable at the exit. Kernels before 5.3 have none, and the exit is then found by the next check.
        self.pidfd: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self.pidfd = os.pidfd_open(pid)

    def _read_stat(self) -> procfs.Stat | None:
        stat = procfs.read_stat(self.pid)
        return stat if stat and stat.start_ticks == self._start_ticks and stat.state not in "ZX" else None

    def is_alive(self) -> bool:
        return self._read_stat() is not None

    def check(self) -> bool | None:
        """Finds its logs, which it may have reopened, and returns whether it has written to them since last time.

        Returns None if it has exited.
        """
        identities = {number: stream_identity(self.pid, number) for number in (STDERR, STDOUT)}
        # An exit closes the logs, and the pidfd would tell of one before the pid is reused. That spares reading `stat`.
        holds_a_log = any(log.identity == identities[number] for number, log in self._streams.items())
        if not (holds_a_log and self.pidfd is not None) and not self.is_alive():
            return None
        oom_kills = [read_recent_oom_kills(counter) for counter in self._counters]
        has_grown = False
        for log in self._logs():
            with contextlib.suppress(OSError):
                has_grown |= log.has_grown()
        self._find_logs(identities)
        written, self._written = self._written, bytes_written(self.pid) if self._logs() else None
        if oom_kills != self._oom_kills and self.is_alive():  # otherwise the counts may already include its own kill
            self._oom_kills = oom_kills
        # Others may share the log: a notebook's server, a rank that still works, or `nvidia-smi -l` in a batch script.
        return has_grown and (written is None or written != self._written)

    def _find_logs(self, identities: dict[int, tuple[int, int] | None]) -> None:
        known = {number: log.identity for number, log in self._streams.items()}
        changed = [number for number, identity in identities.items() if identity and identity != known.get(number)]
        wants_container = not self._looked_for_container and not all(identities.values())
        if not changed and not wants_container:
            return
        stat, user = self._read_stat(), read_credentials(self.pid)
        if stat is None or user is None:
            return
        for number in changed:
            same = (log for log in self._streams.values() if log.identity == identities[number])
            if log := next(same, None) or open_stream_log(self.pid, stat.ppid, number, user):
                replaced, self._streams[number] = self._streams.get(number), log
                if replaced and replaced not in self._streams.values():
                    replaced.close()
        if wants_container:
            self._looked_for_container = True
            age = time.clock_gettime(time.CLOCK_BOOTTIME) - self._start_ticks / procfs.TICKS_PER_SECOND
            self._container = open_container_log(self.pid, user, time.time() - age, self._settings)
        latest = procfs.read_stat(self.pid)
        if latest and latest.start_ticks != self._start_ticks:  # the pid was reused, so these are another's files
            self._close_logs()

    def _logs(self) -> list[StreamLog | ContainerLog]:
        """Standard error comes last, where the error that ended a job would be in a single log."""
        errors = self._streams.get(STDERR) or self._container
        return [log for log in dict.fromkeys([self._streams.get(STDOUT) or self._container, errors]) if log]

    @property
    def has_sources(self) -> bool:
        """Whether anything could tell why it exits."""
        return bool(self._logs()) or self._oom_kills[0] is not None

    @property
    def read_delay(self) -> float:
        """The seconds to wait between the exit and `read_life`."""
        return RELAY_DELAY_SECONDS if self._container else 0

    def note_exit(self) -> None:
        """Call this at once, since Slurm and the runtimes soon remove the cgroup."""
        self._had_oom_kill = [
            before is not None and (read_oom_kills(counter) or 0) > before
            for counter, before in zip(self._counters, self._oom_kills, strict=True)
        ]

    def read_life(self, ended_at: float) -> Tail:
        job_kill, node_kill = self._had_oom_kill
        logs, room, parts = self._logs(), MAX_READ_BYTES - _MAX_LATE_BYTES, []
        for log in logs:
            share = room if log is logs[-1] else _MAX_STDOUT_BYTES
            room -= share
            with contextlib.suppress(OSError):
                parts.append(log.read_life(share, ended_at))
        return Tail(self.pid, ended_at, b"\n".join(filter(None, parts)), job_kill, node_kill)

    def read_reports(self, reads_left: int) -> bytes:
        """What a shell, launcher or scheduler has written about the exit since the previous read."""
        logs, data = self._logs()[-1:], b""
        with contextlib.suppress(OSError):
            share = self._late_bytes_left // reads_left
            self._late_bytes_left -= share
            data = b"".join(log.read_later(share) for log in logs)
        is_report, kept = re.compile(_REPORT_LINE % self.pid).search, []
        for line in data.splitlines(keepends=True):
            self._is_in_launcher_report |= bool(_LAUNCHER_REPORT.search(line))
            if self._is_in_launcher_report or is_report(line):
                kept.append(line)
        return b"".join(kept)

    def _close_logs(self) -> None:
        for log in {*self._streams.values(), self._container}:
            if log:
                log.close()
        self._streams, self._container = {}, None

    def close(self) -> None:
        self._close_logs()
        if self.pidfd is not None:
            os.close(self.pidfd)
