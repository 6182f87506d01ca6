"""Usage reports, summed from the hourly and daily usage tables."""

import heapq
import json
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import msgspec

from gpuwatch.config.prices import PriceSettings, names_model
from gpuwatch.model.job import Job
from gpuwatch.model.usage import CALENDAR_GROUPINGS, Grouping, Usage, UsageReport, UsageRow
from gpuwatch.store.database import Connection
from gpuwatch.store.retention import read_marks
from gpuwatch.store.tiers import EACH, floor_to
from gpuwatch.store.usage_tables import DAY, HOUR, PEAK_SECONDS
from gpuwatch.text import natural_order
from gpuwatch.usage.sums import MODEL, Sums, hours, kwh, sums_sql

_NAMESPACE = "json_extract(t.job, '$.namespace')"
_PARTITION = "json_extract(t.job, '$.partition')"
# A bare pod is a workload of its own.
_WORKLOAD_NAME = "coalesce(json_extract(t.job, '$.workload'), json_extract(t.job, '$.pod'))"
_WORKLOAD = f"{_NAMESPACE} || '/' || {_WORKLOAD_NAME}"
# The calendar is UTC's, as the daily rows are. A week is named by its Monday.
_CALENDAR_NAMES = {
    "day": "date(start, 'unixepoch')",
    "week": "date(start, 'unixepoch', 'weekday 0', '-6 days')",
    "month": "strftime('%Y-%m', start, 'unixepoch')",
}
# For each grouping, the SQL of its key and the SQL of a group's name.
_GROUPS = {
    "user": ("t.user", "t.user"),
    "job": ("t.job_id, t.job_kind", "t.job_id"),
    "account": ("t.account", "t.account"),
    "partition": (_PARTITION, _PARTITION),
    "namespace": (_NAMESPACE, _NAMESPACE),
    "workload": (_WORKLOAD, _WORKLOAD),
    "node": ("u.node", "(select name from nodes where id = u.node)"),
    "model": (MODEL, MODEL),
    **{by: (name, name) for by, name in _CALENDAR_NAMES.items()},
}


class Filters(NamedTuple):
    user: str | None = None
    account: str | None = None
    node: str | None = None
    namespace: str | None = None
    workload: str | None = None  # NAME or NAMESPACE/NAME
    partition: str | None = None
    model: str | None = None  # its whole name, or else words of it


_NO_FILTERS = Filters()
_NO_PRICES = PriceSettings()


class _Period(NamedTuple):
    since: float
    until: float
    starts: dict[int, str]  # for HOUR and for DAY, a JSON list of the starts of the rows that make up the period


class _Group(NamedTuple):
    name: str | None
    sums: Sums
    user: str | None = None
    job: str | None = None  # as JSON


class _Node(NamedTuple):
    """A node that should have been reporting."""

    gpus: int
    first: float  # when its records begin
    observed: Counter[int]  # GPU-milliseconds, by the start of the UTC day
    joules: float

    def observed_in(self, since: float, until: float) -> float:
        return sum(self.observed[day] for day in range(floor_to(since, DAY), math.ceil(until), DAY))

    def missing_in(self, since: float, until: float) -> float:
        """The time before a node's first record is not an outage."""
        return max(0, self.gpus * (until - max(since, self.first)) * 1000 - self.observed_in(since, until))


def usage_report(
    db: Connection,
    by: Grouping,
    period: tuple[float, float],
    now: float,
    *,
    filters: Filters = _NO_FILTERS,
    expected_nodes: Collection[str] = (),
    page: range = range(100),
    sort: str | None = None,
    prices: PriceSettings = _NO_PRICES,
) -> UsageReport:
    """`expected_nodes` are those that should be reporting. Time in which they did not counts as time without data."""
    counted = _whole_periods(db, *period, now)
    (first,) = db.conn.execute("select min(start) from received").fetchone()
    recorded_since = first and max(first, read_marks(db).get(f"usage_{DAY}", 0))
    recorded = max(counted.since, recorded_since or counted.until), counted.until
    nodes = _nodes(db, counted, filters.node, expected_nodes)
    models = _models_named(db, filters.model)
    all_owners = filters._replace(node=None) == _NO_FILTERS
    spans = _calendar(by, *recorded) if by in CALENDAR_GROUPINGS else {}
    peaks = _peaks(db, by, counted, models) if filters._replace(model=None) == _NO_FILTERS else {}

    total, count = Sums(), 0

    def all_groups() -> Iterator[_Group]:
        nonlocal total, count
        unheld = set(nodes if by == "node" and all_owners else spans)
        for group in _groups(db, by, counted, filters, models, prices):
            total, count = total.plus(group.sums), count + 1
            unheld.discard(group.name or "")
            yield group
        count += len(unheld)
        yield from (_Group(name, Sums()) for name in sorted(unheld))

    def row_of(group: _Group) -> UsageRow:
        name, fields = group.name or "", group.sums.usage_fields(prices)
        if by == "job":
            fields |= {"user": group.user or None, "job": group.job and msgspec.json.decode(group.job, type=Job)}
        elif by == "node" and name in nodes:
            fields["no_data_hours"] = hours(nodes[name].missing_in(*recorded))
        elif by == "model":
            fields |= _gpus_held(group.sums, recorded, peaks.get(name))
        elif span := spans.get(name):
            missing = sum(node.missing_in(*span) for node in nodes.values())
            fields |= {"since": span[0], "until": span[1], "no_data_hours": hours(missing)}
            if any(node.observed_in(*span) for node in nodes.values()):
                fields |= _gpus_held(group.sums, span, peaks.get(name))
        return UsageRow(name=group.name or None, **fields)

    chosen = _first_in_order(all_groups(), page.stop, sort or ("name" if spans else "-held"), prices)
    observed = sum(node.observed.total() for node in nodes.values())
    drawn = sum(node.joules for node in nodes.values())
    return UsageReport(
        by=by,
        since=counted.since,
        until=counted.until,
        rows=[row_of(group) for group in chosen[page.start :]],
        total=Usage(**total.usage_fields(prices)),
        observed_hours=hours(observed),
        no_data_hours=hours(sum(node.missing_in(*recorded) for node in nodes.values())),
        unheld_energy_kwh=kwh(max(0, drawn - total.joules)) if drawn and all_owners else None,
        recorded_since=recorded_since,
        next=str(page.stop) if count > page.stop else None,
        filters={name: value for name, value in filters._asdict().items() if value is not None},
        currency=prices.currency if prices.any_set else None,
        **(_gpus_held(total, recorded, peaks.get(None)) if observed else {}),
    )


def _first_in_order(groups: Iterable[_Group], count: int, sort: str, prices: PriceSettings) -> list[_Group]:
    """Keeps only `count` groups in memory. Unknown values come last in either direction, and ties keep their order."""
    column, descending = sort.removeprefix("-"), sort.startswith("-")
    special: dict[str, Callable[[_Group], Any]] = {
        "name": lambda group: natural_order(group.name) if group.name else None,
        "weighted": lambda group: None if group.sums.utilization is None else group.sums.busy,
        "kwh": lambda group: group.sums.joules or None,
        "cost": lambda group: group.sums.cost(prices),
    }
    value_of: Callable[[_Group], Any] = special.get(column, lambda group: getattr(group.sums, column))

    def key(group: _Group) -> tuple[bool, Any]:
        value = value_of(group)
        return (value is None) != descending, 0 if value is None else value

    return (heapq.nlargest if descending else heapq.nsmallest)(count, groups, key=key)


def _whole_periods(db: Connection, since: float, until: float, now: float) -> _Period:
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
    return _Period(start, min(end, now), {HOUR: json.dumps(edge_hours), DAY: json.dumps(list(days))})


def _ceil_to(moment: float, seconds: int) -> int:
    return math.ceil(moment / seconds) * seconds


def _calendar(by: Grouping, since: float, until: float) -> dict[str, tuple[float, float]]:
    """The part of each day, week or month that lies in the period, under the name that `_CALENDAR_NAMES` gives it."""
    spans: dict[str, tuple[float, float]] = {}
    for start in range(floor_to(since, DAY), math.ceil(until), DAY) if since < until else ():
        day = datetime.fromtimestamp(start, UTC).date()
        name = f"{day:%Y-%m}" if by == "month" else str(day - timedelta(day.weekday() if by == "week" else 0))
        spans[name] = spans[name][0] if name in spans else max(since, start), min(until, start + DAY)
    return spans


def _models_named(db: Connection, name: str | None) -> str | None:
    """A JSON list of the recorded models that a filter stands for, or None for no filter."""
    if name is None:
        return None
    known = [model for (model,) in db.conn.execute("select distinct model from gpu_models")]
    return json.dumps([name] if name in known else [model for model in known if names_model(name, model)])


def _groups(
    db: Connection, by: Grouping, period: _Period, filters: Filters, models: str | None, prices: PriceSettings
) -> Iterator[_Group]:
    conditions = {
        "t.user = ?": filters.user,
        "t.account = ?": filters.account,
        f"{_PARTITION} = ?": filters.partition,
        f"{_NAMESPACE} = ?": filters.namespace,
        f"? in ({_WORKLOAD_NAME}, {_WORKLOAD})": filters.workload,
        "u.node = (select id from nodes where name = ?)": filters.node,
        f"{MODEL} in {EACH}": models,
    }
    given = {condition: value for condition, value in conditions.items() if value is not None}
    rows = " union all ".join(f"select * from usage_{span} where start in {EACH}" for span in period.starts)
    key, name = _GROUPS[by]
    details = "max(t.user), max(t.job)" if by == "job" else "null, null"
    for group, user, job, *sums in db.conn.execute(
        f"select {name}, {details}, {sums_sql(db, prices)} from ({rows}) u cross join tenants t on t.id = u.tenant"
        f" where {' and '.join(['u.tenant', *given])} group by {key} order by total(held) desc, 1",
        (*period.starts.values(), *given.values()),
    ):
        yield _Group(group, Sums(*sums), user, job)


def _nodes(db: Connection, period: _Period, only: str | None, expected: Collection[str]) -> dict[str, _Node]:
    own_rows = " union all ".join(
        f"select start, held, joules from usage_{span} where start in {EACH} and node = ? and gpu = 0"
        for span in period.starts
    )
    nodes = {}
    for node, name, gpus, first, last in db.conn.execute(
        "select id, name, (select count(distinct position) from gpus where node = nodes.id), min(start), max(stop)"
        " from nodes join received on node = id where name = coalesce(?, name) group by id",
        (only,),
    ).fetchall():
        if first < period.until and (last > period.since or name in expected):
            days = db.conn.execute(
                f"select start / {DAY} * {DAY}, sum(held), total(joules) from ({own_rows}) group by 1",
                [value for starts in period.starts.values() for value in (starts, node)],
            ).fetchall()
            observed = Counter({day: held for day, held, _ in days})
            nodes[name] = _Node(gpus, first, observed, sum(joules for *_, joules in days))
    return nodes


def _peaks(db: Connection, by: Grouping, period: _Period, models: str | None) -> dict[str | None, float]:
    """The most GPUs held: in the whole period under None, and under each row's name where rows are models or times."""
    windows = f"from held_{PEAK_SECONDS} where start >= ? and start < ? and (? is null or model in {EACH})"
    arguments = period.since, period.until, models, models or "[]"
    name = _CALENDAR_NAMES.get(by, "null")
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
