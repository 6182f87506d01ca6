"""Takes and releases leases, whose format collect/leases.py describes.

There is no common lock, which a suspended or hostile launcher could hold for ever. A launcher publishes its claim and
only then looks at the others'. Of two that overlap, the later one always sees the earlier, so at most one goes ahead.
"""

import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gpuwatch.collect.leases import PREFIX, HeldLease, LeaseRecord, held_leases, is_abandoned
from gpuwatch.collect.procfs import read_stat
from gpuwatch.errors import UserError

LEASE_VARIABLE = "GPUWATCH_LEASE"
# The command inherits the lease's descriptor, which must not collide with a script's `exec 3>log` or `exec 9>lock`.
_MIN_DESCRIPTOR = 100
_DRAFT_PREFIX = ".gpuwatch-draft-"
# A draft is renamed within a moment, so one this old was left by a launcher that was killed.
_MAX_DRAFT_AGE_SECONDS = 3600


class OwnLease(msgspec.Struct, frozen=True):
    """A lease of ours. It lasts until `close`, or until every process that has `descriptor` is gone."""

    path: Path
    descriptor: int

    def close(self) -> None:
        # Closing alone would keep the lock, since processes that the command left behind share the descriptor.
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        os.close(self.descriptor)
        with contextlib.suppress(OSError):
            self.path.unlink()


class LeaseFolder:
    """The leases of this machine, as one launcher sees them."""

    def __init__(self, folder: Path, enclosing: str | None = None) -> None:
        """`enclosing` is GPUWATCH_LEASE: a command may hand the GPUs of its own lease on to further runs."""
        self._folder = folder
        try:
            _make_shared_folder(folder)
            self._remove_stale_files()
            mine = [held for held in held_leases(folder) if held.uid == os.geteuid()]
        except OSError as error:
            raise self._unusable(error) from None
        outer = next((held.record for held in mine if str(held.record.pid) == enclosing), None)
        self._inside = (*outer.inside, outer.pid) if outer else ()
        self.enclosing_uuids = outer.uuids if outer else None

    def others(self) -> list[HeldLease]:
        try:
            leases = list(held_leases(self._folder))
        except OSError as error:
            raise self._unusable(error) from None
        return [held for held in leases if held.uid != os.geteuid() or held.record.pid not in self._inside]

    def claim(self, uuids: Sequence[str]) -> OwnLease | None:
        """Returns None if another launcher holds any of these GPUs, or is taking one right now."""
        ticks = process.start_ticks if (process := read_stat(os.getpid())) else None
        record = LeaseRecord(pid=os.getpid(), start_ticks=ticks, uuids=tuple(uuids), inside=self._inside)
        try:
            claim = self._publish(record)
        except OSError as error:
            raise self._unusable(error) from None
        if any(held.name != claim.path.name and set(uuids) & set(held.record.uuids) for held in self.others()):
            claim.close()
            return None
        return claim

    def _publish(self, record: LeaseRecord) -> OwnLease:
        """The file gets its public name only when it is complete and locked. No file of another user is opened."""
        name = secrets.token_hex(8)
        draft, path = self._folder / (_DRAFT_PREFIX + name), self._folder / (PREFIX + name)
        with contextlib.ExitStack() as undo:
            with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                undo.callback(draft.unlink)
                file.write(msgspec.json.encode(record))
            with draft.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.fchmod(file.fileno(), 0o644)
                draft.rename(path)
                undo.pop_all()
                return OwnLease(path, fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, _MIN_DESCRIPTOR))

    def _remove_stale_files(self) -> None:
        """Removes this user's dead leases. Other users' do no harm, and are not ours to remove."""
        for path in self._folder.iterdir():
            with contextlib.suppress(OSError):
                if not path.name.startswith((PREFIX, _DRAFT_PREFIX)) or path.lstat().st_uid != os.geteuid():
                    continue
                if path.name.startswith(_DRAFT_PREFIX):
                    is_dead = time.time() - path.lstat().st_mtime > _MAX_DRAFT_AGE_SECONDS
                else:
                    is_dead = is_abandoned(path)
                if is_dead:
                    path.unlink()

    def _unusable(self, error: OSError) -> UserError:
        return UserError(
            f"cannot keep leases in {self._folder}: {error.strerror}; it needs mode 1777, or set leases.dir"
            " to a folder that every user may write to"
        )


def _make_shared_folder(folder: Path) -> None:
    # The folder gets its final mode as it is made, since another user's launcher may be only a moment behind.
    umask = os.umask(0)
    try:
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o1777)
    finally:
        os.umask(umask)
