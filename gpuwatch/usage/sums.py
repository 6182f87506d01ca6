"""The sums that every report takes over rows of usage, and their conversion to hours, kWh and cost."""

import operator
from typing import Any, NamedTuple

from gpuwatch.config.prices import PriceSettings
from gpuwatch.store.database import Connection

MILLISECONDS_PER_HOUR = 3_600_000
_JOULES_PER_KWH = 3_600_000
_STORED_COLUMNS = ("held", "used", "idle", "stalled", "stray", "unknown", "busy", "joules")
# In these queries, `u` is a row of usage.
MODEL = "(select model from gpu_models where gpu = u.gpu)"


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


def sums_sql(db: Connection, prices: PriceSettings) -> str:
    """The columns of `Sums`, for a query that groups rows of usage."""
    stored = ", ".join(f"total({column})" for column in _STORED_COLUMNS)
    if not prices.gpu_hour:
        return f"{stored}, 0, 0"

    def price_of(model: str | None) -> str:
        price = prices.gpu_hour_price(model)
        return "null" if price is None else repr(float(price))

    # Agents choose the models' names, so SQLite quotes them.
    quoted = db.conn.execute("select distinct model, quote(model) from gpu_models")
    cases = " ".join(f"when {literal} then {price_of(model)}" for model, literal in quoted)
    price = f"(case {MODEL} {cases} else {price_of(None)} end)" if cases else price_of(None)
    return f"{stored}, total(held * ({price} is not null)), total(held * {price})"


def hours(milliseconds: float) -> float:
    return round(milliseconds / MILLISECONDS_PER_HOUR, 6)


def kwh(joules: float) -> float:
    return round(joules / _JOULES_PER_KWH, 6)
