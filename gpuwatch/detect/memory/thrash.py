"""Finds a leak under a thrashing allocator, where too few troughs are sampled to draw a floor. Sizes are MiB.

A tensor that is regrown by copying leaves ever larger blocks in the cache, until the allocator frees them all and
starts over. Its first climb is smooth and ever steeper, which no load or warm-up is. After that, it is enough that the
memory keeps falling, and less far than it did.
"""

from itertools import pairwise

from gpuwatch.detect.memory.history import Tier, work_during
from gpuwatch.detect.memory.trend import MIN_BUCKETS, MIN_SECONDS, Trend

_RUN_UP = 4  # rises before the first fall
_QUICKENING = 1.3  # of the run-up's second half against its first
_LARGEST_STEP = 0.6  # of the run-up; more is a jump
_MIN_FALLS = 3
# As shares of the whole swing: what counts as a fall, how far above the start each ends, and what the troughs gain.
_FALL, _KEPT, _GAIN = 0.15, 0.08, 0.05
_SPREAD = 0.4  # the pace rests on one or two troughs


def find_thrash(tier: Tier, least_rise: float) -> Trend | None:
    times, lows, highs = tier.times, tier.lows, tier.highs
    if len(times) < MIN_BUCKETS or min(lows[-_RUN_UP:]) - min(lows) < least_rise:
        return None
    falls = _falls(tier, _FALL * (max(highs) - min(lows)))
    if len(falls) < _MIN_FALLS or (start := _run_up_start(highs[: falls[0]])) is None:
        return None
    base, swing, span = highs[start], max(highs) - highs[start], times[-1] - times[start]
    halfway = (falls[0] + len(lows)) // 2
    earlier, later = min(lows[falls[0] : halfway]), min(lows[halfway:])
    rising = earlier - base >= _KEPT * swing and later - earlier >= _GAIN * swing and later - base >= least_rise
    if not rising or falls[-1] < halfway or span < MIN_SECONDS:
        return None
    # The steepest line from the start that no later reading undercuts.
    rate = min((lows[index] - base) / (times[index] - times[start]) for index in range(falls[0], len(lows)))
    return Trend(
        since=times[start],
        until=times[-1],
        base=base,
        level=base + rate * span,
        rate=rate,
        quickening=0,
        pause=max(times[after] - times[before] for before, after in pairwise(falls)),
        rises=_MIN_FALLS,
        spread=_SPREAD,
        excess=max(0, swing - rate * span),
        elastic=True,
        limit=None,
        work=work_during(tier.work[start:]),
        of_peaks=False,
    )


def _falls(tier: Tier, depth: float) -> list[int]:
    """One fall shows against both the bucket before it and its own, so the next counts only after a new rise."""
    falls: list[int] = []
    for index in range(1, len(tier.lows)):
        again = falls and falls[-1] == index - 1 and tier.highs[index] < tier.lows[index - 1] + depth
        if tier.lows[index] < tier.highs[index - 1] - depth and not again:
            falls.append(index)
    return falls


def _run_up_start(sizes: list[int]) -> int | None:
    """Where the ever steeper climb that ends these sizes began, if there is one."""
    steps = [after - before for before, after in pairwise(sizes)]
    # Samples beat against the job's steps, which a longer stretch evens out.
    count = next((count for count in (_RUN_UP, 2 * _RUN_UP) if count <= len(steps) and _quickens(steps[-count:])), 0)
    if not count:
        return None
    start = len(steps) - count
    while start and 0 < steps[start - 1] <= max(steps[start : start + 2]):
        start -= 1
    return start


def _quickens(steps: list[int]) -> bool:
    half = len(steps) // 2
    smooth = min(steps) >= 0 and min(steps[1:]) > 0 and max(steps) <= _LARGEST_STEP * sum(steps)
    return smooth and sum(steps[half:]) >= _QUICKENING * sum(steps[:half])
