"""Decides which climbs to report, when each will fill its pool, and when it has ended. Sizes are MiB."""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

from msgspec import Struct

from gpuwatch.config.forecast import MemorySettings
from gpuwatch.detect.memory.track import Growth, Track
from gpuwatch.detect.memory.trend import Trend
from gpuwatch.model.attributed import Moment

LEAK, OOM, CRITICAL = range(3)

# Real jobs' start-up ramps, warm-up caches and model loads are over in 13 minutes, so a shorter climb is young.
_YOUNG_BELOW_SECONDS = 900
# A climb is a warning once the time left is at most this many times its own span, and `info` before that. A young
# one must thus have used up 40% of the room that it began with, and an older one a fifth.
_MAX_YOUNG_WARNING_SPANS, _MAX_WARNING_SPANS = 1.5, 4
# A young climb that shows only as it reaches the limit is a cache warming up, which the allocator then gives back.
_MIN_YOUNG_WARNING_SPANS = 0.3
# A young climb that would have to go on for more than this many spans is not shown at all.
_MAX_YOUNG_INFO_SPANS = 10
# A climb has stopped when its floor rose by less than this fraction of its rate, over a quarter of its span.
_STOPPED_BELOW_RATE_FRACTION = 0.15
# An earlier climb counts as the same one if it lies within this many spans, as one request or epoch follows another.
_MAX_REPEAT_SPANS = 6
# An alert steps down only when the time left is this many times its threshold, so that it does not flap.
_STEP_DOWN_ETA_FACTOR = 4
# A process with less of its pool's growth than this is not blamed for an OOM that the others cause.
_MIN_POOL_GROWTH_FRACTION = 0.15
_MIN_ETA_RANGE_FACTOR = 1.2  # even a perfect line's ETA range is widened by this factor each way


class Forecast(Struct, frozen=True):
    track: Track
    growth: Growth
    eta: float
    earliest: float
    latest: float


class PoolForecaster:
    """Forecasts when one pool of memory runs out, from its processes' growth up to one moment."""

    def __init__(
        self, tracks: list[Track], free: float, moment: Moment, settings_of: Callable[[Track], MemorySettings]
    ):
        self._tracks, self._free, self._moment, self._settings_of = tracks, free, moment, settings_of
        self._now = moment.now
        self._climbs = {track.pid: trend for track in tracks if (trend := self._climb(track))}

    def forecasts(self) -> list[Forecast]:
        """Updates each track's `growth` with the latest sample, and forecasts those that are growing."""
        for track in self._tracks:
            if track.growth:
                track.growth.due_in -= self._moment.observed
            trend = self._climbs.get(track.pid)
            if trend and (track.growth or self._is_worth_showing(track, trend)):
                self._confirm(track, trend)
            if track.growth and self._has_ended(track, track.growth):
                track.ended_at, track.ended_level, track.growth = self._now, track.growth.highest_level, None
        return [self._forecast(track, track.growth) for track in self._tracks if track.growth]

    def _horizon(self, track: Track) -> float:
        settings = self._settings_of(track)
        return max(settings.leak_within, settings.oom_within)

    def _climb(self, track: Track) -> Trend | None:
        """The longest of the tiers' trends that still goes on, unless a shorter one is more than twice as fast."""
        best = None
        for trend in sorted(filter(None, track.trends), key=lambda trend: -trend.span):
            longer = best or (track.growth.trend if track.growth else None)
            if longer and trend.span < longer.span / 2 and trend.level - trend.base < 2 * longer.excess:
                continue  # this is only one tooth of the longer trend's saw
            # A climb that has ended still fits a line for a while, and is raised again only if it has gone further.
            is_new = trend.since > track.ended_at or trend.level > track.ended_level + trend.rate * trend.pause
            is_current = is_new and not self._has_stopped(track, trend)
            if is_current and (best is None or trend.rate > 2 * best.rate) and not _is_repeat(track, trend):
                best = trend
        return best

    def _is_worth_showing(self, track: Track, trend: Trend) -> bool:
        eta = self._times_left(track, trend)[0]
        is_young = trend.span < _YOUNG_BELOW_SECONDS
        # Growth without work is a model being loaded, unless it goes on for longer than any load.
        if is_young and (not trend.worked or eta > _MAX_YOUNG_INFO_SPANS * trend.span):
            return False
        return eta <= self._horizon(track)

    def _confirm(self, track: Track, trend: Trend) -> None:
        growth = track.growth = track.growth or Growth(trend, trend.since, trend.base)
        if trend.since < growth.since:
            growth.since, growth.base = trend.since, trend.base
        if trend.level > growth.highest_level:
            growth.highest_level = trend.level
            growth.due_in = self._times_left(track, trend)[1] * _range_factor(trend) + trend.pause
        growth.trend = trend

    def _has_ended(self, track: Track, growth: Growth) -> bool:
        is_far = self._times_left(track, growth.trend)[0] > _STEP_DOWN_ETA_FACTOR * self._horizon(track)
        return growth.due_in < 0 or is_far or self._has_stopped(track, growth.trend)

    def _has_stopped(self, track: Track, trend: Trend) -> bool:
        length = max((self._now - trend.since) / 4, 2 * trend.pause)
        least = _STOPPED_BELOW_RATE_FRACTION * trend.rate * length
        lately = track.history.extremes(self._now - length, math.inf)
        before = track.history.extremes(self._now - 3 * length, self._now - length)
        if not (lately and before) or track.watched_since > self._now - length:
            return False  # too little of that time was seen
        is_level = max(lately.high, track.size) - lately.low < least
        # Memory that swings is seldom sampled at its floor, so its troughs are compared over a longer time.
        return is_level or lately.low - before.low < least

    @cached_property
    def _peak_rises(self) -> dict[int, int]:
        """How much more than now each process with a recurring peak is going to ask for."""
        peaks = ((track, track.recurring_peak(self._moment)) for track in self._tracks)
        return {track.pid: peak.size - track.size for track, peak in peaks if peak and peak.count > 1}

    def _times_left(self, track: Track, trend: Trend) -> tuple[float, float]:
        """The seconds until its own or a neighbour's peaks no longer fit, and until its floor does not."""
        others = sum(self._rate(other) for other in self._tracks if other is not track)
        shares_blame = trend.rate >= _MIN_POOL_GROWTH_FRACTION * (trend.rate + others)
        rate = trend.rate + (others if shares_blame else 0)
        line = trend.level + trend.rate * (self._now - trend.until)
        room = self._free + max(0, track.size - line)
        peak = max([trend.excess, *(rise for pid, rise in self._peak_rises.items() if pid != track.pid)])
        return max(0, room - peak) / rate, room / rate

    def _rate(self, track: Track) -> float:
        trend = track.growth.trend if track.growth else self._climbs.get(track.pid)
        return trend.rate if trend and (track.growth or trend.worked) else 0

    def _forecast(self, track: Track, growth: Growth) -> Forecast:
        trend = growth.trend
        soonest, latest = self._times_left(track, trend)
        # On average, the first peak that does not fit comes half a cycle after the peaks' line meets the limit.
        eta = min(soonest + trend.pause / 2, latest)
        # Only a climb that still passes the strict test can become a warning, and it then stays one.
        growth.warned |= track.pid in self._climbs and _is_credible(growth, eta, latest)
        growth.urgency = self._urgency(growth, eta, self._settings_of(track))
        return Forecast(track, growth, eta, soonest / _range_factor(trend), latest * _range_factor(trend))

    def _urgency(self, growth: Growth, eta: float, settings: MemorySettings) -> int:
        def within(seconds: float, urgency: int) -> bool:
            return eta <= seconds * (_STEP_DOWN_ETA_FACTOR if growth.urgency >= urgency else 1)

        if not within(settings.oom_within, OOM):
            return LEAK
        return CRITICAL if within(settings.critical_within, CRITICAL) else OOM


def _is_credible(growth: Growth, eta: float, floor_eta: float) -> bool:
    trend, span = growth.trend, growth.trend.until - growth.since
    if trend.remaining < floor_eta * trend.rate:
        return False  # it is slowing, and will level off below the limit
    if span < _YOUNG_BELOW_SECONDS:
        return eta <= _MAX_YOUNG_WARNING_SPANS * span and floor_eta >= _MIN_YOUNG_WARNING_SPANS * span
    return eta <= _MAX_WARNING_SPANS * span


def _range_factor(trend: Trend) -> float:
    return _MIN_ETA_RANGE_FACTOR + trend.spread


def _is_repeat(track: Track, trend: Trend) -> bool:
    """Whether the process lately held about as much and gave it back, as it does for each request or epoch."""
    before = track.history.buckets(trend.since - _MAX_REPEAT_SPANS * trend.span, trend.since + 1)
    upper_third = trend.level - (trend.level - trend.base) / 3
    seconds_up = sum(end - start for (start, low, _), (end, _, _) in pairwise(before) if low > upper_third)
    return seconds_up > trend.span / 10
