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
import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from gpuwatch.disk_thread import DiskThread
from gpuwatch.errors import StorageError, UserError, reason_of
from gpuwatch.store import damage
from gpuwatch.store.folder import is_on_network, set_aside_name
from gpuwatch.store.sqlite import Connection, Migrations, sqlite3

__all__ = ["Connection", "Database", "Migrations", "decode_bodies"]

log = logging.getLogger(__name__)
T = TypeVar("T")

# Only an outside tool can hold a lock against us. Waiting longer would hold up sampling and shutdown.
_BUSY_TIMEOUT_SECONDS = 2
# The write-ahead log is checkpointed at this size. A page that changed many times meanwhile is written there once.
_MAX_WAL_BYTES = 24 << 20
# A temporary table or a sort stays in memory up to this size, so all but the longest reports work on a full disk.
_TEMPORARY_CACHE_KIB = 16 << 10
_JOURNAL_SUFFIXES = ("-wal", "-shm", "-journal")
# A file up to this size is checked whole at the start, in about a second. Damage in a larger one is met as it is read.
_MAX_VERIFIED_BYTES = 64 << 20
_HEADER_BYTES = 100


class Database:
    def __init__(
        self,
        path: Path,
        migrations: Migrations,
        *,
        additions: str = "",
        durable: bool = False,
        page_size: int = 4096,
        repair_json: Callable[[Connection], None] = lambda _: None,
    ) -> None:
        """With `durable`, a commit outlasts a power cut, and not only a crash. `page_size` is for a new file.

        `additions` is a script of `create table if not exists`, for tables that older releases can ignore. They refuse
        a file with a migration that they do not know, so a migration would make a rollback lose data.

        `repair_json` is run after a block has met stored JSON that it could not decode, so that the next try works.

        Raises UserError for a newer release's file. On a full disk it opens later, when it can.
        """
        self.path = path
        self.on_network = is_on_network(path.parent)
        self.set_aside: list[Path] = []  # the corrupt files that were replaced by empty ones
        self.losses = 0  # rises when written rows are gone again: at a rollback, and when the file is set aside
        self._migrations = migrations
        self._additions = additions
        self._repair_json = repair_json
        self._durable = durable
        self._page_size = page_size
        self._write_lock = threading.RLock()
        # Without WAL a reader would lock the writer out anyway, so they share one connection.
        self._read_lock = self._write_lock if self.on_network else threading.RLock()
        self._writer: Connection | None = None
        self._reader: Connection | None = None
        self._readers_apart: set[Connection] = set()
        self._writing_thread: int | None = None
        self._backed_up: int | None = None
        self._closed = False
        try:
            self._open()
        except (sqlite3.Error, OSError) as error:
            if isinstance(error, PermissionError) or "readonly" in str(error):
                raise UserError(f"cannot write to {path}: {reason_of(error)}") from None
            log.warning("%s cannot be opened yet: %s", path, reason_of(error))
        self.thread = DiskThread(path.name)  # for callers that must not wait for a hung disk

    def commit(self, work: Callable[[Connection], T]) -> T:
        """Runs `work` in a transaction on `thread`. If this raises Overdue, `work` may still be running."""

        def run() -> T:
            with self.transaction() as db:
                return work(db)

        return self.thread.call(run)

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

    @contextmanager
    def reading_apart(self) -> Iterator[Connection]:
        """As `reading`, on a new connection, so that a long query holds up no other.

        After the block, the connection has only the temporary tables that were made in it. The caller closes it.
        Large ones spill to nameless files in the data folder, since a container may have no other to write to.
        """
        with self._failures_handled(), ExitStack() as locks:
            mode = "ro"
            if self.on_network or not self._writer:
                locks.enter_context(self._write_lock)
                if unwritable := self._open_for_reading():
                    unwritable.close()
                    mode = "ro&immutable=1"
            connection = sqlite3.connect(":memory:", uri=True, timeout=_BUSY_TIMEOUT_SECONDS, check_same_thread=False)
            connection.text_factory = lambda text: text.decode(errors="replace")  # a stored name may be damaged
            db = Connection(connection, execute_plugins=False)
            self._readers_apart.add(db)
            try:
                # The setting is the whole process's, and a daemon has one data folder.
                with suppress(sqlite3.OperationalError):  # the folder cannot be written
                    if not db.execute("pragma temp_store_directory").fetchone():
                        db.execute(f"pragma temp_store_directory = {db.quote(str(self.path.parent.absolute()))}")
                db.execute(f"pragma temp.cache_size = -{_TEMPORARY_CACHE_KIB}")
                db.execute(f"pragma cache_size = -{_TEMPORARY_CACHE_KIB}")  # sorts take their limit from this one
                db.execute("attach ? as file", [f"{self.path.absolute().as_uri()}?mode={mode}"])
                with db.atomic():
                    yield db
                db.execute("detach file")
            except BaseException:
                db.close()
                raise
            finally:
                self._readers_apart.discard(db)

    def verify(self) -> None:
        """Sets the file aside if any page or index is damaged, which could otherwise give wrong answers unnoticed."""
        if self._writer and self.size() <= _MAX_VERIFIED_BYTES:
            with suppress(StorageError), self.reading() as db:
                damage.check_pages(db)
                db.execute("pragma shrink_memory")

    def release_cache(self) -> None:
        """The writer's page cache grows to 2 MB, though a node seldom reads a page again after a minute."""
        with self._write_lock, suppress(sqlite3.Error):
            if self._writer:
                self._writer.execute("pragma shrink_memory")

    def size(self) -> int:
        """Bytes on disk, the log included."""
        total = 0
        for suffix in ("", *_JOURNAL_SUFFIXES):
            with suppress(OSError):
                total += Path(f"{self.path}{suffix}").stat().st_size
        return total

    def close(self) -> None:
        self._closed = True
        self.thread.stop()
        for reader in filter(None, (self._reader, *self._readers_apart.copy())):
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
        except (sqlite3.DatabaseError, OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
            with self._write_lock:
                if replaced == len(self.set_aside):  # another thread may have met the same damage first
                    self._recover_from(error)
            raise StorageError(f"{self.path.name}: {reason_of(error)}") from error

    def _recover_from(self, error: Exception) -> None:
        """Damage to the file's structure costs the file. Damage to one value, which SQLite cannot see, does not."""
        if damage.is_corruption(error):
            try:
                self._set_aside_corrupt(error)
            except OSError as failure:
                log.error("%s is corrupt, and cannot be set aside: %s", self.path, reason_of(failure))
        elif self._writer and damage.is_bad_value(error):
            log.warning("%s has a damaged value: %s", self.path, error)
            # Lenient decoding is slower, so it starts only now.
            for db in filter(None, (self._reader, self._writer)):
                db.conn.text_factory = lambda text: text.decode(errors="replace")
            with suppress(sqlite3.DatabaseError), self._writer.atomic():
                self._repair_json(self._writer)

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
            db = connect(self.path, "ro&immutable=1")
            if self._migrations.pending(db):
                db.close()
                raise
            return db
        return None

    def _open(self) -> Connection:
        try:
            return self._open_and_migrate()
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if not damage.is_corruption(error):
                raise
            self._set_aside_corrupt(error)
            return self._open_and_migrate()

    def _open_and_migrate(self) -> Connection:
        # SQLite gives the log and the journal the mode of the file.
        with os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb") as file:
            damage.check_header(file.read(_HEADER_BYTES))
        applied = self._applied_migrations()
        writer = connect(self.path)
        try:
            self._keep_damaged_log(writer)
            if not applied:
                writer.execute(f"pragma page_size = {self._page_size}")
                writer.execute("pragma auto_vacuum = incremental")
            writer.execute(f"pragma journal_mode = {'truncate' if self.on_network else 'wal'}")
            writer.execute(f"pragma synchronous = {'full' if self._durable or self.on_network else 'normal'}")
            writer.execute(f"pragma journal_size_limit = {_MAX_WAL_BYTES}")
            writer.execute(f"pragma wal_autocheckpoint = {_MAX_WAL_BYTES // self._page_size}")
            if self._migrations.pending(writer):
                if applied:
                    self._back_up(writer, version=len(applied))
                self._migrations.apply(writer)
            writer.conn.executescript(self._additions)
            self._reader = None if self.on_network else connect(self.path)
        except BaseException:
            writer.close()
            raise
        self._writer = writer
        return writer

    def _applied_migrations(self) -> list[str]:
        """Looks without writing, so that a newer release's file and a damaged one stay exactly as they were."""
        known = damage.migration_names(self._migrations)
        with closing(connect(self.path, reading_mode(self.path))) as db:
            applied = damage.applied_migrations(db, self._migrations)
            if len(applied) > len(known):
                raise UserError(
                    f"{self.path} was written by a newer release of gpuwatch; "
                    f"upgrade, or put its backup {self._backup_path(len(known)).name} in its place"
                )
            damage.check_schema(db, self._migrations, len(applied), self._additions)
        return applied

    def _keep_damaged_log(self, writer: Connection) -> None:
        """The database is whole without the commits that a damaged log has lost, so only the log is set aside."""
        wal = Path(f"{self.path}-wal")
        with suppress(OSError, sqlite3.OperationalError):  # there is no log, or no room
            if not wal.stat().st_size:
                return
            _, valid_frames, _ = writer.execute("pragma wal_checkpoint(passive)").fetchone()
            (page_size,) = writer.execute("pragma page_size").fetchone()
            if valid_frames >= 0 and damage.has_lost_commits(wal, page_size, valid_frames):
                kept = Path(shutil.copy(wal, set_aside_name(wal)))
                writer.execute("pragma wal_checkpoint(truncate)")
                log.error("%s is corrupt, so the latest changes are lost: it is kept as %s", wal, kept.name)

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
        target = set_aside_name(self.path)
        with self._read_lock:
            # Moved before closing, since closing would play the log into the damaged file and delete it.
            for suffix in (*_JOURNAL_SUFFIXES, ""):
                if (part := Path(f"{self.path}{suffix}")).exists():
                    part.rename(f"{target}{suffix}")
            self._disconnect()
        self.set_aside.append(target)
        self.losses += 1
        log.error("%s is corrupt (%s): it is kept as %s, and a new one is started", self.path, error, target.name)


def connect(path: Path, mode: str = "rw") -> Connection:
    address = f"{path.absolute().as_uri()}?mode={mode}"
    connection = sqlite3.connect(address, uri=True, timeout=_BUSY_TIMEOUT_SECONDS, check_same_thread=False)
    # Large sorts must not depend on a temporary folder, which a container may lack.
    connection.execute("pragma temp_store = memory")
    return Connection(connection, execute_plugins=False)


def reading_mode(path: Path) -> str:
    """The mode for `connect` that sees every commit and writes least. A file that was closed cleanly needs no locks."""
    if Path(f"{path}-journal").exists():  # after a crash, a rollback journal must be played back
        return "rw"
    return "ro" if Path(f"{path}-wal").exists() else "ro&immutable=1"


def decode_bodies(file_name: str, kind: type[T], bodies: Iterable[bytes]) -> Iterator[T]:
    """Decodes structs that were stored as JSON. A damaged one is logged and skipped, so that it costs no others."""
    for body in bodies:
        try:
            yield msgspec.json.decode(body, type=kind)
        except (msgspec.DecodeError, TypeError, UnicodeDecodeError) as error:
            log.warning("%s: passing over one %s that cannot be read: %s", file_name, kind.__name__, error)
