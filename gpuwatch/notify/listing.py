"""Pages through alerts: the firing ones from memory, then the past ones from the disk."""

import heapq
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from gpuwatch.alerts.case import Case
from gpuwatch.alerts.search import Search, harm
from gpuwatch.errors import BadCursor
from gpuwatch.notify.records import Records
from gpuwatch.notify.views import AlertView, alert_view
from gpuwatch.store.database import StorageError

State = Literal["firing", "resolved", "all"]
# A place in the list. A cursor is one of these, so a page neither repeats nor skips when alerts come and go.
Position = tuple[tuple[float, ...], str]

_FIRING, _RESOLVED = 0, 1


class AlertPage(Struct, frozen=True):
    alerts: list[AlertView]
    next: str | None
    firing_total: int  # how many of the alerts that the filters find are firing, on all pages together


def list_alerts(records: Records, search: Search, state: State, limit: int, cursor: str | None) -> AlertPage:
    after = _read_cursor(cursor) if cursor else ((), "")
    candidates = records.firing_once_written() if state != "resolved" else []
    firing = [case for case in candidates if case.alert.state == "firing" and search.finds(case.alert)]
    placed = [(position, case) for case in firing if (position := _position(case)) > after]
    page = heapq.nsmallest(limit + 1, placed, key=lambda item: item[0])
    if state != "firing":
        page += itertools.islice(_past(records, search, after), limit + 1 - len(page))
    with records.lock:
        views = [alert_view(case, records.book.stale) for _, case in page[:limit]]
    return AlertPage(views, _write_cursor(page[limit - 1][0]) if len(page) > limit else None, len(firing))


def _position(case: Case) -> Position:
    alert = case.alert
    if alert.state == "resolved":
        return (_RESOLVED, -alert.time), alert.id
    return (_FIRING, alert.severity == "info", case.muted, *harm(alert)), alert.id


def _past(records: Records, search: Search, after: Position) -> Iterator[tuple[Position, Case]]:
    with records.lock:
        unsaved = dict(records.book.unsaved)

    def stored() -> Iterator[Case]:
        latest = -after[0][1] if after[0][:1] == (_RESOLVED,) else math.inf
        with suppress(StorageError):  # the alert manager's health says so; what memory holds is still worth showing
            yield from (case for case in records.store.past(search, latest) if case.alert.id not in unsaved)

    in_memory = sorted((case for case in unsaved.values() if case.alert.state == "resolved"), key=_position)
    for case in heapq.merge(in_memory, stored(), key=_position):
        if search.finds(case.alert) and (position := _position(case)) > after:
            yield position, case


def _write_cursor(position: Position) -> str:
    return "_".join(repr(float(number)) for number in position[0]) + "~" + position[1]


def _read_cursor(cursor: str) -> Position:
    numbers, _, alert_id = cursor.partition("~")
    with suppress(ValueError):
        rank = tuple(map(float, numbers.split("_")))
        if len(rank) > 1 and alert_id and all(map(math.isfinite, rank)):
            return rank, alert_id
    raise BadCursor()
