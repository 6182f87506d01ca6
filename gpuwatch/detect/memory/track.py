"""All that is remembered about one process in one pool. Sizes are MiB."""

from msgspec import Struct

from gpuwatch.detect.memory.history import WORKING, History
from gpuwatch.detect.memory.peaks import MIN_PEAK_HEIGHT_MIB, RecurringPeak, find_peak_seen_once, find_recurring_peak
from gpuwatch.detect.memory.thrash import find_thrash
from gpuwatch.detect.memory.trend import Trend, find_trend
from gpuwatch.model.attributed import Moment

# Stands in for a pid: the memory in use that no visible process accounts for.
UNKNOWN_OWNER = -1
# Finding a recurring peak reads the whole history, so the answer is kept for the longer of these.
_PEAK_CACHE_SECONDS, _PEAK_CACHE_SAMPLES = 30, 4
_MIN_WORK_SAMPLES = 3  # making a context shows as work in one or two
_SPARSE_INTERVAL_SECONDS = 15  # at this interval, a whole evaluation pass can fall between two samples


class Growth(Struct, array_like=True):
    """A climb that has been reported. The test that keeps it is looser than the one that reported it."""

    trend: Trend  # the latest fit
    since: float
    base: int
    longest_cycle: float = 0  # the seconds of the longest rise that ended in a fall
    stopped_for: float = 0
    urgency: int = 0
    urgent_samples: int = 0  # those whose forecast was within `memory.oom_within`


class Track(Struct, array_like=True):
    pid: int
    start: float | None  # tells a reused pid from the process that had it before
    history: History
    size: int = 0
    peak: int = 0
    absent_for: float = 0
    work_samples: int = 0
    trends: list[Trend | None] = []  # one for each tier of the history
    growth: Growth | None = None
    recurring: RecurringPeak | None = None
    recurring_until: float = 0
    worked_from: float | None = None

    def add(self, moment: Moment, size: int, work: int, min_rise: float) -> None:
        self.size, self.absent_for = size, 0
        if size > self.peak:
            self.peak = size
        if work >= WORKING and self.worked_from is None:
            self.work_samples += 1
            if self.work_samples >= _MIN_WORK_SAMPLES:
                self.worked_from = moment.now
        grown = self.history.add(moment.now, moment.observed, size, work)
        if grown:
            self.trends[:grown] = [
                find_trend(tier, min_rise) or find_thrash(tier, min_rise) for tier in self.history.tiers[:grown]
            ]

    def recurring_peak(self, moment: Moment) -> RecurringPeak | None:
        if self.peak <= self.size + MIN_PEAK_HEIGHT_MIB:
            return None
        if moment.now >= self.recurring_until:
            self.recurring = find_recurring_peak(self.history, self.size, moment.now)
            if self.recurring is None and moment.observed >= _SPARSE_INTERVAL_SECONDS:
                self.recurring = find_peak_seen_once(self.history, self.size, moment.now)
            self.recurring_until = moment.now + max(_PEAK_CACHE_SECONDS, _PEAK_CACHE_SAMPLES * moment.observed)
        return self.recurring
