"""Follows the processes on the GPUs, and their ancestors, from sample to sample.

Only `stat` is read every time. The other files are read when a process is new or has exec'd and now and then after
that, on another thread, since they wait for a lock that a process stuck in the driver may hold.
"""

import functools
import math
import re
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuwatch.collect import procfs
from gpuwatch.collect.accounts import Account, Accounts
from gpuwatch.collect.background import BackgroundCall, DaemonThreadPool
from gpuwatch.collect.procfs import Stat
from gpuwatch.collect.subordinate import real_owner
from gpuwatch.collect.variables import allow_list
from gpuwatch.config.collection import CollectSettings
from gpuwatch.model.process import Process

_MAX_SECONDS_PER_SAMPLE = 3  # the processes that are left after this time are read in the next sample
_MAX_WAIT_PER_PROCESS_SECONDS = 1
# A change that `stat` does not show, such as a new user, cgroup or title, is noticed within this time.
_MAX_REFRESH_INTERVAL_SECONDS = 30
# Frameworks load their libraries on first use, so the list is read five times, with these pauses between.
_LIBRARY_READ_INTERVALS_SECONDS = (10, 30, 80, 180, math.inf)
_MAX_ANCESTORS = 32

# Says whether a pid from NVML means the process that has that pid in our namespace. The call may block.
PidCheck = Callable[[int], bool]


class _Details(NamedTuple):
    command_hash: int | None = None  # the raw command line is not kept, since it may hold secrets
    command: tuple[str, ...] | None = None
    env: dict[str, str] | None = None
    uid: int | None = None
    cgroup: str | None = None
    libraries: tuple[str, ...] | None = None
    pid_verified: bool = False
    owner_uid: int | None = None  # differs from `uid` in a rootless container


@dataclass
class _Tracked:
    stat: Stat
    start_time: float
    first_seen: float
    refresh: BackgroundCall[_Details]
    details: _Details = field(default_factory=_Details)
    refresh_due: float = 0
    libraries_due: float = 0
    library_reads: int = 0

    def schedule_next_refresh(self, now: float, with_libraries: bool) -> None:
        # The interval grows with the process's age, since most changes come soon after its start.
        self.refresh_due = now + min(now - self.first_seen, _MAX_REFRESH_INTERVAL_SECONDS)
        if with_libraries:
            self.libraries_due = now + _LIBRARY_READ_INTERVALS_SECONDS[self.library_reads]
            self.library_reads += 1


class ProcessTable:
    def __init__(self, settings: CollectSettings) -> None:
        self._pool = DaemonThreadPool("procfs", max_threads=32)
        self._accounts = Accounts()
        self.reconfigure(settings)

    def reconfigure(self, settings: CollectSettings) -> None:
        self._allowed = allow_list(settings.extra_variables)
        self._hide_arguments = settings.hide_arguments
        self._tracked: dict[int, _Tracked] = {}

    def read(self, gpu_pids: Collection[int], check_pid: PidCheck | None = None) -> tuple[Process, ...]:
        """Returns the processes that exist and pass `check_pid`, if given, with their ancestors other than pid 1."""
        until = time.monotonic() + _MAX_SECONDS_PER_SAMPLE
        tracked: dict[int, _Tracked] = {}
        for pid in gpu_pids:
            if entry := self._follow(pid, until, on_gpu=True, check_pid=check_pid):
                tracked[pid] = entry
        shown = {pid: entry for pid, entry in tracked.items() if check_pid is None or entry.details.pid_verified}
        for child in list(shown.values()):
            pid = child.stat.ppid
            for _ in range(_MAX_ANCESTORS):
                if pid <= 1 or pid in tracked or not (entry := self._follow(pid, until)):
                    break
                shown[pid] = tracked[pid] = entry
                pid = entry.stat.ppid
        self._tracked = tracked
        return tuple(self._describe(pid, shown[pid], until) for pid in sorted(shown))

    def _follow(
        self, pid: int, until: float, on_gpu: bool = False, check_pid: PidCheck | None = None
    ) -> _Tracked | None:
        if (stat := procfs.read_stat(pid)) is None:
            return None
        now = time.monotonic()
        entry = self._tracked.get(pid)
        if entry is None or entry.stat.start_ticks != stat.start_ticks:
            # The start time identifies the process, so it is computed once and a clock step cannot change it.
            booted = math.floor(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME))
            start_time = round(booted + stat.start_ticks / procfs.TICKS_PER_SECOND, 2)
            entry = _Tracked(stat, start_time, now, BackgroundCall(self._pool))
        elif (stat.name != entry.stat.name or stat.layout != entry.stat.layout) and stat.state != "Z":
            # The process has exec'd or renamed itself, so everything is read again.
            entry.details = entry.details._replace(command_hash=None)
            entry.refresh_due = entry.libraries_due = entry.library_reads = 0
        entry.stat = stat
        with_libraries = on_gpu and now >= entry.libraries_due
        if not entry.refresh.is_pending and now < until and (with_libraries or now >= entry.refresh_due):
            entry.schedule_next_refresh(now, with_libraries)
            options = self._allowed, self._hide_arguments, with_libraries, check_pid
            read = functools.partial(_refresh, pid, stat, entry.details, *options)
            entry.refresh.start(read, min(_MAX_WAIT_PER_PROCESS_SECONDS, until - now))
        entry.details = entry.refresh.take_result() or entry.details
        return entry

    def _describe(self, pid: int, entry: _Tracked, until: float) -> Process:
        stat, details = entry.stat, entry.details
        account = Account() if details.owner_uid is None else self._accounts.get(details.owner_uid, until)
        return Process(
            pid=pid,
            ppid=stat.ppid,
            start_time=entry.start_time,
            start_ticks=stat.start_ticks,
            uid=details.uid,
            user=account.name,
            groups=account.groups if entry.library_reads else None,  # only policy needs them, for GPU processes
            state=stat.state,
            cpu_seconds=stat.cpu_seconds,
            resident_bytes=stat.resident_bytes,
            command=details.command,
            env=details.env,
            cgroup=details.cgroup,
            libraries=details.libraries,
        )

    def close(self) -> None:
        self._pool.close()
        self._accounts.close()


def _refresh(
    pid: int,
    stat: Stat,
    known: _Details,
    allowed: re.Pattern[bytes],
    hide_arguments: bool,
    with_libraries: bool,
    check_pid: PidCheck | None,
) -> _Details:
    """Known values are kept where a file can no longer be read, as when the process is exiting."""
    if check_pid and not known.pid_verified and not check_pid(pid):
        return known
    command_hash, command, env = known.command_hash, known.command, known.env
    raw = procfs.read_raw_command(pid)
    if raw and hash(raw) != command_hash:
        command_hash, command = hash(raw), procfs.parse_command(raw, hide_arguments)
        env = procfs.read_environment(pid, allowed)
        if env == {} and not procfs.read_raw_command(pid):  # it exited in between, and so the file was empty
            env = known.env
    elif raw == b"" and command is None:  # a zombie has only its name
        command = (stat.name.decode(errors="replace"),)
    uid, cgroup = procfs.read_uid(pid), procfs.read_cgroup_path(pid) or known.cgroup
    owner_uid = known.owner_uid if uid is None or uid == known.uid else real_owner(pid, uid, cgroup)
    libraries = procfs.read_libraries(pid) if with_libraries else None
    return _Details(
        command_hash,
        command,
        env,
        known.uid if uid is None else uid,
        cgroup,
        known.libraries if libraries is None else libraries,
        pid_verified=check_pid is not None,
        owner_uid=owner_uid,
    )
