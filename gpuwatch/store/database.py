"""An SQLite file that threads can share, and that outlasts upgrades, corruption and a full disk.

    migrations = Migrations("things")

    @migrations()
    def create_things(db: Connection) -> None: ...

    database = Database(data_dir / "things.db", migrations)
    with database.transaction() as db:
        db.execute("insert into things values (?)", [1])
    with database.reading() as db:
        rows = db.execute("select * from things").fetchall()

Both blocks raise StorageError when the file fails them, and try afresh the next time.
"""

import errno
import itertools
import logging
import os
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from gpuwatch.errors import UserError, reason_of
from gpuwatch.store.folder import is_on_network
from gpuwatch.store.sqlite import Connection, Migrations, sqlite3

__all__ = ["Connection", "Database", "Migrations", "StorageError", "decode_bodies"]

log = logging.getLogger(__name__)
T = TypeVar("T")

# Only an outside tool can hold a lock against us. Waiting longer would hold up sampling and shutdown.
_BUSY_TIMEOUT_SECONDS = 2
# The write-ahead log is checkpointed at this size. A page that changed many times meanwhile is written there once.
_MAX_WAL_BYTES = 24 << 20
_JOURNAL_SUFFIXES = ("-wal", "-shm", "-journal")
_CORRUPTION_MESSAGES = ("malformed", "not a database", "unsupported file format")


class StorageError(Exception):
    """The disk is full or failing, or the file was corrupt. Nothing of the transaction was kept."""


class Database:
    def __init__(
        self, path: Path, migrations: Migrations, *, additions: str = "", durable: bool = False, page_size: int = 4096
    ) -> None:
        """With `durable`, a commit outlasts a power cut, and not only a crash. `page_size` is for a new file.

        `additions` is a script of `create table if not exists`, for tables that older releases can ignore. They refuse
        a file with a migration that they do not know, so a migration would make a rollback lose data.

        Raises UserError for a newer release's file. On a full disk it opens later, when it can.
        """
        self.path = path
        self.on_network = is_on_network(path.parent)
        self.set_aside: list[Path] = []  # the corrupt files that were replaced by empty ones
        self.losses = 0  # rises when written rows are gone again: at a rollback, and when the file is set aside
        self._migrations = migrations
        self._additions = additions
        self._durable = durable
        self._page_size = page_size
        self._write_lock = threading.RLock()
        # Without WAL a reader would lock the writer out anyway, so they share one connection.
        self._read_lock = self._write_lock if self.on_network else threading.RLock()
        self._writer: Connection | None = None
        self._reader: Connection | None = None
        self._writing_thread: int | None = None
        self._backed_up: int | None = None
        self._closed = False
        try:
            self._open()
        except (sqlite3.Error, OSError) as error:
            if isinstance(error, PermissionError) or "readonly" in str(error):
                raise UserError(f"cannot write to {path}: {reason_of(error)}") from None
            log.warning("%s cannot be opened yet: %s", path, reason_of(error))

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Commits at the end, or keeps nothing. Blocks may nest."""
        if self._writer and self._writing_thread == threading.get_ident():
            with self._writer.atomic():
                yield self._writer
            return
        with self._failures_handled(), self._write_lock:
            writer = self._opened()
            self._writing_thread = threading.get_ident()
            try:
                with writer.atomic():
                    yield writer
            except BaseException:
                self.losses += 1
                raise
            finally:
                self._writing_thread = None

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """One consistent view, which does not hold up writers. Fetch the rows, and start no transaction, inside it."""
        if not self._writer:
            with self._failures_handled(), self._write_lock:
                if unwritable := self._open_for_reading():
                    with closing(unwritable):
                        yield unwritable
                    return
        if self.on_network or self._writing_thread == threading.get_ident():
            with self.transaction() as db:
                yield db
            return
        with self._failures_handled(), self._read_lock:
            if not self._reader:
                raise StorageError(f"{self.path.name} is closed")
            with self._reader.atomic():
                yield self._reader

    def size(self) -> int:
        """Bytes on disk, the log included."""
        total = 0
        for suffix in ("", *_JOURNAL_SUFFIXES):
            with suppress(OSError):
                total += Path(f"{self.path}{suffix}").stat().st_size
        return total

    def close(self) -> None:
        self._closed = True
        if reader := self._reader:
            # A long query must not hold up shutdown.
            with suppress(sqlite3.ProgrammingError):
                reader.conn.interrupt()
        self._disconnect()

    def _disconnect(self) -> None:
        with self._write_lock, self._read_lock:
            for db in filter(None, (self._reader, self._writer)):
                db.close()
            self._reader = self._writer = None

    @contextmanager
    def _failures_handled(self) -> Iterator[None]:
        replaced = len(self.set_aside)
        try:
            yield
        except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
            raise
        except (sqlite3.DatabaseError, OSError) as error:
            with self._write_lock:
                # Another thread may have met the same damage first.
                if _is_corruption(error) and replaced == len(self.set_aside):
                    try:
                        self._set_aside_corrupt(error)
                    except OSError as failure:
                        log.error("%s is corrupt, and cannot be set aside: %s", self.path, reason_of(failure))
            raise StorageError(f"{self.path.name}: {reason_of(error)}") from error

    def _opened(self) -> Connection:
        if self._closed:
            raise StorageError(f"{self.path.name} is closed")
        try:
            return self._writer or self._open()
        except UserError as error:
            raise StorageError(str(error)) from None

    def _open_for_reading(self) -> Connection | None:
        """None once the file is open as usual. Otherwise a connection that is good while nothing else writes.

        On a full disk SQLite cannot make its log's index, and so will not even read. But a file that was closed
        cleanly needs no log, and a daemon that starts there must still know its alerts, silences and history.
        """
        try:
            self._opened()
        except (sqlite3.OperationalError, OSError):
            logs = [Path(f"{self.path}{suffix}") for suffix in ("-wal", "-journal")]
            if any(part.exists() and part.stat().st_size for part in logs):
                raise
            db = self._connect("ro&immutable=1")
            if self._migrations.pending(db):
                db.close()
                raise
            return db
        return None

    def _open(self) -> Connection:
        try:
            return self._open_and_migrate()
        except sqlite3.DatabaseError as error:
            if not _is_corruption(error):
                raise
            self._set_aside_corrupt(error)
            return self._open_and_migrate()

    def _open_and_migrate(self) -> Connection:
        # SQLite gives the log and the journal the mode of the file.
        os.close(os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
        applied = self._applied_migrations()
        writer = self._connect()
        try:
            if not applied:
                writer.execute(f"pragma page_size = {self._page_size}")
                writer.execute("pragma auto_vacuum = incremental")
            writer.execute(f"pragma journal_mode = {'truncate' if self.on_network else 'wal'}")
            writer.execute(f"pragma synchronous = {'full' if self._durable or self.on_network else 'normal'}")
            writer.execute(f"pragma journal_size_limit = {_MAX_WAL_BYTES}")
            writer.execute(f"pragma wal_autocheckpoint = {_MAX_WAL_BYTES // self._page_size}")
            if applied and self._migrations.pending(writer):
                self._back_up(writer, version=len(applied))
            self._migrations.apply(writer)
            writer.conn.executescript(self._additions)
            self._reader = None if self.on_network else self._connect()
        except BaseException:
            writer.close()
            raise
        self._writer = writer
        return writer

    def _applied_migrations(self) -> set[str]:
        """Looks without writing, so that a newer release's file stays exactly as it was."""
        has_log = any(Path(f"{self.path}{suffix}").exists() for suffix in ("-wal", "-journal"))
        # A crash's log must be read; after a crash in rollback mode it must even be played back.
        needs_playback = Path(f"{self.path}-journal").exists()
        mode = "rw" if needs_playback else "ro" if has_log else "ro&immutable=1"
        with closing(self._connect(mode)) as db:
            applied = {migration.name for migration in self._migrations.applied(db)}
        with closing(Connection(memory=True, execute_plugins=False)) as empty:
            known = {migration.name for migration in self._migrations.pending(empty)}
        if applied - known:
            raise UserError(
                f"{self.path} was written by a newer release of gpuwatch; "
                f"upgrade, or put its backup {self._backup_path(len(known)).name} in its place"
            )
        return applied

    def _connect(self, mode: str = "rw") -> Connection:
        address = f"{self.path.absolute().as_uri()}?mode={mode}"
        connection = sqlite3.connect(address, uri=True, timeout=_BUSY_TIMEOUT_SECONDS, check_same_thread=False)
        # Large sorts must not depend on a temporary folder, which a container may lack.
        connection.execute("pragma temp_store = memory")
        return Connection(connection, execute_plugins=False)

    def _backup_path(self, version: int) -> Path:
        return self.path.with_name(f"{self.path.name}.v{version}.bak")

    def _back_up(self, db: Connection, version: int) -> None:
        """Opening is tried again at every use, so this must not copy a large file again and again."""
        if self._backed_up == version:
            return
        partial = self.path.with_name(f"{self.path.name}.bak.partial")
        try:
            partial.unlink(missing_ok=True)
            if shutil.disk_usage(self.path).free < self.size():
                raise OSError(errno.ENOSPC, "there is no room for a backup before it is upgraded")
            partial.touch(0o600)
            with closing(sqlite3.connect(partial)) as copy:
                db.conn.backup(copy)
            partial.replace(self._backup_path(version))
        finally:
            partial.unlink(missing_ok=True)
        self._backed_up = version
        log.warning("upgrading %s; the old one is kept as %s", self.path, self._backup_path(version).name)

    def _set_aside_corrupt(self, error: Exception) -> None:
        stem = f"{self.path}.corrupt-{time.strftime('%Y%m%dT%H%M%S')}"
        names = (Path(f"{stem}-{count}" if count else stem) for count in itertools.count())
        target = next(name for name in names if not name.exists())
        with self._read_lock:
            # Moved before closing, since closing would play the log into the damaged file and delete it.
            for suffix in (*_JOURNAL_SUFFIXES, ""):
                if (part := Path(f"{self.path}{suffix}")).exists():
                    part.rename(f"{target}{suffix}")
            self._disconnect()
        self.set_aside.append(target)
        self.losses += 1
        log.error("%s is corrupt (%s): it is kept as %s, and a new one is started", self.path, error, target.name)


def decode_bodies(file_name: str, kind: type[T], bodies: Iterable[bytes]) -> Iterator[T]:
    """Decodes structs that were stored as JSON. A damaged one is logged and skipped, so that it costs no others."""
    for body in bodies:
        try:
            yield msgspec.json.decode(body, type=kind)
        except (msgspec.DecodeError, TypeError, UnicodeDecodeError) as error:
            log.warning("%s: passing over one %s that cannot be read: %s", file_name, kind.__name__, error)


def _is_corruption(error: Exception) -> bool:
    return any(sign in str(error) and "JSON" not in str(error) for sign in _CORRUPTION_MESSAGES)
