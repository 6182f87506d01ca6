"""Builds and merges the rows in which history keeps jobs' use of the host."""

from collections.abc import Sequence

from gpuwatch.model.history import MAX_VALUE, HostRollup
from gpuwatch.model.host_use import HOST_READINGS, HostUse
from gpuwatch.store.columns import extremes, weighted_means

# A sweep of short jobs would otherwise make an hour's row grow without bound. Those that ran longest are kept.
MAX_HOST_ROWS = 64


def host_row(use: HostUse, seconds: float) -> HostRollup:
    """One reading that stood for that long, which `merge_host` gives its place."""
    values = tuple(
        None if (value := getattr(use, field.name)) is None else min(round(value / field.resolution), MAX_VALUE)
        for field in HOST_READINGS
    )
    return HostRollup(0, round(seconds * 1000), values, values)


def merge_host(user_job: int, parts: Sequence[HostRollup]) -> HostRollup:
    means = weighted_means([part.mean for part in parts], [part.milliseconds or 1 for part in parts])
    highs = extremes(max, [part.high for part in parts])
    return HostRollup(user_job, sum(part.milliseconds for part in parts), means, highs)


def limit_hosts(rows: list[HostRollup]) -> tuple[HostRollup, ...]:
    return tuple(sorted(rows, key=lambda row: -row.milliseconds)[:MAX_HOST_ROWS])
