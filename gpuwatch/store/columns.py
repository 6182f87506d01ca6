"""Merges rows of stored readings, column by column. An unknown value is None, and a row may be short."""

import operator
from collections.abc import Callable, Sequence
from itertools import zip_longest

ColumnValues = tuple[int | None, ...]


def weighted_means(rows: Sequence[ColumnValues], weights: Sequence[int]) -> ColumnValues:
    total, count = sum(weights), len(rows)
    means: list[int | None] = []
    for column in zip_longest(*rows):
        if column.count(column[0]) == count:  # such as a limit, or a reading that the card lacks
            means.append(column[0])
        elif None not in column:
            means.append(round(sum(map(operator.mul, column, weights)) / total))
        else:
            known = [(value, weight) for value, weight in zip(column, weights, strict=True) if value is not None]
            means.append(round(sum(v * w for v, w in known) / sum(w for _, w in known)))
    return tuple(means)


def extremes(pick: Callable[..., int | None], rows: Sequence[ColumnValues]) -> ColumnValues:
    """`pick` is `min` or `max`."""
    count = len(rows)
    picked: list[int | None] = []
    for column in zip_longest(*rows):
        if not (unknown := column.count(None)):
            picked.append(pick(column))
        else:
            picked.append(None if unknown == count else pick(value for value in column if value is not None))
    return tuple(picked)
