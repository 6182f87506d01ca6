"""cards.db: each card's record, faults and Xids. It is a file of its own, which release 0.1.0 passes over."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from gpuwatch.model.cards import Card, CardFault, XidEvent
from gpuwatch.model.finding import Severity
from gpuwatch.store import retention_clock
from gpuwatch.store.database import Connection, Migrations, decode_bodies

T = TypeVar("T")

ADDITIONS = retention_clock.CREATE_MARKS
_OLDEST_ROW = """
select min(time) from (
    select min(started_at) time from faults union select min(first_at) from xids
    union select json_extract(cast(body as text), '$.locations[0].first_seen') from cards
    where json_valid(cast(body as text))
)
"""

migrations = Migrations("cards")


@migrations()
def create_tables(db: Connection) -> None:
    # `body` is the whole struct as JSON. The other columns only serve to find and count it.
    db.execute("create table cards (uuid text primary key, body blob not null)")
    db.execute(
        "create table faults (alert_id text primary key, uuid text not null, node text not null,"
        " symptoms text not null, severity text not null, started_at real not null, ended_at real, body blob not null)"
    )
    db.execute("create index faults_by_card on faults (uuid, symptoms, severity, started_at)")
    db.execute("create index faults_open on faults (node) where ended_at is null")
    # A failing link can log an Xid at every sample, so a row counts a whole day's.
    db.execute(
        "create table xids (uuid text, code integer, day integer, count integer not null, first_at real not null,"
        " last_at real not null, primary key (uuid, code, day)) without rowid"
    )


class FaultCount(NamedTuple):
    uuid: str
    symptoms: str  # joined by spaces
    severity: Severity
    alerts: int
    first_at: float
    last_at: float


class XidCount(NamedTuple):
    uuid: str
    code: int
    events: int
    first_at: float
    last_at: float


def all_cards(db: Connection) -> Iterator[Card]:
    return _select(db, Card, "cards", [])


def put_card(db: Connection, card: Card) -> None:
    db.execute("insert or replace into cards values (?, ?)", [card.uuid, msgspec.json.encode(card)])


def find_fault(db: Connection, alert_id: str) -> CardFault | None:
    return next(_select(db, CardFault, "faults where alert_id = ?", [alert_id]), None)


def open_faults(db: Connection, node: str) -> list[CardFault]:
    return list(_select(db, CardFault, "faults where node = ? and ended_at is null", [node]))


def faults_of(db: Connection, uuid: str, limit: int) -> list[CardFault]:
    return list(_select(db, CardFault, "faults where uuid = ? order by started_at desc limit ?", [uuid, limit]))


def put_fault(db: Connection, fault: CardFault) -> None:
    found_by = fault.uuid, fault.node, " ".join(fault.symptoms), fault.severity, fault.started_at, fault.ended_at
    db.execute(
        "insert or replace into faults values (?, ?, ?, ?, ?, ?, ?, ?)",
        [fault.alert_id, *found_by, msgspec.json.encode(fault)],
    )


def add_xid(db: Connection, event: XidEvent) -> None:
    """An agent sends its events in order, so one that is no later than the last is a repeat of a batch."""
    db.execute(
        "insert into xids values (?, ?, ?, ?, ?, ?) on conflict (uuid, code, day) do update"
        " set count = count + excluded.count, last_at = excluded.last_at where excluded.last_at > last_at",
        [event.uuid, event.code, int(event.time // 86400), event.count, event.time, event.time],
    )


def fault_counts(db: Connection, uuid: str | None) -> list[FaultCount]:
    """Of one card, or of all."""
    sql = "select uuid, symptoms, severity, count(*), min(started_at), max(started_at) from faults {} group by 1, 2, 3"
    return [FaultCount(*row) for row in db.execute(sql.format(_only(uuid)), {"uuid": uuid})]


def xid_counts(db: Connection, uuid: str | None) -> list[XidCount]:
    sql = "select uuid, code, sum(count), min(first_at), max(last_at) from xids {} group by 1, 2"
    return [XidCount(*row) for row in db.execute(sql.format(_only(uuid)), {"uuid": uuid})]


def advance_clock(db: Connection, now: float, retention: float) -> float:
    """The time that retention counts back from."""
    return min(now, retention_clock.advance(db, now, retention, _OLDEST_ROW))


def prune(db: Connection, before: float, gone: Collection[str]) -> None:
    db.execute("delete from faults where ended_at < ?", [before])
    db.execute("delete from xids where last_at < ?", [before])
    for uuid in gone:
        for table in ("cards", "faults", "xids"):
            db.execute(f"delete from {table} where uuid = ?", [uuid])


def _only(uuid: str | None) -> str:
    return "" if uuid is None else "where uuid = :uuid"


def _select(db: Connection, kind: type[T], source: str, values: Sequence[object]) -> Iterator[T]:
    rows = db.execute(f"select body from {source}", list(values)).fetchall()
    return decode_bodies("cards.db", kind, (body for (body,) in rows))
