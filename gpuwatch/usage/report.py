"""Usage reports, summed from the hourly and daily usage tables."""

import json
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from gpuwatch.model.job import Job
from gpuwatch.model.usage import Grouping, JobGpu, Usage, UsageReport, UsageRow
from gpuwatch.store.database import Connection
from gpuwatch.store.retention import read_marks
from gpuwatch.store.tiers import EACH, floor_to
from gpuwatch.store.usage_tables import DAILY_USAGE_BY_USER_JOB, DAY, HOUR
from gpuwatch.text import MIB

_MILLISECONDS_PER_HOUR = 3_600_000
_JOULES_PER_KWH = 3_600_000
_SUMMED_COLUMNS = ("held", "used", "idle", "stalled", "stray", "unknown", "busy", "joules")
_SUMS = ", ".join(f"total({column})" for column in _SUMMED_COLUMNS)
_NAMESPACE = "json_extract(t.job, '$.namespace')"
# A bare pod is a workload of its own.
_WORKLOAD_NAME = "coalesce(json_extract(t.job, '$.workload'), json_extract(t.job, '$.pod'))"
_WORKLOAD = f"{_NAMESPACE} || '/' || {_WORKLOAD_NAME}"
# For each grouping, the SQL of its key and the SQL of a group's name.
_GROUPS = {
    "user": ("t.user", "t.user"),
    "job": ("t.job_id, t.job_kind", "t.job_id"),
    "account": ("t.account", "t.account"),
    "namespace": (_NAMESPACE, _NAMESPACE),
    "workload": (_WORKLOAD, _WORKLOAD),
    "node": ("u.node", "(select name from nodes where id = u.node)"),
}


class Filters(NamedTuple):
    user: str | None = None
    account: str | None = None
    node: str | None = None
    namespace: str | None = None
    workload: str | None = None  # NAME or NAMESPACE/NAME


_NO_FILTERS = Filters()


class _Period(NamedTuple):
    since: float
    until: float
    starts: dict[int, str]  # for HOUR and for DAY, a JSON list of the starts of the rows that make up the period


class _NodeTime(NamedTuple):
    observed: float  # GPU-milliseconds
    missing: float
    joules: float


def usage_report(
    db: Connection,
    by: Grouping,
    period: tuple[float, float],
    now: float,
    *,
    filters: Filters = _NO_FILTERS,
    expected_nodes: Collection[str] = (),
    page: range = range(100),
) -> UsageReport:
    """`expected_nodes` are those that should be reporting. Time in which they did not counts as time without data."""
    counted = _whole_periods(db, *period, now)
    nodes = _node_times(db, counted, filters.node, expected_nodes)
    groups = _groups(db, by, counted, filters)
    all_owners = filters._replace(node=None) == _NO_FILTERS
    if by == "node" and all_owners:
        groups = list(groups)
        unheld_nodes = sorted(nodes.keys() - {name for name, *_ in groups})
        groups += [(name, None, None, *[0] * len(_SUMMED_COLUMNS)) for name in unheld_nodes]

    rows, totals, count = [], [0.0] * len(_SUMMED_COLUMNS), 0
    for count, (name, user, job, *sums) in enumerate(groups, 1):
        totals = [total + value for total, value in zip(totals, sums, strict=True)]
        if count - 1 in page:
            details: dict[str, Any] = {}
            if by == "job":
                details = {"user": user or None, "job": job and msgspec.json.decode(job, type=Job)}
            elif by == "node" and name in nodes:
                details = {"no_data_hours": _hours(nodes[name].missing)}
            rows.append(UsageRow(name=name or None, **_usage_fields(sums), **details))

    drawn = sum(node.joules for node in nodes.values())
    (first,) = db.conn.execute("select min(start) from received").fetchone()
    return UsageReport(
        by=by,
        since=counted.since,
        until=counted.until,
        rows=rows,
        total=Usage(**_usage_fields(totals)),
        observed_hours=_hours(sum(node.observed for node in nodes.values())),
        no_data_hours=_hours(sum(node.missing for node in nodes.values())),
        unheld_energy_kwh=_kwh(max(0, drawn - totals[-1])) if drawn and all_owners else None,
        recorded_since=first and max(first, read_marks(db).get(f"usage_{DAY}", 0)),
        next=str(page.stop) if count > page.stop else None,
    )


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
    hours = [hour for first, stop in edges for hour in range(first, stop, HOUR)]
    return _Period(start, min(end, now), {HOUR: json.dumps(hours), DAY: json.dumps(list(days))})


def _ceil_to(moment: float, seconds: int) -> int:
    return math.ceil(moment / seconds) * seconds


def _groups(db: Connection, by: Grouping, period: _Period, filters: Filters) -> Iterable[tuple[Any, ...]]:
    conditions = {
        "t.user = ?": filters.user,
        "t.account = ?": filters.account,
        f"{_NAMESPACE} = ?": filters.namespace,
        f"? in ({_WORKLOAD_NAME}, {_WORKLOAD})": filters.workload,
        "u.node = (select id from nodes where name = ?)": filters.node,
    }
    given = {condition: value for condition, value in conditions.items() if value is not None}
    rows = " union all ".join(f"select * from usage_{span} where start in {EACH}" for span in period.starts)
    key, name = _GROUPS[by]
    return db.conn.execute(
        f"select {name}, max(t.user), max(t.job), {_SUMS} from ({rows}) u cross join tenants t on t.id = u.tenant"
        f" where {' and '.join(['u.tenant', *given])} group by {key} order by total(held) desc, 1",
        (*period.starts.values(), *given.values()),
    )


def _node_times(db: Connection, period: _Period, only: str | None, expected: Collection[str]) -> dict[str, _NodeTime]:
    own_rows = " union all ".join(
        f"select held, joules from usage_{span} where start in {EACH} and node = ? and gpu = 0"
        for span in period.starts
    )
    times = {}
    for node, name, gpus, first, last in db.conn.execute(
        "select id, name, (select count(distinct position) from gpus where node = nodes.id), min(start), max(stop)"
        " from nodes join received on node = id where name = coalesce(?, name) group by id",
        (only,),
    ).fetchall():
        if first < period.until and (last > period.since or name in expected):
            arguments = [value for starts in period.starts.values() for value in (starts, node)]
            observed, joules = db.conn.execute(
                f"select total(held), total(joules) from ({own_rows})", arguments
            ).fetchone()
            possible = gpus * (period.until - period.since) * 1000
            times[name] = _NodeTime(observed, max(0, possible - observed), joules)
    return times


def _hours(milliseconds: float) -> float:
    return round(milliseconds / _MILLISECONDS_PER_HOUR, 6)


def _kwh(joules: float) -> float:
    return round(joules / _JOULES_PER_KWH, 6)


def _usage_fields(sums: Sequence[float]) -> dict[str, Any]:
    held, used, idle, stalled, stray, unknown, busy, joules = sums
    return {
        "held_hours": _hours(held),
        "used_hours": _hours(used),
        "wasted_hours": _hours(idle + stalled + stray),
        "idle_hours": _hours(idle),
        "stalled_hours": _hours(stalled),
        "stray_hours": _hours(stray),
        "unknown_hours": _hours(unknown),
        "mean_utilization": round(100 * busy / (held - unknown), 1) if held > unknown else None,
        "energy_kwh": _kwh(joules) if joules else None,
    }


def job_usage(db: Connection, row_ids: Sequence[int]) -> tuple[Usage, list[JobGpu]]:
    """The total, and each GPU's part. `row_ids` come from `user_jobs.find_job`."""
    rows = db.conn.execute(
        f"select name, position, uuid, min(first_seen), max(last_seen), max(peak_memory_mib), memory_total_mib, {_SUMS}"
        f" from {DAILY_USAGE_BY_USER_JOB} join gpus on gpus.id = u.gpu join nodes on nodes.id = u.node"
        f" where tenant in {EACH} group by u.gpu order by name, position",
        (json.dumps(row_ids),),
    ).fetchall()
    gpus = []
    for node, index, uuid, first, last, peak, total, *sums in rows:
        usage = Usage(**_usage_fields(sums))
        gpus.append(
            JobGpu(
                node=node,
                gpu=index,
                uuid=uuid,
                first_seen=first,
                last_seen=last,
                peak_memory=peak and peak * MIB,
                memory_total=total and total * MIB,
                held_hours=usage.held_hours,
                mean_utilization=usage.mean_utilization,
            )
        )
    totals = [sum(row[place] for row in rows) for place in range(-len(_SUMMED_COLUMNS), 0)]
    return Usage(**_usage_fields(totals)), gpus
