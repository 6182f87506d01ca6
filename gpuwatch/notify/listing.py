"""Pages through alerts: the firing ones from memory, then the past ones from the disk."""

import heapq
import itertools
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from typing import Literal

from msgspec import Struct

from gpuwatch.alerts.record import AlertRecord
from gpuwatch.alerts.search import Search, harm, searchable_text
from gpuwatch.errors import BadCursor, StorageError
from gpuwatch.model.finding import Alert
from gpuwatch.notify.views import AlertView, alert_view
from gpuwatch.store.alerts import AlertDatabase

StateFilter = Literal["firing", "resolved", "all"]
# A place in the list. A cursor is one of these, so a page neither repeats nor skips when alerts come and go.
Position = tuple[tuple[float, ...], str]

_FIRING, _RESOLVED = 0, 1


class AlertPage(Struct, frozen=True):
    alerts: list[AlertView]
    next: str | None
    firing_total: int  # how many of the alerts that the filters find are firing, on all pages together


class FiringList:
    """The firing alerts at one moment, in their order. In a storm, many requests share one, and what it works out."""

    def __init__(self, records: Iterable[AlertRecord], stale: frozenset[str]) -> None:
        """The records must not change any more. `stale` are the nodes that are down."""
        placed = [(_position(record), record) for record in records if record.alert.state == "firing"]
        placed.sort(key=itemgetter(0))
        self._positions, self._records = [position for position, _ in placed], [record for _, record in placed]
        self.stale = stale
        self._views: dict[int, AlertView] = {}
        self._found: dict[Search, Sequence[int]] = {Search(): range(len(placed))}

    @cached_property
    def ids(self) -> set[str]:
        return {record.alert.id for record in self._records}

    def find(self, search: Search, after: Position, limit: int) -> tuple[list[tuple[Position, AlertView]], int]:
        """The first `limit` alerts after that position that the search finds, and how many it finds in all."""
        if search not in self._found:
            self._found[search] = [at for at in self._candidates(search) if search.finds(self._records[at].alert)]
        found = self._found[search]
        start = bisect_right(found, after, key=self._positions.__getitem__)
        return [(self._positions[at], self._view(at)) for at in found[start : start + limit]], len(found)

    def _candidates(self, search: Search) -> Sequence[int]:
        """Looking for a word is far quicker than `finds`, and rules out most alerts."""
        candidates: Sequence[int] = range(len(self._records))
        # The pages of nodes and users ask by name, and the names cost far less to list than the whole texts.
        names = search.required_nodes_and_users
        for word in names or search.required_words:
            texts = self._nodes_and_users if names else self._texts
            candidates = [at for at in candidates if word in texts[at]]
        return candidates

    @cached_property
    def _nodes_and_users(self) -> list[str]:
        alerts = (record.alert for record in self._records)
        return [" ".join([*a.nodes, *a.users, *[other.user or "" for other in a.at_risk]]).lower() for a in alerts]

    @cached_property
    def _texts(self) -> list[str]:
        return [searchable_text(record.alert) + _jobs_at_risk(record.alert) for record in self._records]

    def _view(self, at: int) -> AlertView:
        if at not in self._views:
            self._views[at] = alert_view(self._records[at], self.stale)
        return self._views[at]


def _jobs_at_risk(alert: Alert) -> str:
    return "".join(f" {other.job.id}" for other in alert.at_risk if other.job).lower()


def page_of_alerts(
    firing: FiringList,
    unsaved: list[AlertRecord],
    disk: AlertDatabase,
    search: Search,
    state: StateFilter,
    limit: int,
    cursor: str | None,
) -> AlertPage:
    """`unsaved` are the records of which the disk has an older version, or none."""
    after = _read_cursor(cursor) if cursor else ((), "")
    page, firing_total = firing.find(search, after, limit + 1)
    if state != "firing":
        # An alert may have resolved since the list was made, and must not be shown twice.
        past = (item for item in _past(unsaved, disk, search, after) if item[1].alert.id not in firing.ids)
        page += [(at, alert_view(record, firing.stale)) for at, record in itertools.islice(past, limit + 1 - len(page))]
    following = _write_cursor(page[limit - 1][0]) if len(page) > limit else None
    return AlertPage([view for _, view in page[:limit]], following, firing_total)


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
