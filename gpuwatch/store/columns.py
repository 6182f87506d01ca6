"""Merges rows of stored readings, column by column. An unknown value is None, and a row may be short."""

import operator
from collections.abc import Callable, Sequence
from itertools import zip_longest

Values = tuple[int | None, ...]


def weighted_means(rows: Sequence[Values], weights: Sequence[int]) -> Values:
    total = sum(weights)

    def mean(column: Values) -> int | None:
        if None not in column:
            return round(sum(map(operator.mul, column, weights)) / total)
        known = [(value, weight) for value, weight in zip(column, weights, strict=True) if value is not None]
        return round(sum(v * w for v, w in known) / sum(w for _, w in known)) if known else None

    return tuple(map(mean, zip_longest(*rows)))


def extremes(pick: Callable[..., int | None], rows: Sequence[Values]) -> Values:
    """`pick` is `min` or `max`."""
    return tuple(
        [
            pick([value for value in column if value is not None], default=None) if None in column else pick(column)
            for column in zip_longest(*rows)
        ]
    )
