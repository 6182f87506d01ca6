"""Pages through alerts: the firing ones from memory, then the past ones from the disk."""

import heapq
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from gpuwatch.alerts.record import AlertRecord
from gpuwatch.alerts.search import Search, harm
from gpuwatch.errors import BadCursor
from gpuwatch.notify.views import AlertView, alert_view
from gpuwatch.store.alerts import AlertDatabase
from gpuwatch.store.database import StorageError

State = Literal["firing", "resolved", "all"]
# A place in the list. A cursor is one of these, so a page neither repeats nor skips when alerts come and go.
Position = tuple[tuple[float, ...], str]

_FIRING, _RESOLVED = 0, 1


class AlertPage(Struct, frozen=True):
    alerts: list[AlertView]
    next: str | None
    firing_total: int  # how many of the alerts that the filters find are firing, on all pages together


def page_of_alerts(
    firing: list[AlertRecord],
    unsaved: list[AlertRecord],
    disk: AlertDatabase,
    stale: frozenset[str],
    search: Search,
    state: State,
    limit: int,
    cursor: str | None,
) -> AlertPage:
    """`unsaved` are the records of which the disk has an older version, or none."""
    after = _read_cursor(cursor) if cursor else ((), "")
    found = [record for record in firing if record.alert.state == "firing" and search.finds(record.alert)]
    placed = [(position, record) for record in found if (position := _position(record)) > after]
    page = heapq.nsmallest(limit + 1, placed, key=lambda item: item[0])
    if state != "firing":
        page += itertools.islice(_past(unsaved, disk, search, after), limit + 1 - len(page))
    views = [alert_view(record, stale) for _, record in page[:limit]]
    return AlertPage(views, _write_cursor(page[limit - 1][0]) if len(page) > limit else None, len(found))


def _position(record: AlertRecord) -> Position:
    alert = record.alert
    if alert.state == "resolved":
        return (_RESOLVED, -alert.time), alert.id
    # What is no problem comes last, so that a notice from each of a thousand nodes leaves the first page to problems.
    return (_FIRING, not alert.is_problem, alert.severity == "info", record.muted, *harm(alert)), alert.id


def _past(
    unsaved: list[AlertRecord], disk: AlertDatabase, search: Search, after: Position
) -> Iterator[tuple[Position, AlertRecord]]:
    unsaved_ids = {record.alert.id for record in unsaved}

    def stored() -> Iterator[AlertRecord]:
        latest = -after[0][1] if after[0][:1] == (_RESOLVED,) else math.inf
        with suppress(StorageError):  # the alert manager's health says so; what memory holds is still worth showing
            yield from (record for record in disk.past(search, latest) if record.alert.id not in unsaved_ids)

    in_memory = sorted((record for record in unsaved if record.alert.state == "resolved"), key=_position)
    for record in heapq.merge(in_memory, stored(), key=_position):
        if search.finds(record.alert) and (position := _position(record)) > after:
            yield position, record


def _write_cursor(position: Position) -> str:
    return "_".join(repr(float(number)) for number in position[0]) + "~" + position[1]


def _read_cursor(cursor: str) -> Position:
    numbers, _, alert_id = cursor.partition("~")
    with suppress(ValueError):
        rank = tuple(map(float, numbers.split("_")))
        if len(rank) > 1 and alert_id and all(map(math.isfinite, rank)):
            return rank, alert_id
    raise BadCursor()
