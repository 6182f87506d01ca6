"""Reads the leases of `gpuwatch run`; launch/leasing.py writes them.

A lease is a small file with a random name, and counts only while some process holds a lock on it, so the kernel ends
it however its holders die. Anyone may put anything in the folder: what is not a plain, locked, well-formed file is
ignored, and a lease's user is the file's owner, whatever it says inside.
"""

import fcntl
import itertools
import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import msgspec

from gpuwatch.collect import procfs
from gpuwatch.collect.accounts import user_name
from gpuwatch.config.settings import Settings
from gpuwatch.model.fair_share import round_robin
from gpuwatch.model.lease import Lease

PREFIX = "gpuwatch-lease-"
_MAX_FILE_BYTES = 16 * 1024  # a lease on 56 MIG instances takes under 3 KiB
# These bound the agent's work on a flooded folder. Users take turns, so one user's files do not hide another's.
_MAX_ENTRIES_LISTED = 100_000
_MAX_FILES_READ = 1024
# A user who leases each of a node's 56 MIG instances, and hands each on to a nested run, names 112.
_MAX_GPUS_NAMED_PER_USER = 128

_Pid = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
_Uuid = Annotated[str, msgspec.Meta(pattern=r"\A[\w/.:-]{1,100}\Z")]


class LeaseRecord(msgspec.Struct, frozen=True, kw_only=True):
    """What a lease file holds."""

    pid: _Pid
    start_ticks: int | None = None
    uuids: tuple[_Uuid, ...]  # of GPUs or MIG instances
    inside: tuple[_Pid, ...] = ()  # the enclosing leases, when one `gpuwatch run` starts another


class HeldLease(msgspec.Struct, frozen=True):
    name: str
    uid: int
    record: LeaseRecord

    @property
    def user(self) -> str:
        return user_name(self.uid)


def lease_folder(settings: Settings) -> Path:
    """The choice depends on /run/lock's mode and not on the caller's rights, so root and every user agree."""
    if settings.leases.dir:
        return Path(settings.leases.dir)
    try:
        if Path("/run/lock").stat().st_mode & stat.S_IWOTH:
            return Path("/run/lock")
    except OSError:
        pass
    return Path("/dev/shm")


def read_leases(settings: Settings) -> tuple[Lease, ...]:
    """The leases that count as assignments now. Never raises, and never blocks."""
    try:
        names = _names_in_turns(folder := lease_folder(settings))
    except OSError:
        return ()
    leases: list[Lease] = []
    named: Counter[int] = Counter()  # by uid
    for name, uid in names[:_MAX_FILES_READ]:
        if named[uid] < _MAX_GPUS_NAMED_PER_USER and (held := _read_held(folder / name)) and _matches_its_process(held):
            named[held.uid] += len(held.record.uuids) or 1
            if named[held.uid] <= _MAX_GPUS_NAMED_PER_USER:
                leases.append(Lease(pid=held.record.pid, gpu_uuids=held.record.uuids, user=held.user))
    return tuple(sorted(leases, key=lambda lease: lease.pid))


def _names_in_turns(folder: Path) -> list[tuple[str, int]]:
    """The lease files' names and owners. Each user's newest come first, since dead leases' files may lie about."""
    files = []
    with os.scandir(folder) as entries:
        for entry in itertools.islice(entries, _MAX_ENTRIES_LISTED):
            if entry.name.startswith(PREFIX):
                with suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    files.append((-status.st_mtime, entry.name, status.st_uid))
    return round_robin(((name, uid) for _, name, uid in sorted(files)), lambda file: file[1])


def held_leases(folder: Path) -> Iterator[HeldLease]:
    return filter(None, [_read_held(path) for path in folder.iterdir() if path.name.startswith(PREFIX)])


def _read_held(path: Path) -> HeldLease | None:
    """Returns None if nobody holds the file's lock, or the file is not a lease."""
    try:
        with open_untrusted(path) as descriptor:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or not _is_locked(descriptor):
                return None
            record = msgspec.json.decode(os.read(descriptor, _MAX_FILE_BYTES), type=LeaseRecord)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return None
    return HeldLease(path.name, status.st_uid, record)


def is_abandoned(path: Path) -> bool:
    """Whether nobody holds the lock. A lease that this version cannot read may still be held. Raises OSError."""
    with open_untrusted(path) as descriptor:
        return not _is_locked(descriptor)


@contextmanager
def open_untrusted(path: Path) -> Iterator[int]:
    """Gives a descriptor. It neither follows a link nor waits on a FIFO."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _is_locked(descriptor: int) -> bool:
    # The lock is shared, so that two readers at the same moment do not mistake each other for a holder.
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _matches_its_process(held: HeldLease) -> bool:
    """Rejects a lease that names another user's process, or a process that has reused the pid.

    A pid that is gone is fine: the command keeps the lease when only `gpuwatch run` was killed.
    """
    process = procfs.read_stat(held.record.pid)
    return not process or (process.start_ticks, procfs.read_uid(held.record.pid)) == (held.record.start_ticks, held.uid)
