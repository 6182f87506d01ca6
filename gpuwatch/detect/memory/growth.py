"""Decides which climbs to report, when each will fill its pool, and when it has ended. Sizes are MiB."""

import math
from functools import cached_property
from itertools import pairwise

from msgspec import Struct, structs

from gpuwatch.config.forecast import MemorySettings
from gpuwatch.detect.memory.history import BUSY, WORK_UNKNOWN, WORKING, Extremes
from gpuwatch.detect.memory.track import Growth, Track
from gpuwatch.detect.memory.trend import Trend
from gpuwatch.model.attributed import Moment

LEAK, OOM, CRITICAL = range(3)

# A trend is extrapolated to at most this many times its own span. Most growth that is going to stop has stopped by
# then, and a leak still has four fifths of its time left.
_MAX_ETA_SPANS = 4
# An even climb is extrapolated by one span for each this many seconds of it, so half an hour can forecast a day.
_SECONDS_PER_ETA_SPAN = 37
_EVEN_MIN_RISES, _EVEN_MAX_SPREAD = 12, 0.2
# Growth without work is a model being loaded, unless it goes on for very long or is about to fill the pool.
_MAX_LOAD_SECONDS = 900
_USUAL_LOAD_SECONDS = 150
_MAX_LOAD_POOL_FRACTION = 0.8
_MAX_FIRST_LOAD_POOL_FRACTION = 0.92  # before a process has run kernels, a large model's weights can take nine tenths
# Converting or initialising weights runs a few kernels, so light work in a climb that began at start-up is still a
# load.
_START_UP_SECONDS, _FIRST_LOAD_SECONDS = 20, 70
# In a pool this full, a leak feeds on the allocator's cache, so a flat reading does not mean that it has stopped.
_FULL_BELOW_FREE_FRACTION = 0.03
_NEAR_FULL_BELOW_FREE_FRACTION = 0.15  # here a large request already makes the allocator empty its cache
# A climb ends once it has stayed below the first fraction of its rate for the second fraction of its span.
_STOPPED_BELOW_RATE_FRACTION = 0.15
_END_AFTER_SPAN_FRACTION = 0.15
_MIN_END_AFTER_SECONDS = 30
# Swinging memory whose floor is flat may only be between two troughs, so that time counts less towards the end.
_MAYBE_STOPPED_WEIGHT = 0.15
_AT_BASE_BELOW_SWING_FRACTION = 0.08  # troughs this close to the starting size show that nothing was kept
# An alert steps down only when the time left is this many times its threshold, so that it does not flap.
_STEP_DOWN_ETA_FACTOR = 4
# A process with less of its pool's growth than this is not blamed for an OOM that the others cause.
_MIN_POOL_GROWTH_FRACTION = 0.15
_MIN_ETA_RANGE_FACTOR = 1.15  # even a perfect line's ETA range is widened by this factor each way


class Forecast(Struct, frozen=True):
    track: Track
    growth: Growth
    eta: float
    earliest: float
    latest: float


class PoolForecaster:
    """Forecasts when one pool of memory runs out, from its processes' growth up to one moment."""

    def __init__(self, tracks: list[Track], total: float, free: float, moment: Moment, settings: MemorySettings):
        self._tracks, self._total, self._free = tracks, total, free
        self._now, self._seconds = moment.now, moment.observed
        self._moment, self._settings = moment, settings
        climbs = ((track, self._climbs(track)) for track in tracks)
        self._climbing = {track.pid: trends for track, trends in climbs if trends}

    def forecasts(self) -> list[Forecast]:
        """Updates each track's `growth` with the latest sample, and forecasts those that are growing."""
        for track in self._tracks:
            if trend := self._best_trend(track):
                self._confirm(track, trend)
            elif track.growth:
                self._review(track, track.growth)
        return [self._forecast(track, track.growth) for track in self._tracks if track.growth]

    @cached_property
    def _peak_rises(self) -> dict[int, int]:
        """How much more than now each process with a recurring peak is going to ask for."""
        peaks = ((track, track.recurring_peak(self._moment)) for track in self._tracks)
        return {track.pid: peak.size - track.size for track, peak in peaks if peak and peak.count > 1}

    def _climbs(self, track: Track) -> list[Trend]:
        """The track's trends that are not a model load, longest first. A coarse tier's trend may be out of date."""
        trends = [trend for trend in track.trends if trend and not self._is_loading(track, trend)]
        return sorted(trends, key=lambda trend: -trend.span)

    def _is_loading(self, track: Track, trend: Trend) -> bool:
        if trend.work == BUSY or trend.span >= _MAX_LOAD_SECONDS:
            return False
        if trend.work == WORKING:
            return trend.span < _FIRST_LOAD_SECONDS and trend.since - track.history.began < _START_UP_SECONDS
        if trend.span < _USUAL_LOAD_SECONDS:
            return True
        # A trend is still found shortly after its climb, when a server may already have finished loading.
        lately = track.history.extremes(self._now - 2 * max(trend.pause, self._seconds) - 1, math.inf)
        if not track.growth and lately and track.size <= lately.low:
            return True
        left = self._free + max(0, track.size - trend.level)
        had_worked = track.worked_from is not None and track.worked_from < trend.since + trend.span / 2
        fullest = _MAX_LOAD_POOL_FRACTION if had_worked else _MAX_FIRST_LOAD_POOL_FRACTION
        return trend.work != WORK_UNKNOWN and left >= (1 - fullest) * self._total

    def _best_trend(self, track: Track) -> Trend | None:
        """The longest reportable trend, unless a shorter one is more than twice as fast."""
        best = None
        for trend in self._climbing.get(track.pid, ()):
            longer = best or (track.growth.trend if track.growth else None)
            if longer and trend.span < longer.span / 2 and trend.level - trend.base < 1.5 * longer.excess:
                continue  # this is only one cycle of the longer trend's sawtooth
            if (best is None or trend.rate > 2 * best.rate) and self._is_reportable(track, trend):
                best = trend
        return best

    def _is_reportable(self, track: Track, trend: Trend) -> bool:
        floor_room, peak_room = self._room(track, trend)
        others = self._others_rate(track)
        if trend.rate < _MIN_POOL_GROWTH_FRACTION * (trend.rate + others):
            others = 0
        eta = peak_room / (trend.rate + others)
        even = trend.rises >= _EVEN_MIN_RISES and trend.spread <= _EVEN_MAX_SPREAD
        max_spans = max(_MAX_ETA_SPANS, trend.span / _SECONDS_PER_ETA_SPAN if even else 0)
        if eta > max(self._settings.leak_within, self._settings.oom_within):
            return False
        if eta > max_spans * trend.span:
            return False
        if trend.limit is not None and trend.limit < trend.level + floor_room:
            return False
        fell = not trend.of_peaks and track.size < (trend.base + trend.level) / 2
        return not (fell or self._stopped_weight(track, trend, trend.since, trend.base) or _is_repeat(track, trend))

    def _others_rate(self, track: Track) -> float:
        rates = (
            other.growth.trend.rate if other.growth else self._climbing[other.pid][0].rate
            for other in self._tracks
            if other is not track and (other.growth or other.pid in self._climbing)
        )
        return sum(rates)

    def _room(self, track: Track, trend: Trend) -> tuple[float, float]:
        """The MiB by which the floor can still rise, without and with room for its own or a neighbour's peaks."""
        line = trend.level + trend.rate * (self._now - trend.until)
        floor_room = self._free + track.size - min(line, track.peak if trend.of_peaks else track.size)
        thrashing = trend.peaks_are_cache and self._left_free_under(_NEAR_FULL_BELOW_FREE_FRACTION, track, trend.span)
        needed = 0 if thrashing else trend.excess
        needed = max([needed, *(rise for pid, rise in self._peak_rises.items() if pid != track.pid)])
        return max(floor_room, 0), max(floor_room - needed, 0)

    def _confirm(self, track: Track, trend: Trend) -> None:
        if track.growth is None:
            track.growth = Growth(trend, trend.since, trend.base)
        track.growth.trend, track.growth.stopped_for = trend, 0
        if trend.since < track.growth.since:
            track.growth.since, track.growth.base = trend.since, trend.base

    def _review(self, track: Track, growth: Growth) -> None:
        """Keeps or ends a reported climb that no longer passes the strict test."""
        trend = growth.trend
        fell = not trend.of_peaks and track.size < trend.level - (trend.level - growth.base) / 4
        if fell and not growth.longest_cycle:
            # The allocator has emptied its cache, and only the next trough will tell whether the climb goes on.
            growth.longest_cycle = (self._now - growth.since) / 2
        trend = growth.trend = structs.replace(trend, pause=max(trend.pause, growth.longest_cycle))
        stopping = self._stopped_weight(track, trend, growth.since, growth.base)
        eta = self._room(track, trend)[1] / (trend.rate + self._others_rate(track))
        if eta > _STEP_DOWN_ETA_FACTOR * max(self._settings.leak_within, self._settings.oom_within):
            stopping = max(stopping, _MAYBE_STOPPED_WEIGHT if growth.longest_cycle else 1)
        growth.stopped_for = max(0, growth.stopped_for + (stopping or -1) * self._seconds)
        if growth.stopped_for > max(_MIN_END_AFTER_SECONDS, _END_AFTER_SPAN_FRACTION * (trend.until - growth.since)):
            track.growth = None
        elif stopping < 1:
            self._refit(track, growth)

    def _refit(self, track: Track, growth: Growth) -> None:
        """Refreshes the rate and level of a reported climb that no longer fits a line, once per eighth of its span."""
        trend, quarter = growth.trend, (self._now - growth.since) / 4
        if self._now - trend.until > quarter / 2 and (lately := track.history.extremes(self._now - quarter, math.inf)):
            recent = _climbing_side(lately, trend)
            # The rate at most halves, so that one deep trough cannot end the forecast.
            rate = max((recent - growth.base) / (3 * quarter), trend.rate / 2)
            was_near_full = self._left_free_under(_NEAR_FULL_BELOW_FREE_FRACTION, track, quarter)
            peaks_are_cache = trend.peaks_are_cache or (bool(growth.longest_cycle) and was_near_full)
            level = min(recent + rate * quarter / 2, lately.high)
            growth.trend = structs.replace(
                trend, until=self._now, level=level, rate=rate, acceleration=0, peaks_are_cache=peaks_are_cache
            )

    def _left_free_under(self, share: float, track: Track, during: float) -> bool:
        """Whether the track has lately left less than this share of the pool free."""
        extremes = track.history.extremes(self._now - during, math.inf)
        highest = extremes.high if extremes else track.size
        return self._free + track.size - highest < share * self._total

    def _stopped_weight(self, track: Track, trend: Trend, since: float, base: int) -> float:
        """0 while the climb goes on, 1 when it is plainly over, and in between when it is hard to tell."""
        span = self._now - since
        lately = track.history.extremes(self._now - max(span / 12, trend.pause if trend.of_peaks else 0), math.inf)
        if lately and lately.high < base + _STOPPED_BELOW_RATE_FRACTION * (trend.level - base):
            return 1  # it gave the memory back
        length = max(span / 12, 1.5 * trend.pause, _MIN_END_AFTER_SECONDS / 2)
        stretches = self._last_two(track, length)
        flat = stretches and _largest_change(stretches) < _STOPPED_BELOW_RATE_FRACTION * trend.rate * length
        if flat and not self._left_free_under(_FULL_BELOW_FREE_FRACTION, track, length):
            return 1
        length = max(span / 4, 1.5 * trend.pause)
        if not (stretches := self._last_two(track, length)):
            return 0
        recent, before = (_climbing_side(stretch, trend) for stretch in stretches)
        still = _STOPPED_BELOW_RATE_FRACTION * abs(recent - base) * length / span
        if recent - before > still:
            return 0
        if max(recent, before) < base + _AT_BASE_BELOW_SWING_FRACTION * (min(high for _, high in stretches) - base):
            return 1  # the peaks are as high as before, but the troughs are back at the starting size
        return 1 if _largest_change(stretches) <= still and not trend.peaks_are_cache else _MAYBE_STOPPED_WEIGHT

    def _last_two(self, track: Track, length: float) -> tuple[Extremes, Extremes] | None:
        """The extremes of the latest `length` seconds, and of the `length` seconds before those."""
        newer = track.history.extremes(self._now - length, math.inf)
        older = track.history.extremes(self._now - 2 * length, self._now - length)
        return (newer, older) if newer and older else None

    def _forecast(self, track: Track, growth: Growth) -> Forecast:
        trend = growth.trend
        floor_room, peak_room = self._room(track, trend)
        rate = trend.rate + self._others_rate(track)
        # On average, the first peak that does not fit comes half a cycle after the peaks' line meets the limit.
        soonest = _time_to_climb(peak_room, rate, trend.acceleration)
        eta = min(soonest + trend.pause / 2, floor_room / rate)
        range_factor = _MIN_ETA_RANGE_FACTOR + trend.spread + 1 / trend.rises
        growth.urgency = self._urgency(track, growth, eta)
        return Forecast(track, growth, eta, soonest / range_factor, floor_room / rate * range_factor)

    def _urgency(self, track: Track, growth: Growth, eta: float) -> int:
        def within(seconds: float, urgency: int) -> bool:
            return eta <= seconds * (_STEP_DOWN_ETA_FACTOR if growth.urgency >= urgency else 1)

        growth.urgent_samples += eta <= self._settings.oom_within
        if within(self._settings.oom_within, OOM):
            return CRITICAL if within(self._settings.critical_within, CRITICAL) else OOM
        # When memory swings so does its forecast, and a trough must not lower the alert. One urgent sample alone, as
        # from a neighbour's spike, does not hold the alert up.
        swings = growth.longest_cycle or growth.trend.of_peaks or growth.trend.peaks_are_cache
        was_near_full = self._left_free_under(_NEAR_FULL_BELOW_FREE_FRACTION, track, self._now - growth.since)
        was_confirmed = growth.urgency >= OOM and growth.urgent_samples > 1
        return OOM if was_confirmed and (swings or was_near_full) else LEAK


def _climbing_side(extremes: Extremes, trend: Trend) -> int:
    return extremes.high if trend.of_peaks else extremes.low


def _largest_change(stretches: tuple[Extremes, Extremes]) -> int:
    return max(abs(new - old) for new, old in zip(*stretches, strict=True))


def _time_to_climb(room: float, rate: float, acceleration: float) -> float:
    """The seconds to fill `room`. Only half of the acceleration is counted, since few leaks keep it up."""
    return 2 * room / (rate + math.sqrt(rate * rate + acceleration * room))


def _is_repeat(track: Track, trend: Trend) -> bool:
    """Whether the process recently made a similar climb and freed it, as it does for each request or epoch."""
    rise = trend.level - trend.base
    if track.peak < trend.level - rise / 3:
        return False
    before = track.history.buckets(trend.since - 6 * trend.span, trend.since + 1)
    if not before or max(high for _, _, high in before) < trend.level - rise / 3:
        return False
    halfway = trend.base + rise / 2
    time_up = sum(end - start for (start, _, high), (end, _, _) in pairwise(before) if high > halfway)
    if trend.excess > rise / 2:
        # Earlier peaks of this height do not excuse a rising floor, unless it has so few rises that long swinging could
        # have produced it by chance.
        return time_up > 2 * trend.span and trend.rises < _EVEN_MIN_RISES
    return time_up > trend.span / 5
