"""Usage reports, summed from the hourly and daily usage tables."""

import json
import math
import threading
import weakref
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from gpuwatch.config.prices import PriceSettings
from gpuwatch.model.job import Job
from gpuwatch.model.usage import CALENDAR_GROUPINGS, Grouping, Usage, UsageReport, UsageRow
from gpuwatch.priority import priority
from gpuwatch.store.database import Connection, Database
from gpuwatch.store.retention import read_marks
from gpuwatch.store.tiers import EACH, floor_to
from gpuwatch.store.usage_tables import DAY, HOUR, PEAK_SECONDS
from gpuwatch.usage.coverage import CapacityTotals, choose_nodes, coverage_by_node, coverage_in
from gpuwatch.usage.groups import CALENDAR_NAMES, Filters, Groups, Period, UsageGroup, models_named, sorted_groups
from gpuwatch.usage.sums import Sums, hours, kwh

_NO_FILTERS = Filters()
_NO_PRICES = PriceSettings()
_job_decoder = msgspec.json.Decoder(Job)


class SortedReport:
    """A report as it stood at one moment, whose rows can be read page by page, from any thread.

    The rows wait in a temporary table, which goes when this object does. It holds no lock on history.
    """

    def __init__(
        self,
        database: Database,
        by: Grouping,
        period: tuple[float, float],
        now: float,
        *,
        filters: Filters = _NO_FILTERS,
        expected_nodes: Collection[str] = (),
        max_rows: int | None = None,
        sort: str | None = None,
        prices: PriceSettings = _NO_PRICES,
    ) -> None:
        """`expected_nodes` are those that should be reporting. Time in which they did not is time without data."""
        self._by, self._prices, self._lock = by, prices, threading.Lock()
        all_owners = filters._replace(node=None) == _NO_FILTERS
        with database.reading_apart() as db:
            self._db = db
            weakref.finalize(self, db.close)
            counted = _whole_periods(db, *period, now)
            (first,) = db.conn.execute("select min(start) from received").fetchone()
            recorded_since = first and max(first, read_marks(db).get(f"usage_{DAY}", 0))
            self._recorded = max(counted.since, recorded_since or counted.until), counted.until
            choose_nodes(db, counted, filters.node, expected_nodes)
            self._spans = _calendar(by, *self._recorded) if by in CALENDAR_GROUPINGS else {}
            self._by_node = coverage_by_node(db, counted, self._recorded)
            self._by_span = {name: coverage_in(db, counted, span) for name, span in self._spans.items()}
            has_peaks = filters._replace(model=None) == _NO_FILTERS
            self._peaks = _peaks(db, by, counted, models_named(db, filters.model)) if has_peaks else {}
            groups = Groups(db, by, counted, filters, prices)
            groups.add_empty(self._by_node if by == "node" and all_owners else self._spans)
            total = groups.total()
            # One more row tells whether there is a next page.
            self.row_count = groups.sort(sort or ("name" if self._spans else "-held"), max_rows and max_rows + 1)
        observed, missing, drawn = CapacityTotals(*map(sum, zip(*self._by_node.values(), strict=True)))
        self._without_rows = UsageReport(
            by=by,
            since=counted.since,
            until=counted.until,
            rows=[],
            total=Usage(**total.usage_fields(prices)),
            observed_hours=hours(observed),
            no_data_hours=hours(missing),
            unheld_energy_kwh=kwh(max(0, drawn - total.joules)) if drawn and all_owners else None,
            recorded_since=recorded_since,
            next=None,
            filters={name: value for name, value in filters._asdict().items() if value is not None},
            currency=prices.currency if prices.any_set else None,
            **(_gpus_held(total, self._recorded, self._peaks.get(None)) if observed else {}),
        )

    def page(self, rows: range) -> UsageReport:
        priority.give_way()
        with self._lock:
            groups = sorted_groups(self._db, rows)
        following = str(rows.stop) if self.row_count > rows.stop else None
        return msgspec.structs.replace(self._without_rows, rows=list(map(self._row_of, groups)), next=following)

    def _row_of(self, group: UsageGroup) -> UsageRow:
        name, fields = group.name or "", group.sums.usage_fields(self._prices)
        if self._by == "job":
            fields |= {"user": group.user or None, "job": _decoded(group.job)}
        elif self._by == "node" and name in self._by_node:
            fields["no_data_hours"] = hours(self._by_node[name].missing)
        elif self._by == "model":
            fields |= _gpus_held(group.sums, self._recorded, self._peaks.get(name))
        elif span := self._spans.get(name):
            fields |= {"since": span[0], "until": span[1], "no_data_hours": hours(self._by_span[name].missing)}
            if self._by_span[name].observed:
                fields |= _gpus_held(group.sums, span, self._peaks.get(name))
        return UsageRow(name=group.name or None, **fields)


def _decoded(job: str | None) -> Job | None:
    """A damaged description costs the job its details, and not the report."""
    try:
        return _job_decoder.decode(job) if job else None
    except msgspec.DecodeError:
        return None


def _whole_periods(db: Connection, since: float, until: float, now: float) -> Period:
    """Covers the period with daily rows, and hourly rows at its edges. Where those have expired, it uses whole days."""
    hours_from = read_marks(db).get(f"usage_{HOUR}", 0)
    since, until = min(since, now), min(until, now)
    start = floor_to(since, HOUR if since >= hours_from else DAY)
    end = _ceil_to(until, HOUR if floor_to(until, DAY) >= hours_from else DAY)
    # Today's row holds nothing later than now, so it can stand for its hours.
    days_end = _ceil_to(end, DAY) if end >= now else floor_to(end, DAY)
    days = range(_ceil_to(start, DAY), days_end, DAY)
    edges = [(start, days.start), (days_end, end)] if days else [(start, end)]
    edge_hours = [hour for first, stop in edges for hour in range(first, stop, HOUR)]
    return Period(start, min(end, now), days, edge_hours)


def _ceil_to(moment: float, seconds: int) -> int:
    return math.ceil(moment / seconds) * seconds


def _calendar(by: Grouping, since: float, until: float) -> dict[str, tuple[float, float]]:
    """The part of each day, week or month that lies in the period, under the name that `CALENDAR_NAMES` gives it."""
    spans: dict[str, tuple[float, float]] = {}
    for start in range(floor_to(since, DAY), math.ceil(until), DAY) if since < until else ():
        day = datetime.fromtimestamp(start, UTC).date()
        name = f"{day:%Y-%m}" if by == "month" else str(day - timedelta(day.weekday() if by == "week" else 0))
        spans[name] = spans[name][0] if name in spans else max(since, start), min(until, start + DAY)
    return spans


def _peaks(db: Connection, by: Grouping, period: Period, models: list[str] | None) -> dict[str | None, float]:
    """The most GPUs held: in the whole period under None, and under each row's name where rows are models or times."""
    windows = f"from held_{PEAK_SECONDS} where start >= ? and start < ? and (? or model in {EACH})"
    arguments = period.since, period.until, models is None, json.dumps(models)
    name = CALENDAR_NAMES.get(by, "null")
    peaks: dict[str | None, float] = dict(
        db.conn.execute(
            f"select {name}, max(held) from (select start, sum(held) held {windows} group by start) group by 1",
            arguments,
        )
    )
    if peaks:
        peaks[None] = max(peaks.values())
    if by == "model":
        peaks.update(db.conn.execute(f"select model, max(held) {windows} group by model", arguments))
    return {name: held / (PEAK_SECONDS * 1000) for name, held in peaks.items()}


def _gpus_held(sums: Sums, span: tuple[float, float], peak: float | None) -> dict[str, Any]:
    if span[1] <= span[0]:
        return {}
    mean = sums.held / ((span[1] - span[0]) * 1000)
    if peak is not None:
        # The window that is still filling understates a peak, and so would give a new install one below its mean.
        peak = max(peak, mean)
    elif not sums.held:
        peak = 0
    return {"mean_gpus_held": round(mean, 2), "peak_gpus_held": peak and round(peak, 2)}
