"""The time steps of a chart, and the interface of a source of chart data."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from gpuwatch.charts.hosts import HostColumns
from gpuwatch.errors import UserError
from gpuwatch.model.charts import Column, GpuSeries, ProcessSeries, ShareSeries
from gpuwatch.model.history import UserJob
from gpuwatch.store.tiers import TIERS, Tier, floor_to
from gpuwatch.store.user_jobs import NodeSpan

MAX_RANGE_DAYS = 31
_STEPS = (10, 20, 30, 60, 120, 180, 300, 600, 1200, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 4 * 86400)
# A chart that would read more stored rows than this takes a coarser tier, so that it stays quick.
_MAX_ROWS_BEFORE_COARSER_TIER = 5000
# The coarsest tier has a row for each node-hour. A chart that would read more of those is refused.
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


class OwnerFilter(NamedTuple):
    """Selects one user's processes, or those of some jobs. Only one of the two fields is set."""

    user: str | None = None
    job_ids: frozenset[str] = frozenset()

    def matches(self, user_job: UserJob) -> bool:
        if self.user:
            return user_job.user == self.user
        return user_job.job is not None and user_job.job.id in self.job_ids


class Shares(NamedTuple):
    series: list[ShareSeries]
    reported: dict[str, set[int]]  # by node: the steps in which it has readings, with or without the owner


class ChartSource(Protocol):
    name: str

    def tiers(self, since: float) -> Sequence[Tier]:
        """The tiers that hold data as old as `since`."""

    def gpu(self, node: str, gpu: str, grid: Grid) -> tuple[GpuSeries | None, list[ProcessSeries]]:
        """`gpu` is a UUID or an index."""

    def node(self, node: str, grid: Grid) -> list[GpuSeries]: ...

    def shares(self, owner: OwnerFilter, spans: Sequence[NodeSpan], grid: Grid) -> Shares: ...

    def hosts(self, owner: OwnerFilter, spans: Sequence[NodeSpan], grid: Grid) -> list[HostColumns]: ...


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

    def is_quick(grid: Grid) -> bool:
        return grid.tier == TIERS[-1] or node_seconds / grid.tier.seconds <= _MAX_ROWS_BEFORE_COARSER_TIER

    return next(grid for grid in grids if grid.length <= points and is_quick(grid))


def add_up(columns: Sequence[Column]) -> Column:
    """Sums the columns step by step. A step is None only if it is None in all of them."""
    return [None if step.count(None) == len(step) else sum(filter(None, step)) for step in zip(*columns, strict=True)]


def latest_card(cards: Sequence[GpuSeries], gpu: str) -> GpuSeries | None:
    """The card with that UUID or index. If a card was replaced, the index names the one that was seen last."""

    def last_step(card: GpuSeries) -> int:
        means = [band.mean for band in card.readings.values()]
        return max((step for mean in means for step, value in enumerate(mean) if value is not None), default=-1)

    return max((card for card in cards if gpu in (card.uuid, str(card.index))), key=last_step, default=None)
