"""Tells a steady climb from steps, spikes and noise. Sizes are MiB.

A leak is memory that is never given back, so the test looks at the floor: at each time, the least that has been held
since. Ramps, stairs, saw teeth and a thrashing allocator all have a floor that rises along a line. The floor of a
healthy job is flat, or rises in a few steps, or levels off.
"""

import math
from bisect import bisect_left
from itertools import pairwise

from msgspec import Struct

from gpuwatch.detect.memory.history import MemoryTier

# A shorter climb may be a model's load or one evaluation pass.
_MIN_SECONDS = 40
_MIN_BUCKETS = 9
# Healthy jobs take up to six allocator steps at even times. Unequal rises count as fewer than their number.
_MIN_RISES = 7
# The floor's rise in the slowest third of the span, as a fraction of that in the fastest. A leak rises throughout.
_MIN_SLOWEST_THIRD_FRACTION = 0.5
_JITTER_MIB = 4  # allocators move in 2 MiB pages


class Trend(Struct, array_like=True):
    since: float
    until: float
    base: int  # the floor at `since`
    level: float  # the floor at `until`
    rate: float  # MiB a second
    pause: float  # the longest wait for a rise: an epoch, or a saw tooth
    spread: float  # how far the rates of the thirds differ from `rate`, as a fraction of it
    excess: float  # how far above the floor the peaks stand, if they rise with it
    remaining: float  # how much more it will rise if it keeps slowing as it has; infinite if it is not slowing
    worked: bool  # the process ran kernels in both halves of the span, or NVML cannot say

    @property
    def span(self) -> float:
        return self.until - self.since


class _Floor:
    """The points that nothing later undercuts, joined by straight lines."""

    def __init__(self, times: list[int], sizes: list[int]) -> None:
        self.buckets = [len(sizes) - 1]
        below = sizes[-1] - _JITTER_MIB
        for index in range(len(sizes) - 2, -1, -1):
            if sizes[index] < below and times[index] < times[self.buckets[-1]]:
                self.buckets.append(index)
                below = sizes[index] - _JITTER_MIB
        self.buckets.reverse()
        self.times = [times[index] for index in self.buckets]
        self.sizes = [sizes[index] for index in self.buckets]

    def at(self, time: float) -> float:
        after = max(1, bisect_left(self.times, time))
        share = (time - self.times[after - 1]) / (self.times[after] - self.times[after - 1])
        return self.sizes[after - 1] + share * (self.sizes[after] - self.sizes[after - 1])

    def thirds(self, first: int) -> tuple[float, float, float]:
        start, third = self.times[first], (self.times[-1] - self.times[first]) / 3
        one, two = self.at(start + third), self.at(start + 2 * third)
        return one - self.sizes[first], two - one, self.sizes[-1] - two

    def rises(self, first: int, pause: float) -> float:
        """The number of equal rises that would be as strong evidence as those from this point on.

        One step often spans two samples, so rises within a quarter of the longest pause count as one.
        """
        steps: list[int] = []
        began = float("-inf")
        for corner in range(first, len(self.times) - 1):
            if self.times[corner] - began > pause / 4:
                began = self.times[corner]
                steps.append(0)
            steps[-1] += self.sizes[corner + 1] - self.sizes[corner]
        return sum(steps) ** 2 / sum(step * step for step in steps)


def find_trend(tier: MemoryTier, min_rise: float) -> Trend | None:
    """The longest steady climb that reaches the tier's newest bucket."""
    if tier.lows[-1] - min(tier.lows) < min_rise:
        return None  # nearly every call ends here
    floor = _Floor(tier.times, tier.lows)
    pauses = [after - before for before, after in pairwise(floor.times)]
    for first in range(len(floor.times) - int(_MIN_RISES)):
        rise, span = floor.sizes[-1] - floor.sizes[first], floor.times[-1] - floor.times[first]
        if rise < min_rise or span < _MIN_SECONDS or len(tier.times) - floor.buckets[first] < _MIN_BUCKETS:
            break
        thirds = floor.thirds(first)
        is_even = min(thirds) >= _MIN_SLOWEST_THIRD_FRACTION * max(thirds)
        if is_even and floor.rises(first, pause := max(pauses[first:])) >= _MIN_RISES:
            return _describe(tier, floor, first, pause)
    return None


def _describe(tier: MemoryTier, floor: _Floor, first: int, pause: float) -> Trend:
    since, until = floor.times[first], floor.times[-1]
    third, thirds = (until - since) / 3, floor.thirds(first)
    # Start-up can inflate the first third, and readings that will yet be undercut the last, so the median is used.
    rate = sorted(thirds)[1] / third
    corners = zip(floor.times[first:], floor.sizes[first:], strict=True)
    level = min(size + rate * (until - time) for time, size in corners if time >= until - third)

    start, middle, last = (bisect_left(tier.times, since + part * third) for part in range(3))
    # Peaks that stay level while the floor rises are the allocator's cache, which it frees when it must.
    peaks_rise = max(tier.highs[last:]) - max(tier.highs[start : max(last, middle + 1)]) > rate * third / 2
    lately = zip(tier.times[last:], tier.highs[last:], strict=True)
    width = (until - since) / (len(tier.times) - start - 1)
    excess = max(high - level - rate * (time + width - until) for time, high in lately)

    early, mid, late = thirds
    slowdown = max(mid / early, late / mid)
    halfway = (start + len(tier.times)) // 2
    return Trend(
        since=since,
        until=until,
        base=floor.sizes[first],
        level=level,
        rate=rate,
        pause=pause,
        spread=(max(thirds) - min(thirds)) / (2 * rate * third),
        excess=max(0, excess) if peaks_rise else 0,
        remaining=late * slowdown / (1 - slowdown) if slowdown < 1 else math.inf,
        worked=any(tier.worked[start:halfway]) and any(tier.worked[halfway:]),
    )
