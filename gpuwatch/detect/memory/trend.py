"""Tells a steady climb from steps, spikes and noise. Sizes are MiB.

A leak is memory that is never given back, so the test looks at the floor: at each time, the least that has been held
since. Ramps, stairs, saw teeth and a thrashing allocator all have a floor that rises along a line. The floor of a
healthy job is flat, or rises in a few uneven steps, or levels off.
"""

from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise
from statistics import correlation

from msgspec import Struct, structs

from gpuwatch.detect.memory.history import Tier, work_during

# A shorter climb may be a warm-up or one evaluation pass.
MIN_TREND_SECONDS = 40
MIN_TREND_BUCKETS = 10
_NEWEST_BUCKETS = 4  # a climb must have made half of the minimum rise before this many newest buckets
# Unequal rises count as fewer: six, of which one is three times the others, count as 4.6.
_MIN_RISES = 6
# Fewer rises are enough if they are equal, as when one block is kept after each epoch. A job with phases makes three.
_MIN_STAIRS = 4
_MAX_STAIR_SIZE_RATIO = 1.2
_STAIR_COUNT_SLACK = 0.2  # stairs that differ a little count for a little under their number
_MAX_STAIR_WAIT_RATIO = 3  # a cache that follows the longest batch also takes equal steps, but at uneven times
# Peaks climb now and then in any job whose cache follows its longest batch, so they must do so more often.
_MIN_PEAK_RISES = 9
# A series that wanders above its floor can draw a rising floor by chance, so it needs more rises.
_RISES_PER_ROUGHNESS = 16
_MAX_ROUGHNESS = 0.35
_MIN_SWINGING_BUCKET_FRACTION = 0.75  # only then are the buckets' lows independent samples
_MIN_T_STATISTIC = 6.5  # Student's t. The test runs every few seconds for weeks, so it is far above the textbook's 2.
# Bounds on the floor's rise in each third of the span, as a ratio to the median third. A leak rises throughout.
_MIN_THIRD_RATIO, _MAX_THIRD_RATIO = 0.5, 2.2
_MAX_PAUSE_SPAN_FRACTION = 0.4  # a longer pause separates single steps, as of a cache that follows the longest batch
# A climb is curved when its rate changes by this ratio from each third to the next. The bound for slowing can be
# slight, because a slight slowing only puts the limit far away.
_SLOWING_BELOW_RATIO, _ACCELERATING_ABOVE_RATIO = 0.99, 1.07
_MIN_ACCELERATING_RISES = 9  # with fewer, an acceleration is probably chance
_MAX_DIP_BUCKET_FRACTION = 0.2  # dips that are more frequent than this are the floor itself
_FREED_BELOW_RISE_FRACTION = 0.2  # dips that come this close to the starting size mean that only peaks rise
_JITTER_MIB = 4  # allocators move in 2 MiB pages


class Trend(Struct, array_like=True):
    since: float
    until: float
    base: int  # the floor at `since`
    level: float  # the floor at `until`
    rate: float  # MiB a second
    acceleration: float  # MiB a second, per second
    pause: float  # the longest wait for a rise: an epoch, or a saw tooth
    rises: float  # the number of equal rises that would be as strong evidence
    spread: float  # how far the rates of the thirds differ from `rate`, as a fraction of it
    excess: float  # how far the peaks stand above the floor
    peaks_are_cache: bool  # the peaks stay level as the floor rises, so the allocator can free them when it must
    limit: float | None  # where a climb that is slowing down would level off
    work: int
    of_peaks: bool  # it is the peaks that climb, while the troughs stay put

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

    def thirds(self, first: int, last: int) -> tuple[float, float, float]:
        start, third = self.times[first], (self.times[last] - self.times[first]) / 3
        one, two = self.at(start + third), self.at(start + 2 * third)
        return one - self.sizes[first], two - one, self.sizes[last] - two

    def steps(self, first: int, pause: float) -> dict[float, int]:
        """The rises by their times. Rises within a quarter of the longest pause are merged into one."""
        steps: dict[float, int] = {}
        began = float("-inf")
        for corner in range(first, len(self.times) - 1):
            if self.times[corner] - began > pause / 4:
                began = self.times[corner]
                steps[began] = 0
            steps[began] += self.sizes[corner + 1] - self.sizes[corner]
        return steps


def find_trend(tier: Tier, min_rise: float) -> Trend | None:
    """The longest steady climb that reaches the tier's newest bucket."""
    if len(tier.times) < MIN_TREND_BUCKETS:
        return None
    if max(tier.lows[-1] - min(tier.lows), tier.highs[-1] - min(tier.highs)) < min_rise:
        return None  # nearly every call ends here
    trend = _climb(tier, tier.lows, min_rise)
    # With its dips bridged, a sweep of ever larger trials looks like stairs, so a bridged climb needs more rises.
    bridged = _without_dips(tier)
    longer = _climb(bridged, bridged.lows, min_rise) if bridged else None
    if longer and longer.rises >= _MIN_PEAK_RISES and (trend is None or longer.span > 2 * trend.span):
        lately = min(tier.lows[bisect_left(tier.times, longer.since + longer.span / 2) :])
        given_back = abs(lately - longer.base) < _FREED_BELOW_RISE_FRACTION * (longer.level - longer.base)
        return structs.replace(longer, of_peaks=given_back)
    return trend or _climb(tier, tier.highs, min_rise)


def _without_dips(tier: Tier) -> Tier | None:
    """The tier with its brief dips bridged, or None if it has none or too many.

    A job that empties its cache dips for a moment.
    Each dip that is sampled would otherwise cut the floor's rises back to one.
    """
    lows = tier.lows
    # A low is compared with two earlier readings, or the reading after a spike would count as a dip.
    around = map(min, lows, lows[1:], lows[3:])
    bridged = [*lows[:2], *map(max, lows[2:], around), lows[-1]]
    dips = sum(new - old > _JITTER_MIB for old, new in zip(lows, bridged, strict=True))
    return structs.replace(tier, lows=bridged) if 0 < dips <= _MAX_DIP_BUCKET_FRACTION * len(lows) else None


def _climb(tier: Tier, sizes: list[int], min_rise: float) -> Trend | None:
    if min(sizes[-_NEWEST_BUCKETS:]) - min(sizes) < min_rise / 2:
        return None
    floor, of_peaks = _Floor(tier.times, sizes), sizes is tier.highs
    pauses = [after - before for before, after in pairwise(floor.times)]
    for first in range(len(floor.times) - _MIN_STAIRS):
        rise, span = floor.sizes[-1] - floor.sizes[first], floor.times[-1] - floor.times[first]
        if rise < min_rise or span < MIN_TREND_SECONDS or len(sizes) - floor.buckets[first] < MIN_TREND_BUCKETS:
            break
        pause = max(pauses[first:-1])
        overdue = pauses[-1] > 1.5 * pause + 0.05 * span
        if overdue or max(pause, pauses[-1]) > _MAX_PAUSE_SPAN_FRACTION * span:
            continue
        steps, start = floor.steps(first, pause), floor.buckets[first]
        rises = rise * rise / sum(step * step for step in steps.values())
        needed = _MIN_PEAK_RISES if of_peaks else _rises_needed(steps)
        # A job's start-up is a rise but not a stair, since a stair has a level stretch before it.
        too_early = floor.times[first] - tier.times[0] < pause / 2 and pause > span / _MIN_RISES
        steady = rises >= needed and not too_early and _is_even(floor, first)
        floor_shows_it = steady and _exceeds_noise(sizes[start:], rises - needed)
        if floor_shows_it or (rises >= _MIN_STAIRS and not of_peaks and _troughs_correlate(tier, start)):
            return _describe(tier, floor, _after_start_up(floor, first), rises, pause, of_peaks)
    return None


def _is_even(floor: _Floor, first: int) -> bool:
    least, middle, most = sorted(floor.thirds(first, -1))
    return least >= _MIN_THIRD_RATIO * middle and most <= _MAX_THIRD_RATIO * middle


def _rises_needed(steps: dict[float, int]) -> float:
    least = max(steps.values()) / 10
    stairs = {time: step for time, step in steps.items() if step > least}
    if len(stairs) < _MIN_STAIRS or max(stairs.values()) > _MAX_STAIR_SIZE_RATIO * min(stairs.values()):
        return _MIN_RISES
    waits = [after - before for before, after in pairwise(stairs)]
    at_even_times = max(waits) <= _MAX_STAIR_WAIT_RATIO * min(waits)
    return (_MIN_STAIRS if at_even_times else _MIN_STAIRS + 1) - _STAIR_COUNT_SLACK


def _exceeds_noise(sizes: list[int], spare_rises: float) -> bool:
    mean_above_floor = (sum(sizes) - sum(accumulate(reversed(sizes), min))) / len(sizes)
    roughness = mean_above_floor / (sizes[-1] - sizes[0])
    return roughness <= _MAX_ROUGHNESS and spare_rises >= _RISES_PER_ROUGHNESS * roughness


def _troughs_correlate(tier: Tier, start: int) -> bool:
    """Whether the buckets' lows rise with time, by Student's t.

    Memory that swings within every bucket is seldom sampled at its floor, so it shows few rises. But its lows are
    then independent samples, which makes this test valid.
    """
    lows = tier.lows[start:]
    swing = (lows[-1] - lows[0]) / 10
    swinging = sum(high - low > swing for low, high in zip(lows, tier.highs[start:], strict=True))
    if swinging < _MIN_SWINGING_BUCKET_FRACTION * len(lows):
        return False
    fit = correlation(tier.times[start:], lows)
    return fit > 0 and fit * fit * (len(lows) - 2) >= _MIN_T_STATISTIC**2 * (1 - fit * fit)


def _after_start_up(floor: _Floor, first: int) -> int:
    """The floor's first point after start-up, when the job takes its working set. That would inflate the rate."""
    span = floor.times[-1] - floor.times[first]
    steep = 3 * (floor.sizes[-1] - floor.sizes[first]) / span
    start = first
    for corner in range(first + 1, len(floor.times) - _MIN_STAIRS):
        seconds = floor.times[corner] - floor.times[first]
        if seconds > span / 6:
            break
        if floor.sizes[corner] - floor.sizes[corner - 1] > steep * (floor.times[corner] - floor.times[corner - 1]):
            start = corner
    return start


def _describe(tier: Tier, floor: _Floor, first: int, rises: float, pause: float, of_peaks: bool) -> Trend:
    since, until = floor.times[first], floor.times[-1]
    third = (until - since) / 3
    # The rate leaves out the newest points, which may still be undercut or be an unfinished stair.
    settled = max(first + 2, bisect_right(floor.times, until - pause / 2) - 1)
    settled_third = (floor.times[settled] - since) / 3
    early, middle, late = thirds = floor.thirds(first, settled)
    slowing = late < _SLOWING_BELOW_RATIO * middle and middle < _SLOWING_BELOW_RATIO * early
    accelerating = (
        late > _ACCELERATING_ABOVE_RATIO * middle
        and middle > _ACCELERATING_ABOVE_RATIO * early
        and rises >= _MIN_ACCELERATING_RISES
    )
    # A warm-up may inflate the first third, so the mean is averaged with the median.
    typical = late if accelerating else (sorted(thirds)[1] + sum(thirds) / 3) / 2
    rate = typical / settled_third
    corners = list(zip(floor.times[first:], floor.sizes[first:], strict=True))
    level = min(size + rate * (until - time) for time, size in corners if time >= until - 1.5 * third)

    def peaks(start: float, end: float) -> tuple[int, float]:
        """The highest reading, and the furthest that one stands above the line."""
        part = range(min(bisect_left(tier.times, start), len(tier.times) - 1), len(tier.times))
        buckets = [index for index in part if index == part[0] or tier.times[index] < end]
        width = (until - since) / (len(tier.times) - floor.buckets[first] - 1)
        above = (tier.highs[index] - level - rate * (tier.times[index] + width / 2 - until) for index in buckets)
        return max(tier.highs[index] for index in buckets), max(0, *above)

    earlier_peak, earlier_excess = peaks(since + third, until - third)
    later_peak, later_excess = peaks(until - third, until + 1)
    slowdown = max(late / middle, middle / early)
    return Trend(
        since=since,
        until=until,
        base=floor.sizes[first],
        level=level,
        rate=rate,
        acceleration=(late - middle) / settled_third**2 if accelerating else 0,
        pause=pause,
        rises=rises,
        spread=(max(thirds) - min(thirds)) / (2 * typical),
        excess=max(earlier_excess, later_excess),
        peaks_are_cache=abs(later_peak - earlier_peak) < 0.5 * typical
        and later_excess > max(typical, earlier_excess / 4),
        limit=floor.sizes[settled] + late * slowdown / (1 - slowdown) if slowing else None,
        work=work_during(tier.work[floor.buckets[first] :]),
        of_peaks=of_peaks,
    )
