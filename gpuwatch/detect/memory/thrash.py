"""Finds a leak under a thrashing allocator, where too few troughs are sampled to draw a floor. Sizes are MiB.

A tensor that is regrown by copying leaves ever larger blocks in the cache, until the allocator frees them all and
starts over. Its first climb is smooth and ever steeper, which no load or warm-up is. After that, it is enough that the
memory keeps falling, and less far than it did.
"""

from itertools import pairwise

from gpuwatch.detect.memory.history import Tier, work_during
from gpuwatch.detect.memory.trend import MIN_TREND_BUCKETS, MIN_TREND_SECONDS, Trend

_MIN_RUN_UP_RISES = 4  # the run-up is the climb before the first fall
_MIN_RUN_UP_SPEEDUP = 1.3  # how much more the run-up's second half rises than its first
_MAX_STEP_RUN_UP_FRACTION = 0.6  # a larger step is one allocation and not a climb
_MIN_FALLS = 3
# Fractions of the whole swing: the depth of a fall, the troughs' height above the start, and their rise over time.
_MIN_FALL_FRACTION, _MIN_KEPT_FRACTION, _MIN_TROUGH_GAIN_FRACTION = 0.15, 0.08, 0.05
_ASSUMED_SPREAD = 0.4  # wide, since the rate comes from only one or two troughs


def find_thrash(tier: Tier, min_rise: float) -> Trend | None:
    times, lows, highs = tier.times, tier.lows, tier.highs
    if len(times) < MIN_TREND_BUCKETS or min(lows[-_MIN_RUN_UP_RISES:]) - min(lows) < min_rise:
        return None
    falls = _falls(tier, _MIN_FALL_FRACTION * (max(highs) - min(lows)))
    if len(falls) < _MIN_FALLS or (start := _run_up_start(highs[: falls[0]])) is None:
        return None
    base, swing, span = highs[start], max(highs) - highs[start], times[-1] - times[start]
    halfway = (falls[0] + len(lows)) // 2
    earlier, later = min(lows[falls[0] : halfway]), min(lows[halfway:])
    stays_up = earlier - base >= _MIN_KEPT_FRACTION * swing and later - base >= min_rise
    troughs_rise = later - earlier >= _MIN_TROUGH_GAIN_FRACTION * swing
    if not (stays_up and troughs_rise) or falls[-1] < halfway or span < MIN_TREND_SECONDS:
        return None
    # The steepest line from the start that no later reading undercuts.
    rate = min((lows[index] - base) / (times[index] - times[start]) for index in range(falls[0], len(lows)))
    return Trend(
        since=times[start],
        until=times[-1],
        base=base,
        level=base + rate * span,
        rate=rate,
        acceleration=0,
        pause=max(times[after] - times[before] for before, after in pairwise(falls)),
        rises=_MIN_FALLS,
        spread=_ASSUMED_SPREAD,
        excess=max(0, swing - rate * span),
        peaks_are_cache=True,
        limit=None,
        work=work_during(tier.work[start:]),
        of_peaks=False,
    )


def _falls(tier: Tier, depth: float) -> list[int]:
    """The buckets in which memory fell. One fall can show in two buckets, so the next counts only after a rise."""
    falls: list[int] = []
    for index in range(1, len(tier.lows)):
        again = falls and falls[-1] == index - 1 and tier.highs[index] < tier.lows[index - 1] + depth
        if tier.lows[index] < tier.highs[index - 1] - depth and not again:
            falls.append(index)
    return falls


def _run_up_start(sizes: list[int]) -> int | None:
    """Where the ever steeper climb that ends these sizes began, if there is one."""
    steps = [after - before for before, after in pairwise(sizes)]
    # Sampling aliases with the job's steps and makes rises uneven, so a run-up twice as long is tried too.
    counts = (_MIN_RUN_UP_RISES, 2 * _MIN_RUN_UP_RISES)
    count = next((count for count in counts if count <= len(steps) and _accelerates(steps[-count:])), 0)
    if not count:
        return None
    start = len(steps) - count
    while start and 0 < steps[start - 1] <= max(steps[start : start + 2]):
        start -= 1
    return start


def _accelerates(steps: list[int]) -> bool:
    half = len(steps) // 2
    smooth = min(steps) >= 0 and min(steps[1:]) > 0 and max(steps) <= _MAX_STEP_RUN_UP_FRACTION * sum(steps)
    return smooth and sum(steps[half:]) >= _MIN_RUN_UP_SPEEDUP * sum(steps[:half])
