"""Finds the peak that a process keeps coming back to, such as an evaluation's. Sizes are MiB."""

import math
from itertools import pairwise
from statistics import median

from msgspec import Struct

from gpuwatch.detect.memory.history import MemoryHistory

MIN_PEAK_HEIGHT_MIB = 256  # above the present size; the allocator's cache varies by less in normal use
# Peaks that reach this fraction of the highest one's height count as repeats of it.
_SAME_PEAK_MIN_HEIGHT_FRACTION = 0.75
# A peak that has been absent for this many periods belonged to an earlier phase of the job.
_MAX_MISSED_PERIODS = 3
_MIN_REMEMBERED_SECONDS = 120
_MIN_LEVEL_BUCKETS_BEFORE = 3  # an earlier peak is part of start-up, such as autotuning


class RecurringPeak(Struct, frozen=True, array_like=True):
    size: int
    count: int
    period: float
    last_at: float


def find_recurring_peak(history: MemoryHistory, size: int, now: float) -> RecurringPeak | None:
    """The highest peak over `size` that has come and gone at least twice, and is due to come again."""
    above = size + MIN_PEAK_HEIGHT_MIB
    buckets = history.buckets(-math.inf, math.inf)
    # The highest peak may be a one-off, such as autotuning at start-up, so lower ones are tried too.
    top = max((high for _, _, high in buckets), default=0)
    while top > above:
        line = max(above, size + _SAME_PEAK_MIN_HEIGHT_FRACTION * (top - size))
        crossings = _crossings(buckets, line, back_to=(size + line) / 2)
        if len(crossings) > 1:
            period = median(after - before for (before, _), (after, _) in pairwise(crossings[-6:]))
            last_at = crossings[-1][0]
            if now - last_at <= max(_MAX_MISSED_PERIODS * period, _MIN_REMEMBERED_SECONDS):
                return RecurringPeak(sorted(high for _, high in crossings)[-2], len(crossings), period, last_at)
        top = max((high for _, _, high in buckets if high <= line), default=0)
    return None


def find_peak_seen_once(history: MemoryHistory, size: int, now: float) -> RecurringPeak | None:
    """A peak that just one of some sparse samples caught, in a job that is otherwise level.

    It is briefer than the time between samples, so its repeats may all have been missed. Its period is a guess:
    the time that the job had run without it.
    """
    buckets = history.buckets(-math.inf, math.inf)
    above = [index for index, (_, _, high) in enumerate(buckets) if high > size + MIN_PEAK_HEIGHT_MIB]
    if len(above) != 1 or above[0] < _MIN_LEVEL_BUCKETS_BEFORE:
        return None
    time, low, high = buckets[above[0]]
    settled = all(
        abs(held - size) <= (high - size) / 4 for _, _, held in buckets[above[0] - _MIN_LEVEL_BUCKETS_BEFORE : above[0]]
    )
    period = time - buckets[0][0]
    is_due = now - time <= _MAX_MISSED_PERIODS * period
    return RecurringPeak(high, 1, period, time) if low == high and settled and is_due else None


def _crossings(buckets: list[tuple[int, int, int]], line: float, back_to: float) -> list[tuple[int, int]]:
    """The time and height of each separate rise above `line`."""
    crossings: list[tuple[int, int]] = []
    came_down = True
    for time, low, high in buckets:
        if high > line and came_down:
            crossings.append((time, high))
            came_down = False  # this bucket's low may lie before its high
            continue
        if high > line:
            crossings[-1] = crossings[-1][0], max(crossings[-1][1], high)
        came_down = came_down or low < back_to
    return crossings
