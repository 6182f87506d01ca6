"""Turns the wall-clock times of snapshots into a time that rules can measure with."""

from statistics import median

from msgspec import Struct

from gpuwatch.model.attributed import Moment
from gpuwatch.model.snapshot import Snapshot

_REMEMBERED_INTERVALS = 5
# Samples count as missing when one is later than this many usual intervals plus the slack.
_GAP_AFTER_INTERVALS = 3
_GAP_SLACK_SECONDS = 10  # a slow NVML call is no gap, however short the interval


class SteadyClock(Struct):
    now: float = 0
    last_time: float | None = None
    intervals: list[float] = []
    was_paused: bool = False

    def pause(self, snapshot: Snapshot) -> Moment:
        """Passes over a snapshot in which nothing was observed. The next one follows a gap, however soon it comes."""
        moment = self.advance(snapshot)
        self.was_paused = True
        return Moment(moment.now, moment.elapsed, after_gap=True)

    def advance(self, snapshot: Snapshot) -> Moment:
        return self.advance_to(snapshot.time, snapshot.clock_step)

    def advance_to(self, time: float, clock_step: float = 0) -> Moment:
        previous, self.last_time = self.last_time, time
        was_paused, self.was_paused = self.was_paused, False
        if previous is None:
            return Moment(self.now)
        elapsed = time - previous - clock_step
        if elapsed < 0:  # the clock went back unseen, so how long has passed is unknown
            return Moment(self.now, after_gap=True)
        self.now += elapsed
        usual = median(self.intervals) if self.intervals else elapsed
        if elapsed:
            self.intervals = [*self.intervals, elapsed][-_REMEMBERED_INTERVALS:]
        is_late = elapsed > _GAP_AFTER_INTERVALS * usual + _GAP_SLACK_SECONDS
        return Moment(self.now, elapsed, after_gap=is_late or was_paused)
