"""The steps of a chart, and what a source of figures must offer."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from gpuwatch.errors import UserError
from gpuwatch.model.charts import Column, GpuSeries, ProcessSeries, ShareSeries
from gpuwatch.store.tiers import TIERS, Tier, floor_to

MAX_RANGE_DAYS = 31
_STEPS = (10, 20, 30, 60, 120, 180, 300, 600, 1200, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 4 * 86400)
# Stored rows for one chart. Above the first a coarser step is taken, and above the second it is refused.
_ROWS_WANTED = 5000
MAX_NODE_HOURS = 25_000


class Unavailable(Exception):
    """The source cannot answer now. The message is a sentence for the chart."""


class Grid(NamedTuple):
    start: int
    step: int
    length: int
    tier: Tier

    @property
    def end(self) -> int:
        return self.start + self.step * self.length

    @property
    def times(self) -> list[int]:
        return list(range(self.start, self.end, self.step))

    def column(self) -> Column:
        return [None] * self.length


class Stay(NamedTuple):
    """A job's or a user's time on one node."""

    node: str
    since: float
    until: float


class Whose(NamedTuple):
    """One of the two is set."""

    user: str | None = None
    job_ids: frozenset[str] = frozenset()


class Source(Protocol):
    name: str

    def tiers(self, since: float) -> Sequence[Tier]:
        """Those that reach back that far."""

    def gpu(self, node: str, gpu: str, grid: Grid) -> tuple[GpuSeries | None, list[ProcessSeries]]:
        """`gpu` is a UUID or an index."""

    def node(self, node: str, grid: Grid) -> list[GpuSeries]: ...

    def shares(self, whose: Whose, stays: Sequence[Stay], grid: Grid) -> list[ShareSeries]: ...


def check_range(since: float, until: float) -> None:
    if until - since > MAX_RANGE_DAYS * 86400 + 1:
        raise UserError(f"a chart covers at most {MAX_RANGE_DAYS} days")


def plan(since: float, until: float, points: int, tiers: Sequence[Tier], node_seconds: float) -> Grid:
    """The finest grid of at most `points` steps that is quick to fill. `node_seconds` is how much is to be read."""
    if node_seconds > MAX_NODE_HOURS * 3600:
        raise UserError(
            f"that is {node_seconds / 3600:,.0f} node-hours, and a chart covers at most {MAX_NODE_HOURS:,};"
            " choose a shorter range"
        )
    grids = []
    for step in _STEPS:
        if fitting := [tier for tier in tiers if step % tier.seconds == 0]:
            start = floor_to(since, step)
            grids.append(Grid(start, step, max(1, math.ceil((until - start) / step)), fitting[-1]))
    return next(
        grid
        for grid in grids
        if grid.length <= points and (node_seconds / grid.tier.seconds <= _ROWS_WANTED or grid.tier == TIERS[-1])
    )


def add_up(columns: Sequence[Column]) -> Column:
    """Null where all are."""
    return [None if step.count(None) == len(step) else sum(filter(None, step)) for step in zip(*columns, strict=True)]


def latest_card(cards: Sequence[GpuSeries], gpu: str) -> GpuSeries | None:
    """An index may have had several cards."""

    def last_step(card: GpuSeries) -> int:
        means = [band.mean for band in card.readings.values()]
        return max((step for mean in means for step, value in enumerate(mean) if value is not None), default=-1)

    return max((card for card in cards if gpu in (card.uuid, str(card.index))), key=last_step, default=None)
