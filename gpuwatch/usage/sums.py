"""The sums that every report takes over rows of usage, and their conversion to hours, kWh and cost."""

import operator
from typing import Any, NamedTuple

from gpuwatch.config.prices import PriceSettings
from gpuwatch.store.database import Connection
from gpuwatch.store.usage_totals import SUMMED_COLUMNS

MILLISECONDS_PER_HOUR = 3_600_000
_JOULES_PER_KWH = 3_600_000


class Sums(NamedTuple):
    """GPU-milliseconds, but for `joules` and `price`."""

    held: float = 0
    used: float = 0
    idle: float = 0
    stalled: float = 0
    stray: float = 0
    unknown: float = 0
    busy: float = 0
    joules: float = 0
    priced: float = 0  # held on models that have a price
    price: float = 0  # that time, multiplied by each model's price for an hour

    def plus(self, other: "Sums") -> "Sums":
        return Sums._make(map(operator.add, self, other))

    @property
    def wasted(self) -> float:
        return self.idle + self.stalled + self.stray

    @property
    def utilization(self) -> float | None:
        return round(100 * self.busy / (self.held - self.unknown), 1) if self.held > self.unknown else None

    def cost(self, prices: PriceSettings) -> float | None:
        """None where no price applies to any of it."""
        if not prices.any_set or (self.held and not self.priced and (prices.kwh is None or not self.joules)):
            return None
        return round(self.price / MILLISECONDS_PER_HOUR + kwh(self.joules) * (prices.kwh or 0), 4)

    def usage_fields(self, prices: PriceSettings) -> dict[str, Any]:
        return {
            "held_hours": hours(self.held),
            "used_hours": hours(self.used),
            "wasted_hours": hours(self.wasted),
            "idle_hours": hours(self.idle),
            "stalled_hours": hours(self.stalled),
            "stray_hours": hours(self.stray),
            "unknown_hours": hours(self.unknown),
            "mean_utilization": self.utilization,
            "energy_kwh": kwh(self.joules) if self.joules else None,
            "weighted_hours": None if self.held and self.utilization is None else hours(self.busy),
            "cost": self.cost(prices),
            "unpriced_hours": hours(self.held - self.priced) if prices.gpu_hour else None,
        }


def values_sql(db: Connection, prices: PriceSettings, model: str) -> list[str]:
    """The SQL of each field of `Sums` for one row of usage. `model` is the SQL of that row's GPU model."""
    if not prices.gpu_hour:
        return [*SUMMED_COLUMNS, "0", "0"]

    def price_of(name: str | None) -> str:
        price = prices.gpu_hour_price(name)
        return "null" if price is None else repr(float(price))

    # Agents choose the models' names, so SQLite quotes them.
    quoted = db.conn.execute("select distinct model, quote(model) from gpu_models")
    cases = " ".join(f"when {literal} then {price_of(name)}" for name, literal in quoted)
    price = f"(case {model} {cases} else {price_of(None)} end)" if cases else price_of(None)
    return [*SUMMED_COLUMNS, f"held * ({price} is not null)", f"held * coalesce({price}, 0)"]


def sums_sql(db: Connection, prices: PriceSettings, model: str) -> str:
    """The columns of `Sums`, for a query that groups rows of usage."""
    return ", ".join(f"total({value})" for value in values_sql(db, prices, model))


def sort_value_sql(column: str, prices: PriceSettings) -> str:
    """What one of SORT_COLUMNS sorts by, from columns that are named as in `Sums`. It is null where `Sums` has None."""
    has_price = "not held or priced" + ("" if prices.kwh is None else " or joules")
    cost = f"price / {MILLISECONDS_PER_HOUR}.0 + joules * {(prices.kwh or 0) / _JOULES_PER_KWH!r}"
    return {
        "name": "name_order",
        "weighted": "case when held > unknown then busy end",
        "wasted": "idle + stalled + stray",
        "utilization": "case when held > unknown then 1.0 * busy / (held - unknown) end",
        "kwh": "nullif(joules, 0)",
        "cost": f"case when {has_price} then {cost} end" if prices.any_set else "null",
    }.get(column, column)


def hours(milliseconds: float) -> float:
    return round(milliseconds / MILLISECONDS_PER_HOUR, 6)


def kwh(joules: float) -> float:
    return round(joules / _JOULES_PER_KWH, 6)
