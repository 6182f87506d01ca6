"""Copies a data folder, whether or not its daemon is running. The copy is itself a data folder."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from gpuwatch.errors import UserError, reason_of
from gpuwatch.store import damage
from gpuwatch.store.database import connect, reading_mode
from gpuwatch.store.folder import ADDRESS_FILE, LOCK_FILE
from gpuwatch.store.sqlite import sqlite3

# A restore needs none of these: what describes the running process, drafts, SQLite's logs, whose commits are in the
# copies of their databases, and the files that were kept at an upgrade or set aside as corrupt.
_LEFT_OUT = (LOCK_FILE, ADDRESS_FILE, "*.new", "*.partial", "*.db-*", "*.bak", "*.corrupt-*")
_SUBFOLDERS = ("spool",)


def back_up(data_dir: Path, target: Path) -> dict[str, int]:
    """Makes the new folder `target` whole, or not at all. Returns the size of each entry. Raises UserError.

    Each database is copied as of one moment, without holding up the daemon's writes, and the copy is checked.
    """
    with _reported(f"cannot read the data folder {data_dir}"):
        sources = list(_sources(data_dir))
    if data_dir / "alerts.db" not in sources:
        raise UserError(f"{data_dir} has no alerts.db, so it is no agent's or hub's data folder")
    if os.path.lexists(target):
        raise UserError(f"{target} exists already; name a new folder")
    with _reported(f"cannot write to {target.parent}"):
        draft = Path(tempfile.mkdtemp(prefix=f"{target.name}.", suffix=".partial", dir=target.parent))
    try:
        sizes: dict[str, int] = {}
        for source in sources:
            name = source.relative_to(data_dir)
            with _reported(f"cannot copy {source} to {target}"):
                sizes[name.parts[0]] = sizes.get(name.parts[0], 0) + _copy(source, draft / name)
        with _reported(f"cannot write to {target}"):
            _finish(draft, owner=data_dir.stat())
            draft.rename(target)
            with suppress(OSError):  # a drop folder may be written but not read
                _sync(target.parent)
        return sizes
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _sources(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_file() and not any(map(path.match, _LEFT_OUT)):
            yield path
        elif path.name in _SUBFOLDERS and not path.is_symlink():
            yield from _sources(path)


def _copy(source: Path, copy: Path) -> int:
    copy.parent.mkdir(mode=0o700, exist_ok=True)
    if source.is_symlink():  # as for a token that is kept elsewhere; root must not copy what it points to
        copy.symlink_to(source.readlink())
        return 0
    try:
        file = os.fdopen(os.open(source, os.O_RDONLY | os.O_NOFOLLOW), "rb")
    except FileNotFoundError:
        return 0  # the hub has acknowledged this spool record meanwhile
    with file:
        mode = os.fstat(file.fileno()).st_mode & 0o777
        if source.suffix != ".db":
            copy.write_bytes(file.read())
    if source.suffix == ".db":
        _copy_database(source, copy)
    _sync(copy)
    copy.chmod(mode)
    return copy.stat().st_size


def _copy_database(source: Path, copy: Path) -> None:
    modified, mode = source.stat().st_mtime_ns, reading_mode(source)
    copy.touch(0o600)
    with closing(connect(source, mode)) as db, closing(connect(copy)) as copied:
        copied.execute("pragma journal_mode = off")  # an unfinished copy is deleted anyway
        # The backup would wait for a lock without end, so the lock is taken first, which times out.
        db.execute("begin")
        db.execute("select count(*) from sqlite_master").fetchall()
        db.conn.backup(copied.conn)
    if "immutable" in mode and source.stat().st_mtime_ns != modified:
        raise UserError(f"a daemon started on {source.parent} during the backup; run it again")
    with closing(connect(copy, "ro&immutable=1")) as copied:
        damage.check_pages(copied)


def _finish(draft: Path, owner: os.stat_result) -> None:
    """Root's copy keeps the data folder's owner, since the daemon could not read it otherwise."""
    for path in [*draft.rglob("*"), draft]:
        if path.is_dir() and not path.is_symlink():
            _sync(path)
        if os.geteuid() == 0:
            with suppress(PermissionError):  # NFS may map root to another user
                os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _reported(failure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
        cause = f"it is corrupt ({error})" if damage.is_corruption(error) else reason_of(error)
        raise UserError(f"{failure}: {cause}. No backup was made") from None
