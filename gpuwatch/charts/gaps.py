"""The steps in which a sum over nodes is unknown, because a node that the job or user was on has no readings."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from gpuwatch.charts.grid import Grid
from gpuwatch.model.charts import NodeGap
from gpuwatch.store.user_jobs import NodeSpan

Value = TypeVar("Value")


class ChartCoverage(NamedTuple):
    gaps: list[NodeGap]
    unknown_steps: set[int]
    nodes_left_out: list[str]

    def known(self, column: Sequence[Value | None]) -> list[Value | None]:
        return [None if step in self.unknown_steps else value for step, value in enumerate(column)]


def find_coverage(stays: Iterable[NodeSpan], reported: Mapping[str, set[int]], grid: Grid) -> ChartCoverage:
    """`reported` has the steps in which each node has readings, whoever was on it.

    A node with no readings in the whole range is left out of the sums and named. The sums then cover the same nodes
    at every step, and one node that is away for repair does not empty its users' charts for weeks.
    """
    expected: dict[str, set[int]] = defaultdict(set)
    for node, since, until in stays:
        # A step counts only if the stay covers all of it, since a rollup at either end may be filed in the next.
        first, end = -((grid.start - since) // grid.step), (min(until, grid.end) - grid.start) // grid.step
        expected[node].update(range(max(0, int(first)), int(end)))
    coverage = ChartCoverage([], set(), [])
    for node, steps in sorted(expected.items()):
        if reported.get(node):
            coverage.unknown_steps.update(missing := steps - reported[node])
            coverage.gaps.extend(_gaps(node, missing, grid))
        elif steps:
            coverage.nodes_left_out.append(node)
    return coverage


def _gaps(node: str, steps: set[int], grid: Grid) -> list[NodeGap]:
    starts = sorted(step for step in steps if step - 1 not in steps)
    ends = sorted(step + 1 for step in steps if step + 1 not in steps)
    return [
        NodeGap(node=node, since=grid.start + start * grid.step, until=grid.start + end * grid.step)
        for start, end in zip(starts, ends, strict=True)
    ]
