"""The memory rules that Prometheus users write, for the forecast to be compared with."""

from collections.abc import Callable, Iterator, Sequence
from statistics import linear_regression
from typing import NamedTuple

FULL_CARD_FRACTION = 0.9
WINDOW_SECONDS, AHEAD_SECONDS, FOR_SECONDS = 600, 1800, 60
EVALUATION_SECONDS = 10


class Reading(NamedTuple):
    at: float
    used: float
    total: float


# A rule yields the times at which it is firing for one card.
Rule = Callable[[Sequence[Reading]], Iterator[float]]


def full_card(series: Sequence[Reading]) -> Iterator[float]:
    """`used / total >= 0.9`"""
    return (at for at, used, total in series if used >= FULL_CARD_FRACTION * total)


def predict_linear(series: Sequence[Reading]) -> Iterator[float]:
    """`predict_linear(used[10m], 1800) > total` with `for: 1m`. It looks as far ahead as `oom_risk` does."""
    first, evaluated_at, pending_since = 0, float("-inf"), None
    for last, (now, _, total) in enumerate(series):
        if now - evaluated_at < EVALUATION_SECONDS:
            continue
        evaluated_at = now
        while series[first].at <= now - WINDOW_SECONDS:
            first += 1
        times, sizes, _ = zip(*series[first : last + 1], strict=True)
        line = linear_regression(times, sizes) if times[0] < now else None
        if line is None or line.intercept + line.slope * (now + AHEAD_SECONDS) <= total:
            pending_since = None
        elif pending_since is None:
            pending_since = now
        elif now - pending_since >= FOR_SECONDS:
            yield now


RULES: dict[str, Rule] = {"90% rule": full_card, "`predict_linear`": predict_linear}
