"""A job's use of its hosts over time, from the series of each of its parts."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from gpuwatch.model.charts import Column, HostSeries
from gpuwatch.model.host_use import HOST_READINGS, HostField, HostUse
from gpuwatch.model.readings import BYTES


class HostColumns(NamedTuple):
    """One reading of one job on one node."""

    name: str
    mean: Column
    max: Column


def host_series(parts: Sequence[HostColumns]) -> HostSeries | None:
    series = HostSeries()
    means: dict[str, Any] = {}
    peaks: dict[str, Any] = {}
    for field in HOST_READINGS:
        own = [part for part in parts if part.name == field.name]
        mean, high = _combine(field, [part.mean for part in own]), _combine(field, [part.max for part in own])
        known_means, known_highs = ([value for value in column if value is not None] for column in (mean, high))
        if known_means and known_highs:
            digits = None if field.unit == BYTES else 2
            series.mean[field.name], series.max[field.name] = mean, high
            means[field.name], peaks[field.name] = round(fmean(known_means), digits), round(max(known_highs), digits)
    series.overall_mean, series.overall_max = HostUse(**means), HostUse(**peaks)
    return series if means else None


def _combine(field: HostField, columns: Sequence[Column]) -> Column:
    steps = ([value for value in step if value is not None] for step in zip(*columns, strict=True))
    return [round(sum(known) if field.is_additive else max(known), 2) if known else None for known in steps]
