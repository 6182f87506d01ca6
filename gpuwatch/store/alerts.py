"""alerts.db: alert records, silences, messages, announcements and mailboxes. The records' table is `cases`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from gpuwatch.alerts.mailbox import Mailbox
from gpuwatch.alerts.messages import Announcement, Message, to_json
from gpuwatch.alerts.record import AlertRecord
from gpuwatch.alerts.search import Search, searchable_text
from gpuwatch.alerts.silences import Silence
from gpuwatch.alerts.store import Saved
from gpuwatch.alerts.unsaved import Stored
from gpuwatch.errors import StorageError
from gpuwatch.store import retention_clock
from gpuwatch.store.database import Connection, Database, Migrations, decode_bodies
from gpuwatch.text import printable

T = TypeVar("T")
Row = tuple[Any, ...]

_ROWS_AT_ONCE = 500
# An announcement's key must outlast whatever might ask for it again, however short the retention.
_MIN_ANNOUNCEMENT_RETENTION_SECONDS = 400 * 86400
_LATEST_MESSAGES = "select rowid from messages order by rowid desc limit ?"
_ADDITIONS = f"""
create table if not exists mailboxes (id text primary key, empty integer, body blob not null);
{retention_clock.CREATE_MARKS}
"""
_OLDEST_ROW = "select min(time) from ({})".format(
    " union ".join(f"select min(time) time from {table}" for table in ("cases", "silences", "messages"))
)

migrations = Migrations("alerts")


@migrations()
def create_tables(db: Connection) -> None:
    # `body` is the whole record as JSON. The other columns only serve to find it.
    db.execute(
        "create table cases (id text primary key, open integer not null, resolved integer not null,"
        " time real not null, started_at real not null, words text not null, body blob not null)"
    )
    db.execute("create index cases_open on cases (id) where open")
    db.execute("create index cases_past on cases (time desc, id) where resolved")
    for table in ("silences", "messages", "announcements"):
        db.execute(f"create table {table} (id text primary key, time real not null, body blob not null)")
        db.execute(f"create index {table}_time on {table} (time)")


def row_of(record: Stored) -> tuple[str, Row]:
    """The table and the row. An alert record must be turned into one while nothing else is changing it."""
    body = to_json(record)
    if isinstance(record, AlertRecord):
        alert = record.alert
        at_risk = [bystander.job.id.lower() for bystander in alert.at_risk if bystander.job]
        words = printable(" ".join([searchable_text(alert), *at_risk]))
        times = [time if math.isfinite(time) else 0 for time in (alert.time, alert.started_at)]
        return "cases", (alert.id, record.is_open, alert.state == "resolved", *times, words, body)
    if isinstance(record, Silence):
        return "silences", (record.id, record.ended_at or record.expires_at, body)
    if isinstance(record, Message):
        return "messages", (record.id, record.time, body)
    if isinstance(record, Mailbox):
        return "mailboxes", (printable(record.user), record.is_empty, body)
    return "announcements", (record.key, record.time, body)


class AlertDatabase:
    """Every method may raise StorageError. Those on an alert's way to its receivers also do if the disk hangs."""

    def __init__(self, data_dir: Path) -> None:
        self.database = Database(data_dir / "alerts.db", migrations, additions=_ADDITIONS, durable=True)

    def load(self, max_messages: int) -> Saved:
        """Each receiver's last sent message is among the messages, however many failed attempts came after it."""
        status, receiver = _field("status"), _field("destination")
        last_sent = f"select max(rowid) from messages where {status} = 'sent' group by {receiver}"
        messages = f"messages where rowid in ({_LATEST_MESSAGES}) or rowid in ({last_sent}) order by rowid"
        return Saved(
            self._select(AlertRecord, "cases where open"),
            self._select(Silence, "silences"),
            self._select(Message, messages, [max_messages]),
            self._select(Announcement, "announcements"),
            self._select(Mailbox, "mailboxes where not empty") if self._has_mailboxes() else [],
        )

    def write(self, rows: Iterable[tuple[str, Row]]) -> None:
        """`rows` is read on another thread, which goes on reading it after this has raised Overdue."""

        def insert(db: Connection) -> None:
            for table, row in rows:
                # Messages are ordered by rowid, which replacing one would change.
                in_place = " on conflict (id) do update set body = excluded.body" if table == "messages" else ""
                db.execute(f"insert or replace into {table} values ({_marks(row)}){in_place}", row)

        self.database.commit(insert)

    def records(self, ids: Sequence[str]) -> dict[str, AlertRecord]:
        chunks = (ids[start : start + _ROWS_AT_ONCE] for start in range(0, len(ids), _ROWS_AT_ONCE))
        found = (self._select(AlertRecord, f"cases where id in ({_marks(chunk)})", chunk) for chunk in chunks)
        if not ids:
            return {}
        return self.database.thread.call(lambda: {one.alert.id: one for records in found for one in records})

    def past(self, search: Search, latest: float) -> Iterator[AlertRecord]:
        """Resolved records that the search may find, from `latest` backwards. The caller makes sure of each."""
        self.database.thread.raise_if_hung()  # a search may rightly take longer than the deadline, so it has none
        words = [printable(word) for word in search.required_words]
        sql = (
            "select time, id, body from cases where resolved and time between ? and ? and (time < ? or id > ?)"
            f" and started_at <= ?{' and instr(words, ?)' * len(words)} order by time desc, id limit {_ROWS_AT_ONCE}"
        )
        last_id = ""
        while True:
            rows = self._rows(sql, [search.since, latest, latest, last_id, search.until, *words])
            yield from decode_bodies("alerts.db", AlertRecord, (body for _, _, body in rows))
            if len(rows) < _ROWS_AT_ONCE:
                return
            latest, last_id, _ = rows[-1]

    def prune(self, now: float, retention: float, max_messages: int) -> float:
        """Returns the time that retention counted back from, which lags `now` after a jump of the clock."""
        return self.database.commit(lambda db: _prune(db, now, retention, max_messages))

    def close(self) -> None:
        with suppress(StorageError):
            self.database.thread.call(self.database.close)

    def _has_mailboxes(self) -> bool:
        """Release 0.1.0's file lacks the table, which cannot be added on a full disk."""
        return bool(self._rows("select 1 from sqlite_master where name = 'mailboxes'", ()))

    def _select(self, kind: type[T], source: str, values: Sequence[object] = ()) -> list[T]:
        return list(
            decode_bodies("alerts.db", kind, (body for (body,) in self._rows(f"select body from {source}", values)))
        )

    def _rows(self, sql: str, values: Sequence[object]) -> list[Row]:
        with self.database.reading() as db:
            return db.execute(sql, list(values)).fetchall()


def _prune(db: Connection, now: float, retention: float, max_messages: int) -> float:
    now = min(now, retention_clock.advance(db, now, retention, _OLDEST_ROW))
    db.execute("delete from cases where resolved and not open and time < ?", [now - retention])
    db.execute("delete from silences where time < ?", [now - retention])
    db.execute("delete from messages where time < ?", [now - retention])
    # A receiver that is down for weeks would leave an attempt a minute.
    failed = f"{_field('error')} is not null and rowid not in ({_LATEST_MESSAGES})"
    db.execute(f"delete from messages where {failed}", [max_messages])
    announcement_retention = max(retention, _MIN_ANNOUNCEMENT_RETENTION_SECONDS)
    db.execute("delete from announcements where time < ?", [now - announcement_retention])
    return now


def _field(name: str) -> str:
    """SQL for one field of a row's body, which is null if the body is damaged."""
    return f"case when json_valid(cast(body as text)) then json_extract(cast(body as text), '$.{name}') end"


def _marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))
