"""One process's memory over time, from seconds to days, in a fixed amount of space. Sizes are whole MiB."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

# A bucket of the first tier is at least this long, and at least one sample. It is just under two default intervals,
# so that jitter does not make it three.
_MIN_BUCKET_SECONDS = 3.5
# Each tier's buckets merge this many of the tier below. Seven tiers of 48 reach from 3 minutes to 9 days.
_BUCKETS_PER_MERGE = 4
_TIERS = 7
_BUCKETS_PER_TIER = 48

# Whether the process ran kernels during a bucket, and whether they kept the card busy. Merging keeps the greatest.
WORK_UNKNOWN, IDLE, WORKING, BUSY = range(4)
_MIN_BUSY_UTILIZATION = 50  # converting or initialising weights takes much less
# NVML's per-process utilization is a sparse sample: a busy job on a shared card can show in under a fifth of them.
_MIN_WORKING_BUCKET_FRACTION = 0.15


class Extremes(NamedTuple):
    low: int
    high: int


def work_of(utilization: float | None) -> int:
    if utilization is None:
        return WORK_UNKNOWN
    return BUSY if utilization >= _MIN_BUSY_UTILIZATION else WORKING if utilization else IDLE


def work_during(work: list[int]) -> int:
    """The level of work in both halves of the buckets, so that a load that ends in a burst of work stays a load."""
    if max(work) == WORK_UNKNOWN:
        return WORK_UNKNOWN
    halves = work[: len(work) // 2], work[len(work) // 2 :]
    for level in (BUSY, WORKING):
        if all(
            sum(done >= level for done in half) >= max(2, _MIN_WORKING_BUCKET_FRACTION * len(half)) for half in halves
        ):
            return level
    return IDLE


class Tier(Struct, array_like=True):
    """Buckets as columns, oldest first: lists of small integers are compact when saved, and quick to scan."""

    times: list[int] = []  # when each bucket began
    lows: list[int] = []
    highs: list[int] = []
    work: list[int] = []
    unmerged: int = 0

    def append(self, time: int, low: int, high: int, work: int) -> None:
        for column, value in ((self.times, time), (self.lows, low), (self.highs, high), (self.work, work)):
            column.append(value)
            if len(column) > _BUCKETS_PER_TIER:
                del column[0]
        self.unmerged += 1


class _OpenBucket(Struct, array_like=True):
    time: float
    low: int
    high: int
    work: int


class History(Struct, array_like=True):
    tiers: list[Tier] = []
    open: _OpenBucket | None = None

    @property
    def began(self) -> float:
        """The oldest time that is remembered."""
        return min((tier.times[0] for tier in self.tiers), default=0)

    def add(self, now: float, interval: float, size: int, work: int) -> int:
        """Returns how many tiers, counted from the finest, gained a bucket. `interval` is the time between samples."""
        bucket = self.open
        if bucket is None:
            bucket = self.open = _OpenBucket(now, size, size, work)
        else:
            bucket.low, bucket.high, bucket.work = min(bucket.low, size), max(bucket.high, size), max(bucket.work, work)
        if now + interval - bucket.time < _MIN_BUCKET_SECONDS:
            return 0
        self.open = None
        return self._close(round(bucket.time), bucket.low, bucket.high, bucket.work)

    def _close(self, time: int, low: int, high: int, work: int) -> int:
        for depth in range(_TIERS):
            if depth == len(self.tiers):
                self.tiers.append(Tier())
            tier = self.tiers[depth]
            tier.append(time, low, high, work)
            if tier.unmerged < _BUCKETS_PER_MERGE:
                return depth + 1
            tier.unmerged = 0
            time, work = tier.times[-_BUCKETS_PER_MERGE], max(tier.work[-_BUCKETS_PER_MERGE:])
            low, high = min(tier.lows[-_BUCKETS_PER_MERGE:]), max(tier.highs[-_BUCKETS_PER_MERGE:])
        return _TIERS

    def _ranges(self, start: float, end: float) -> Iterator[tuple[Tier, slice]]:
        """The buckets that began in [start, end), each stretch from the finest tier that has it, newest first."""
        for tier in self.tiers:
            first, last = bisect_left(tier.times, start), bisect_left(tier.times, end)
            if first < last:
                yield tier, slice(first, last)
            if tier.times[0] <= start:
                return
            end = min(end, tier.times[0])

    def extremes(self, start: float, end: float) -> Extremes | None:
        """The lowest and highest size in [start, end), or None if it has no samples."""
        parts = [(min(tier.lows[part]), max(tier.highs[part])) for tier, part in self._ranges(start, end)]
        return Extremes(min(low for low, _ in parts), max(high for _, high in parts)) if parts else None

    def buckets(self, start: float, end: float) -> list[tuple[int, int, int]]:
        """(time, low, high), oldest first. They get shorter towards the present."""
        return [
            bucket
            for tier, part in reversed(list(self._ranges(start, end)))
            for bucket in zip(tier.times[part], tier.lows[part], tier.highs[part], strict=True)
        ]
