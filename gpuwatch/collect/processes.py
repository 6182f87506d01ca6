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
from gpuwatch.collect.background import Background, Future
from gpuwatch.collect.procfs import Stat
from gpuwatch.collect.variables import allow_list
from gpuwatch.config.collection import CollectSettings
from gpuwatch.model.process import Process

_BUDGET = 3  # seconds of one sample; what is left over is read in the next
_WAIT_FOR_ONE = 1
_MAX_REFRESH = 30  # how late an old process's new user or cgroup, or a title that `stat` lacks, is noticed
_LIBRARY_READS = (10, 30, 80, 180, math.inf)  # seconds from each read to the next: frameworks load them on first use
_MAX_ANCESTORS = 32

# Whether a pid that NVML gave is the process with that pid here. It may block.
Vouch = Callable[[int], bool]


class _Details(NamedTuple):
    raw_command: int | None = None  # a hash, so that the secrets in it are not kept
    command: tuple[str, ...] | None = None
    env: dict[str, str] | None = None
    uid: int | None = None
    cgroup: str | None = None
    libraries: tuple[str, ...] | None = None
    vouched: bool = False


@dataclass
class _Tracked:
    stat: Stat
    start_time: float
    first_seen: float
    details: _Details = field(default_factory=_Details)
    future: Future[_Details] | None = None
    refresh_due: float = 0
    libraries_due: float = 0
    library_reads: int = 0


class ProcessTable:
    def __init__(self, settings: CollectSettings) -> None:
        self._background = Background("procfs", most_threads=32)
        self._accounts = Accounts()
        self.reconfigure(settings)

    def reconfigure(self, settings: CollectSettings) -> None:
        self._allowed = allow_list(settings.extra_variables)
        self._hide_arguments = settings.hide_arguments
        self._tracked: dict[int, _Tracked] = {}

    def read(self, gpu_pids: Collection[int], vouch: Vouch | None = None) -> tuple[Process, ...]:
        """Those of the pids that exist, and pass `vouch` if it is given, with their ancestors short of pid 1."""
        until = time.monotonic() + _BUDGET
        tracked: dict[int, _Tracked] = {}
        for pid in gpu_pids:
            if entry := self._follow(pid, until, on_gpu=True, vouch=vouch):
                tracked[pid] = entry
        shown = {pid: entry for pid, entry in tracked.items() if vouch is None or entry.details.vouched}
        for child in list(shown.values()):
            pid = child.stat.ppid
            for _ in range(_MAX_ANCESTORS):
                if pid <= 1 or pid in tracked or not (entry := self._follow(pid, until)):
                    break
                shown[pid] = tracked[pid] = entry
                pid = entry.stat.ppid
        self._tracked = tracked
        return tuple(self._describe(pid, shown[pid], until) for pid in sorted(shown))

    def _follow(self, pid: int, until: float, on_gpu: bool = False, vouch: Vouch | None = None) -> _Tracked | None:
        if (stat := procfs.read_stat(pid)) is None:
            return None
        now = time.monotonic()
        entry = self._tracked.get(pid)
        if entry is None or entry.stat.start_ticks != stat.start_ticks:
            # Worked out once, so that a step of the clock does not make it another process.
            booted = math.floor(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME))
            entry = _Tracked(stat, round(booted + stat.start_ticks / procfs.TICKS_PER_SECOND, 2), now)
        elif (stat.name != entry.stat.name or stat.layout != entry.stat.layout) and stat.state != "Z":
            entry.details = entry.details._replace(raw_command=None)
            entry.refresh_due = entry.libraries_due = entry.library_reads = 0
        entry.stat = stat
        wait = 0.0
        with_libraries = on_gpu and now >= entry.libraries_due
        if entry.future is None and now < until and (with_libraries or now >= entry.refresh_due):
            self._start_refresh(pid, entry, now, with_libraries, vouch)
            wait = min(_WAIT_FOR_ONE, until - now)
        if entry.future and entry.future.wait(wait):
            future, entry.future = entry.future, None
            entry.details = future.result()
        return entry

    def _start_refresh(self, pid: int, entry: _Tracked, now: float, with_libraries: bool, vouch: Vouch | None) -> None:
        entry.refresh_due = now + min(now - entry.first_seen, _MAX_REFRESH)  # most changes come early
        if with_libraries:
            entry.libraries_due = now + _LIBRARY_READS[entry.library_reads]
            entry.library_reads += 1
        options = self._allowed, self._hide_arguments, with_libraries, vouch
        entry.future = self._background.start(functools.partial(_refresh, pid, entry.stat, entry.details, *options))

    def _describe(self, pid: int, entry: _Tracked, until: float) -> Process:
        stat, details = entry.stat, entry.details
        account = Account() if details.uid is None else self._accounts.get(details.uid, until)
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
            command=details.command,
            env=details.env,
            cgroup=details.cgroup,
            libraries=details.libraries,
        )

    def close(self) -> None:
        self._background.close()
        self._accounts.close()


def _refresh(
    pid: int,
    stat: Stat,
    known: _Details,
    allowed: re.Pattern[bytes],
    hide_arguments: bool,
    with_libraries: bool,
    vouch: Vouch | None,
) -> _Details:
    """A file that can no longer be read, as when the process is exiting, leaves what was known."""
    if vouch and not known.vouched and not vouch(pid):
        return known
    raw_command, command, env = known.raw_command, known.command, known.env
    raw = procfs.read_raw_command(pid)
    if raw and hash(raw) != raw_command:
        raw_command, command = hash(raw), procfs.parse_command(raw, hide_arguments)
        env = procfs.read_environment(pid, allowed)
        if env == {} and not procfs.read_raw_command(pid):  # it exited in between, and so the file was empty
            env = known.env
    elif raw == b"" and command is None:  # a zombie has only its name
        command = (stat.name.decode(errors="replace"),)
    uid = procfs.read_uid(pid)
    libraries = procfs.read_libraries(pid) if with_libraries else None
    return _Details(
        raw_command,
        command,
        env,
        known.uid if uid is None else uid,
        procfs.read_cgroup_path(pid) or known.cgroup,
        known.libraries if libraries is None else libraries,
        vouched=vouch is not None,
    )
