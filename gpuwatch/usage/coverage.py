"""How much of a report's period the nodes recorded, and how much is missing."""

import json
import math
from collections.abc import Collection
from typing import NamedTuple

from gpuwatch.store.database import Connection
from gpuwatch.store.tiers import EACH, floor_to
from gpuwatch.store.usage_tables import DAY, HOUR
from gpuwatch.usage.groups import Period


class CapacityTotals(NamedTuple):
    """GPU-milliseconds, but for `joules`, which is all that the GPUs drew."""

    observed: float = 0
    missing: float = 0
    joules: float = 0


def _sum_of(column: str, since: str = ":from_day") -> str:
    """The SQL of a sum over the rows that the node `n` has for itself."""
    return (
        f"((select coalesce(sum({column}), 0) from usage_{DAY} indexed by usage_{DAY}_of_nodes"
        f" where gpu = 0 and node = n.id and start >= max({since}, :first_day) and start < :stop_day)"
        f" + case when :hours = '[]' then 0 else (select coalesce(sum({column}), 0) from usage_{HOUR}"
        f" where start in (select value from json_each(:hours)) and gpu = 0 and node = n.id and start >= {since}) end)"
    )


# The time before a node's first record is not an outage.
_MISSING = f"max(0, gpus * (:until - max(:since, first)) * 1000 - {_sum_of('held')})"


def choose_nodes(db: Connection, period: Period, only: str | None, expected: Collection[str]) -> None:
    """Notes the nodes that should have been reporting, in a temporary table that the other functions here read."""
    db.conn.execute(
        "create temp table expected_nodes as select id, name,"
        " (select count(distinct position) from gpus where node = nodes.id) gpus, min(start) first"
        " from nodes join received on node = id where name = coalesce(?, name) group by id"
        f" having first < ? and (max(stop) > ? or name in {EACH})",
        (only, period.until, period.since, json.dumps(list(expected))),
    )


def coverage_by_node(db: Connection, period: Period, recorded: tuple[float, float]) -> dict[str, CapacityTotals]:
    """Time counts as missing only within `recorded`, the part of the period that history still covers."""
    # JSON would round the missing time, so that travels as text with all its digits.
    values = f"{_sum_of('held', '0')}, quote({_MISSING}), {_sum_of('joules', '0')}"
    (text,) = db.conn.execute(
        f"select json_group_array(json_array(name, {values})) from expected_nodes n", _arguments(period, recorded)
    ).fetchone()
    return {
        name: CapacityTotals(observed, float(missing), joules) for name, observed, missing, joules in json.loads(text)
    }


def coverage_in(db: Connection, period: Period, span: tuple[float, float]) -> CapacityTotals:
    """The time of all nodes together, in some of the period's days."""
    query = f"select total({_sum_of('held')}), total({_MISSING}) from expected_nodes n"
    days = range(period.days.start, min(period.days.stop, math.ceil(span[1])), DAY)
    hours = [hour for hour in period.hours if floor_to(span[0], DAY) <= hour < span[1]]
    return CapacityTotals(*db.conn.execute(query, _arguments(Period(*span, days, hours), span)).fetchone())


def _arguments(period: Period, span: tuple[float, float]) -> dict[str, object]:
    return {
        "since": span[0],
        "until": span[1],
        "from_day": floor_to(span[0], DAY),
        "first_day": period.days.start,
        "stop_day": period.days.stop,
        "hours": json.dumps(period.hours),
    }
