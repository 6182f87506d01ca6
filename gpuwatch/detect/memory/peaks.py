"""Finds the peak that a holder keeps coming back to, such as an evaluation's. Sizes are MiB."""

import math
from itertools import pairwise
from statistics import median

from msgspec import Struct

from gpuwatch.detect.memory.history import History

MIN_HEIGHT = 256  # above the present use; less is the allocator's breathing
# Peaks are the same event when they get this far up towards the highest of them.
_ALIKE = 0.75
# A peak that has missed this many turns belonged to an earlier phase of the job.
_MISSED_TURNS = 3
_MIN_MEMORY_SECONDS = 120
_LEVEL_BEFORE = 3  # samples; a peak that comes sooner is part of the start, such as autotuning


class RecurringPeak(Struct, frozen=True, array_like=True):
    size: int
    count: int
    period: float
    last_at: float


def find_recurring_peak(history: History, size: int, now: float) -> RecurringPeak | None:
    """The highest peak over `size` that has come and gone at least twice, and is due to come again."""
    above = size + MIN_HEIGHT
    buckets = history.buckets(-math.inf, math.inf)
    # The very highest may be a one-off, such as autotuning at the start, so lower ones get their turn.
    top = max((high for _, _, high in buckets), default=0)
    while top > above:
        line = max(above, size + _ALIKE * (top - size))
        visits = _visits(buckets, line, back_to=(size + line) / 2)
        if len(visits) > 1:
            period = median(after - before for (before, _), (after, _) in pairwise(visits[-6:]))
            last_at = visits[-1][0]
            if now - last_at <= max(_MISSED_TURNS * period, _MIN_MEMORY_SECONDS):
                return RecurringPeak(sorted(high for _, high in visits)[-2], len(visits), period, last_at)
        top = max((high for _, _, high in buckets if high <= line), default=0)
    return None


def find_glimpsed_peak(history: History, size: int, now: float) -> RecurringPeak | None:
    """A peak that just one of some sparse samples caught, in a job that is otherwise level.

    It is briefer than the time between samples, so its other turns may all have been missed. Its period is a guess:
    the time that the job had run without it.
    """
    buckets = history.buckets(-math.inf, math.inf)
    above = [index for index, (_, _, high) in enumerate(buckets) if high > size + MIN_HEIGHT]
    if len(above) != 1 or above[0] < _LEVEL_BEFORE:
        return None
    time, low, high = buckets[above[0]]
    settled = all(abs(held - size) <= (high - size) / 4 for _, _, held in buckets[above[0] - _LEVEL_BEFORE : above[0]])
    period = time - buckets[0][0]
    is_due = now - time <= _MISSED_TURNS * period
    return RecurringPeak(high, 1, period, time) if low == high and settled and is_due else None


def _visits(buckets: list[tuple[int, int, int]], line: float, back_to: float) -> list[tuple[int, int]]:
    """The time and height of each separate rise above `line`."""
    visits: list[tuple[int, int]] = []
    came_down = True
    for time, low, high in buckets:
        if high > line and came_down:
            visits.append((time, high))
            came_down = False  # this bucket's low may lie before its high
            continue
        if high > line:
            visits[-1] = visits[-1][0], max(visits[-1][1], high)
        came_down = came_down or low < back_to
    return visits
