"""Sums a period's usage by group and sorts the groups, all inside SQLite, so that a million need little memory.

Results are fetched as one JSON text and not row by row. Python gives up the interpreter's lock for each row, and
while another thread computes it takes a millisecond to get it back.
"""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from gpuwatch.config.prices import PriceSettings, names_model
from gpuwatch.model.usage import Grouping
from gpuwatch.store.database import Connection
from gpuwatch.store.usage_tables import DAY, HOUR
from gpuwatch.store.usage_totals import MODEL, SUMMED_COLUMNS
from gpuwatch.text import natural_order
from gpuwatch.usage.sums import Sums, sort_value_sql, sums_sql, values_sql

_NAMESPACE = "json_extract(t.job, '$.namespace')"
_PARTITION = "json_extract(t.job, '$.partition')"
# A bare pod is a workload of its own.
_WORKLOAD_NAME = "coalesce(json_extract(t.job, '$.workload'), json_extract(t.job, '$.pod'))"
_WORKLOAD = f"{_NAMESPACE} || '/' || {_WORKLOAD_NAME}"
# The calendar is UTC's, as the daily rows are. A week is named by its Monday.
CALENDAR_NAMES = {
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
    "model": ("u.model", "u.model"),
    **{by: (name, name) for by, name in CALENDAR_NAMES.items()},
}


class Filters(NamedTuple):
    user: str | None = None
    account: str | None = None
    node: str | None = None
    namespace: str | None = None
    workload: str | None = None  # NAME or NAMESPACE/NAME
    partition: str | None = None
    model: str | None = None  # its whole name, or else words of it


class Period(NamedTuple):
    since: float
    until: float
    # The starts of the rows that make up the period.
    days: range
    hours: list[int]


class UsageGroup(NamedTuple):
    name: str | None
    sums: Sums
    user: str | None
    job: str | None  # as JSON


_BY_PLACE_OR_TIME = ("node", "model", *CALENDAR_NAMES)
# A shorter period has so few daily rows that they are quicker to read than every job's totals.
_MIN_DAYS_FOR_JOB_TOTALS = 10
_MAX_NAMES_AT_ONCE = 10_000
_STORED = ", ".join(SUMMED_COLUMNS)
_SUMS = ", ".join(Sums._fields)
# JSON keeps 15 digits of a float, and the sums of a large cluster's years have more. All but `price` are whole.
_WHOLE_SUMS = ", ".join(f"cast({name} as integer)" for name in Sums._fields[:-1])
_GROUP_AS_JSON = f"json_array(name, json_array({_WHOLE_SUMS}, price), user, job)"
_groups_decoder = msgspec.json.Decoder(list[UsageGroup])


def models_named(db: Connection, name: str | None) -> list[str] | None:
    """The recorded models that a filter stands for, or None for no filter."""
    if name is None:
        return None
    known = [model for (model,) in db.conn.execute("select distinct model from gpu_models")]
    return [name] if name in known else [model for model in known if names_model(name, model)]


class Groups:
    """The groups of one report. It keeps them in temporary tables, so each report needs a connection of its own.

    The table `groups` has those that were summed for this report. A report by job also has the rows of `job_totals`
    that lie wholly in the period, which are groups as they stand.
    """

    def __init__(self, db: Connection, by: Grouping, period: Period, filters: Filters, prices: PriceSettings) -> None:
        self._db, self._prices = db, prices
        self._arguments = filters._asdict() | {
            "models": json.dumps(models_named(db, filters.model)),
            "hours": json.dumps(period.hours),
            "days": json.dumps(list(period.days)),
            "first_day": period.days.start,
            "stop_day": period.days.stop,
        }
        self._has_owner = filters._replace(node=None, model=None) != Filters()
        self._conditions = self._choose_owners(filters) if self._has_owner else ["true"]
        self._conditions += ["u.node = (select id from nodes where name = :node)"] * (filters.node is not None)
        self._conditions += ["u.model in (select value from json_each(:models))"] * (filters.model is not None)
        values = zip(values_sql(db, prices, "u.model"), Sums._fields, strict=True)
        self._values = ", ".join(f"{value} as {name}" for value, name in values)
        self._sums = sums_sql(db, prices, "u.model")
        self._whole_jobs: str | None = None
        self._run(f"create temp table groups (name, name_order, user, job, {_SUMS})")
        if by in _BY_PLACE_OR_TIME:
            self._add(
                by, self._raw_rows() if self._has_owner else self._rows_by_day(by == "node" or filters.node is not None)
            )
        elif filters.node is not None or len(period.days) < _MIN_DAYS_FOR_JOB_TOTALS:
            self._add(by, self._raw_rows())
        else:
            whole, rest = self._rows_by_job()
            self._add(by, rest, None if by == "job" else whole)
            self._whole_jobs = whole if by == "job" else None

    def add_empty(self, names: Iterable[str]) -> None:
        """Gives a group with no usage to each of these names that has none."""
        self._db.conn.execute(
            f"insert into groups (name, {_SUMS}) select value{', 0' * len(Sums._fields)} from json_each(?)"
            " where value not in (select name from groups where name is not null)",
            (json.dumps(list(names)),),
        )

    def total(self) -> Sums:
        if self._whole_jobs and not self._has_owner:
            queries = [f"select {self._sums} from ({rows}) u" for rows in self._rows_by_day(each_node=False)]
        else:
            queries = [f"select {', '.join(f'total({name})' for name in Sums._fields)} from groups"]
            queries += [f"select {self._sums} from ({self._whole_jobs}) u"] * bool(self._whole_jobs)
        parts = [Sums(*self._db.conn.execute(query, self._arguments).fetchone()) for query in queries]
        return Sums._make(map(sum, zip(*parts, strict=True)))

    def sort(self, sort: str, limit: int | None) -> int:
        """Keeps the first `limit` groups, or all, for `sorted_groups`, and returns how many it kept.

        Unknown values come last in either direction, and among equal ones the most held comes first.
        """
        column = sort.removeprefix("-")
        if column == "name":
            self._order_names()
        value = sort_value_sql(column, self._prices)
        # SQLite has `nulls last` only from 3.30. A descending order has them last anyway.
        direction, nulls_last = ("desc", "") if sort.startswith("-") else ("asc", f"({value}) is null,")
        keys = f"{value} {direction}, held desc, name"
        order = f"order by {nulls_last} {keys}"
        first = "" if limit is None else f"{order} limit {limit}"
        rows = f"select * from (select * from groups {first})"
        if self._whole_jobs:
            # These jobs all have a name, and a test for null would keep SQLite from using the index on it.
            first_jobs = f"order by {keys} limit {limit}" if first and column == "name" else first
            jobs = f"select tenant, name, name_order, {self._values} from ({self._whole_jobs}) u"
            jobs = f"select * from ({jobs}) {first_jobs}"
            rows += f" union all select name, name_order, user, job, {_SUMS} from ({jobs})"
            rows += " cross join tenants on id = tenant"
        self._run("create temp table sorted (row text not null)")
        return self._run(f"insert into sorted select {_GROUP_AS_JSON} from ({rows}) {first or order}")

    def _run(self, sql: str) -> int:
        return self._db.conn.execute(sql, self._arguments).rowcount

    def _choose_owners(self, filters: Filters) -> list[str]:
        conditions = {
            "t.user = :user": filters.user,
            "t.account = :account": filters.account,
            f"{_PARTITION} = :partition": filters.partition,
            f"{_NAMESPACE} = :namespace": filters.namespace,
            f":workload in ({_WORKLOAD_NAME}, {_WORKLOAD})": filters.workload,
        }
        given = " and ".join(condition for condition, value in conditions.items() if value is not None)
        self._run("create temp table owners (tenant integer primary key)")
        self._run(f"insert into owners select id from tenants t where {given}")
        return ["+u.tenant in owners"]

    def _filtered(self, rows: str) -> str:
        return f"select * from ({rows}) u where {' and '.join(self._conditions)}"

    def _rows_of(self, span: int, condition: str, index: str = "") -> str:
        columns = f"start, node, tenant, {MODEL} as model, {_STORED}"
        return self._filtered(f"select {columns} from usage_{span} u {index} where +tenant and {condition}")

    def _hourly_rows(self) -> str:
        return self._rows_of(HOUR, "start in (select value from json_each(:hours))")

    def _raw_rows(self) -> list[str]:
        return [self._hourly_rows(), self._rows_of(DAY, "start in (select value from json_each(:days))")]

    def _rows_by_day(self, each_node: bool) -> list[str]:
        """The period's usage in fewer rows, which do not say whose it is."""
        unsummed = "select value from json_each(:days) where not exists (select 1 from node_totals where start = value)"
        summed = (
            f"select start, node, null as tenant, model, {_STORED} from node_totals"
            f" where start in (select value from json_each(:days)) and node {'>' if each_node else '='} 0"
        )
        return [self._hourly_rows(), self._rows_of(DAY, f"start in ({unsummed})"), self._filtered(summed)]

    def _rows_by_job(self) -> tuple[str, list[str]]:
        """One row for each job whose totals lie wholly in the period, and the rows of all the other jobs."""
        owned = "tenant in owners" if self._has_owner else "true"
        is_whole = "first_start >= :first_day and last_start < :stop_day and model is not null"
        others = (
            f"select tenant from unsummed_jobs where {owned} union all select tenant from job_totals"
            f" where {owned} and not ({is_whole}) and first_start < :stop_day and last_start >= :first_day"
        )
        daily = f"tenant in ({others}) and start >= :first_day and start < :stop_day"
        whole = self._filtered(f"select * from job_totals where {owned} and {is_whole}")
        return whole, [self._hourly_rows(), self._rows_of(DAY, daily, f"indexed by usage_{DAY}_by_tenant")]

    def _add(self, by: Grouping, sources: Sequence[str], whole_jobs: str | None = None) -> None:
        """Each source is first summed by itself, mostly in the order of its index, which leaves little to sort."""
        unit = "start" if by in CALENDAR_NAMES else {"model": "model", "node": "start, node"}.get(by, "tenant")
        parts = [f"select {unit}, {self._sums} from ({rows}) u group by {unit}" for rows in sources]
        parts += [f"select tenant, {self._values} from ({whole_jobs}) u"] * bool(whole_jobs)
        key, name = _GROUPS[by]
        details = "max(t.user), max(t.job)" if by == "job" else "null, null"
        owner = "" if by in _BY_PLACE_OR_TIME else "cross join tenants t on t.id = u.tenant"
        sums = ", ".join(f"total({column})" for column in Sums._fields)
        self._run(
            f"with parts ({unit}, {_SUMS}) as ({' union all '.join(parts)})"
            f" insert into groups select {name}, null, {details}, {sums} from parts u {owner} group by {key}"
        )

    def _order_names(self) -> None:
        """The orders go through a table, because SQLite has `update ... from` only from 3.33."""
        (count,) = self._db.conn.execute("select count(*) from groups").fetchone()
        self._run("create temp table name_orders (id integer primary key, name_order)")
        for first in range(1, count + 1, _MAX_NAMES_AT_ONCE):
            (names,) = self._db.conn.execute(
                "select json_group_object(rowid, name) from groups where rowid >= ? and rowid < ? and name != ''",
                (first, first + _MAX_NAMES_AT_ONCE),
            ).fetchone()
            orders = {row: natural_order(name) for row, name in json.loads(names).items()}
            self._db.conn.execute(
                "insert into name_orders select cast(key as integer), value from json_each(?)", (json.dumps(orders),)
            )
        self._run("update groups set name_order = (select name_order from name_orders where id = groups.rowid)")


def sorted_groups(db: Connection, page: range) -> list[UsageGroup]:
    """Some of the groups that `Groups.sort` kept. This reads nothing but a temporary table."""
    (text,) = db.conn.execute(
        "select group_concat(row) from (select row from sorted where rowid > ? and rowid <= ? order by rowid)",
        (page.start, page.stop),
    ).fetchone()
    return _groups_decoder.decode(f"[{text or ''}]")
