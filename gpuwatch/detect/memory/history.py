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

# Healthy jobs creep by tens of MiB as libraries load kernels, so a rise must be more than either of these.
_MIN_RISE_MIB = 160
_MIN_RISE_POOL_FRACTION = 0.004


def min_rise(pool_size: float) -> float:
    return max(_MIN_RISE_MIB, _MIN_RISE_POOL_FRACTION * pool_size)


class Extremes(NamedTuple):
    low: int
    high: int


class MemoryTier(Struct, array_like=True):
    """Buckets as columns, oldest first: lists of small integers are compact when saved, and quick to scan."""

    times: list[int] = []  # when each bucket began
    lows: list[int] = []
    highs: list[int] = []
    worked: list[bool] = []  # whether the process ran kernels, or NVML could not say
    unmerged: int = 0

    def append(self, time: int, low: int, high: int, worked: bool) -> None:
        self.times.append(time)
        self.lows.append(low)
        self.highs.append(high)
        self.worked.append(worked)
        if len(self.times) > _BUCKETS_PER_TIER:
            del self.times[0], self.lows[0], self.highs[0], self.worked[0]
        self.unmerged += 1


class _OpenBucket(Struct, array_like=True):
    time: float
    low: int
    high: int
    worked: bool


class MemoryHistory(Struct, array_like=True):
    tiers: list[MemoryTier] = []
    open: _OpenBucket | None = None

    def add(self, now: float, interval: float, size: int, worked: bool) -> int:
        """Returns how many tiers, counted from the finest, gained a bucket. `interval` is the time between samples."""
        bucket = self.open
        if bucket is None:
            bucket = self.open = _OpenBucket(now, size, size, worked)
        else:
            bucket.low, bucket.high = min(bucket.low, size), max(bucket.high, size)
            bucket.worked |= worked
        if now + interval - bucket.time < _MIN_BUCKET_SECONDS:
            return 0
        self.open = None
        return self._close(round(bucket.time), bucket.low, bucket.high, bucket.worked)

    def _close(self, time: int, low: int, high: int, worked: bool) -> int:
        for depth in range(_TIERS):
            if depth == len(self.tiers):
                self.tiers.append(MemoryTier())
            tier = self.tiers[depth]
            tier.append(time, low, high, worked)
            if tier.unmerged < _BUCKETS_PER_MERGE:
                return depth + 1
            tier.unmerged = 0
            time, worked = tier.times[-_BUCKETS_PER_MERGE], any(tier.worked[-_BUCKETS_PER_MERGE:])
            low, high = min(tier.lows[-_BUCKETS_PER_MERGE:]), max(tier.highs[-_BUCKETS_PER_MERGE:])
        return _TIERS

    def _ranges(self, start: float, end: float) -> Iterator[tuple[MemoryTier, slice]]:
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
