"""One job's use of its GPUs and its host over the last while, in a few buckets of time."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpuwatch.model.host_use import HOST_READINGS, JobHostUse

_BUCKETS = 12
_HOST_FIELDS = (*(field.name for field in HOST_READINGS), "busy_workers")


class Sum(Struct, array_like=True):
    """A reading over the time for which it was known."""

    seconds: float = 0
    total: float = 0
    peak: float = 0

    def add(self, value: float, seconds: float) -> None:
        self.seconds += seconds
        self.total += value * seconds
        self.peak = max(self.peak, value)


class Bucket(Struct):
    seconds: float = 0
    utilization: dict[str, Sum] = {}  # by the UUID of a GPU or MIG instance, as is `memory`
    memory: dict[str, Sum] = {}
    host: dict[str, Sum] = {}  # by the field of JobHostUse

    def add_device(self, uuid: str, utilization: float, memory: int | None, seconds: float) -> None:
        _sum_for(self.utilization, uuid).add(utilization, seconds)
        if memory is not None:
            _sum_for(self.memory, uuid).add(memory, seconds)

    def add_host(self, use: JobHostUse, seconds: float) -> None:
        for name in _HOST_FIELDS:
            if (value := getattr(use, name)) is not None:
                _sum_for(self.host, name).add(value, seconds)


class UtilizationWindow(Struct):
    buckets: list[Bucket] = []

    @property
    def seconds(self) -> float:
        return sum(bucket.seconds for bucket in self.buckets)

    def advance(self, seconds: float, length: float) -> Bucket:
        """Returns the bucket for these seconds. The window keeps `length` seconds, and up to one bucket more."""
        if not self.buckets or self.buckets[-1].seconds >= length / _BUCKETS:
            self.buckets.append(Bucket())
        self.buckets[-1].seconds += seconds
        while self.seconds - self.buckets[0].seconds >= length:
            del self.buckets[0]
        return self.buckets[-1]

    def longest_seen(self, uuids: Sequence[str]) -> float:
        """The seconds for which the job was on any one of these devices."""
        seen = ([each.seconds for bucket in self.buckets if (each := bucket.utilization.get(uuid))] for uuid in uuids)
        return max(map(sum, seen))

    def utilization(self, uuids: Sequence[str], latest_buckets: int = 0) -> float:
        """The mean over these devices, in the whole window or in its latest buckets."""
        buckets = self.buckets[-latest_buckets:]
        return _mean([each for bucket in buckets for uuid in uuids if (each := bucket.utilization.get(uuid))]) or 0

    def peak_memory(self, uuids: Sequence[str]) -> float | None:
        return _peak(bucket.memory.get(uuid) for bucket in self.buckets for uuid in uuids)

    def host_mean(self, name: str) -> float | None:
        """None unless the reading was known for most of the window, since a short stretch may not be typical."""
        sums = [bucket.host[name] for bucket in self.buckets if name in bucket.host]
        return _mean(sums) if sum(each.seconds for each in sums) >= self.seconds / 2 else None

    def host_peak(self, name: str) -> float | None:
        return _peak(bucket.host.get(name) for bucket in self.buckets)


def _sum_for(sums: dict[str, Sum], key: str) -> Sum:
    return sums.get(key) or sums.setdefault(key, Sum())


def _mean(sums: Sequence[Sum]) -> float | None:
    seconds = sum(each.seconds for each in sums)
    return sum(each.total for each in sums) / seconds if seconds else None


def _peak(sums: Iterable[Sum | None]) -> float | None:
    return max((each.peak for each in sums if each), default=None)
