"""All that is remembered about one process in one pool. Sizes are MiB."""

import math

from msgspec import Struct, field

from gpuwatch.detect.memory.headroom import Steps
from gpuwatch.detect.memory.history import MemoryHistory, min_rise
from gpuwatch.detect.memory.peaks import MIN_PEAK_HEIGHT_MIB, RecurringPeak, find_peak_seen_once, find_recurring_peak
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
    # The seconds until the end of the forecast's range. With no OOM by then, the forecast was wrong.
    due_in: float = 0
    highest_level: float = 0  # of any fit; only a floor above this renews `due_in`
    warned: bool = False  # until then it is `info`
    urgency: int = 0


class Track(Struct, array_like=True):
    pid: int
    start: float | None  # tells a reused pid from the process that had it before
    history: MemoryHistory
    size: int = 0
    peak: int = 0
    absent_for: float = 0
    work_samples: int = 0
    trends: list[Trend | None] = []  # one for each tier of the history
    growth: Growth | None = None
    recurring: RecurringPeak | None = None
    recurring_until: float = 0
    steps: Steps = field(default_factory=Steps)
    read_at: float = -math.inf
    watched_since: float = 0  # it has been read at every sample since then
    ended_at: float = -math.inf  # when its last reported climb ended
    ended_level: float = 0  # and the floor that it had reached

    @property
    def has_worked(self) -> bool:
        return self.work_samples >= _MIN_WORK_SAMPLES

    def add(self, moment: Moment, size: int, utilization: float | None, pool_size: float) -> None:
        worked = utilization != 0  # where NVML cannot say, as on MIG, the process is taken to work
        if moment.after_gap or moment.now - self.read_at > 1.5 * moment.elapsed:
            self.watched_since = moment.now
        self.read_at = moment.now
        self.steps.add(moment, size - self.peak, worked, pool_size, after_gap=self.watched_since == moment.now)
        self.size, self.peak, self.absent_for = size, max(size, self.peak), 0
        if utilization and not self.has_worked:
            self.work_samples += 1
        grown = self.history.add(moment.now, moment.observed, size, worked)
        self.trends[:grown] = [find_trend(tier, min_rise(pool_size)) for tier in self.history.tiers[:grown]]

    def recurring_peak(self, moment: Moment) -> RecurringPeak | None:
        if self.peak <= self.size + MIN_PEAK_HEIGHT_MIB:
            return None
        if moment.now >= self.recurring_until:
            self.recurring = find_recurring_peak(self.history, self.size, moment.now)
            if self.recurring is None and moment.observed >= _SPARSE_INTERVAL_SECONDS:
                self.recurring = find_peak_seen_once(self.history, self.size, moment.now)
            self.recurring_until = moment.now + max(_PEAK_CACHE_SECONDS, _PEAK_CACHE_SAMPLES * moment.observed)
        return self.recurring
