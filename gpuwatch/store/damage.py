"""Tells a damaged SQLite file from one that is only old, new or on a full disk."""

import struct
from contextlib import closing
from pathlib import Path

import msgspec

from gpuwatch.store.sqlite import Connection, Migrations, sqlite3

_CORRUPTION_MESSAGES = ("malformed", "not a database", "unsupported file format")
# Damage that SQLite's parser accepts shows as one of these once the migrations' table is read.
_UNREADABLE_MIGRATIONS_MESSAGES = ("no such column", "Could not decode", "too big")
_WRITE_VERSION_OFFSET, _MAX_WRITE_VERSION = 18, 2
_WAL_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24
_WAL_MAGIC = b"\x37\x7f\x06"

# A table, an index or a trigger, and one thing that is true of it.
_SchemaFact = tuple[object, ...]
_FACTS = (
    'select m.name, c.cid, c.name, lower(c.type), c."notnull", c.pk from sqlite_master m, pragma_table_info(m.name) c'
    " where m.type = 'table'",
    'select i.name, m.name, i."unique", i.partial, c.seqno, c.name'
    " from sqlite_master m, pragma_index_list(m.name) i, pragma_index_info(i.name) c where m.type = 'table'",
    # A trigger is compared letter by letter, so a release that changes one must give it a new name.
    "select name, sql from sqlite_master where type = 'trigger'",
)


class Damaged(sqlite3.DatabaseError):
    """Damage that SQLite itself does not report as an error."""


def is_corruption(error: BaseException) -> bool:
    if isinstance(error, UnicodeDecodeError):  # SQLite's message quotes the damaged schema, and Python cannot decode it
        return error.object.startswith(b"malformed database schema")
    is_named = any(sign in str(error) for sign in _CORRUPTION_MESSAGES) and "JSON" not in str(error)
    return isinstance(error, Damaged) or (isinstance(error, sqlite3.DatabaseError) and is_named)


def is_bad_value(error: BaseException) -> bool:
    """Whether a stored text is not UTF-8, or not the JSON that it should be."""
    is_named = str(error).startswith(("Could not decode to UTF-8", "malformed JSON"))
    return is_named or isinstance(error, msgspec.DecodeError | UnicodeDecodeError)


def check_header(header: bytes) -> None:
    """SQLite takes a file with an unknown write version for a read-only one."""
    if len(header) > _WRITE_VERSION_OFFSET and header[_WRITE_VERSION_OFFSET] > _MAX_WRITE_VERSION:
        raise Damaged("its header is not SQLite's")


def migration_names(migrations: Migrations) -> list[str]:
    with closing(Connection(memory=True, execute_plugins=False)) as empty:
        return [migration.name for migration in migrations.pending(empty)]


def applied_migrations(db: Connection, migrations: Migrations) -> list[str]:
    """Raises Damaged unless they are this release's, an older one's or a newer one's. Releases only append to them."""
    try:
        applied = [migration.name for migration in migrations.applied(db)]
    except (sqlite3.DatabaseError, KeyError, MemoryError, UnicodeDecodeError) as error:
        if isinstance(error, sqlite3.Error) and not any(sign in str(error) for sign in _UNREADABLE_MIGRATIONS_MESSAGES):
            raise
        raise Damaged(f"its list of migrations cannot be read: {error}") from None
    if any(name != known for name, known in zip(applied, migration_names(migrations), strict=False)):
        raise Damaged("it lists a migration that no release has")
    if not applied and set(db.table_names()) - {migrations.migrations_table}:
        raise Damaged("it has tables and lists no migration")
    return applied


def check_schema(db: Connection, migrations: Migrations, version: int, additions: str) -> None:
    """Raises Damaged if the file lacks a table, column or index that its first `version` migrations make.

    It may have more, such as a newer release's additions or an admin's index, and it may lack a whole addition.
    """
    found = _facts(db)
    with closing(Connection(memory=True, execute_plugins=False)) as model:
        later = migration_names(migrations)[version:]
        migrations.apply(model, stop_before=later)
        model.execute(f"drop table {migrations.migrations_table}")  # its layout is up to sqlite-utils
        required = _facts(model)
        if not later:
            model.conn.executescript(additions)
            present = {fact[0] for fact in found}
            required |= {fact for fact in _facts(model) if fact[0] in present}
    if missing := required - found:
        raise Damaged(f"the definition of {min(str(fact[0]) for fact in missing)} has changed")


def check_pages(db: Connection) -> None:
    """Reads the whole file, and compares each index with its table. Raises Damaged, or SQLite's own error."""
    try:
        (result,) = db.conn.execute("select cast(integrity_check as blob) from pragma_integrity_check(1)").fetchone()
    except (sqlite3.DataError, MemoryError):
        raise Damaged("a row has an impossible length") from None
    if result != b"ok":
        raise Damaged(result.decode(errors="replace").splitlines()[-1])


def has_lost_commits(wal: Path, page_size: int, valid_frames: int) -> bool:
    """Whether a crash's write-ahead log holds commits after the frames that SQLite accepted.

    SQLite stops at the first bad checksum and says nothing, since a crash can cut the last transaction short. A
    transaction that another one follows was complete. The layout is in https://sqlite.org/fileformat.html#walformat.
    """
    with wal.open("rb") as file:
        header, size = file.read(_WAL_HEADER_BYTES + _FRAME_HEADER_BYTES), wal.stat().st_size
        if len(header) < _WAL_HEADER_BYTES + _FRAME_HEADER_BYTES:
            return False
        salt, first_salt = header[16:24], header[40:48]
        # A restart of the log changes both halves of the salt, so a header that agrees with the first frame in only
        # one, or is no log's header at all, is damaged itself.
        if salt[:4] == first_salt[:4] or salt[4:] == first_salt[4:] or not header.startswith(_WAL_MAGIC):
            salt = first_salt
        frame_size, is_after_commit = _FRAME_HEADER_BYTES + page_size, False
        for offset in range(_WAL_HEADER_BYTES + valid_frames * frame_size, size - frame_size + 1, frame_size):
            file.seek(offset)
            _, pages_at_commit, frame_salt = struct.unpack(">II8s", file.read(16))
            if frame_salt == salt:  # a frame with another salt is from before the last checkpoint
                if is_after_commit:
                    return True
                is_after_commit = pages_at_commit > 0
    return False


def _facts(db: Connection) -> set[_SchemaFact]:
    db.conn.text_factory = bytes  # a damaged name may not be UTF-8
    try:
        rows = [row for sql in _FACTS for row in db.conn.execute(sql)]
    finally:
        db.conn.text_factory = str
    return {(row[0].decode(errors="replace"), *row[1:]) for row in rows}
