"""A short way to write a metric family."""

from collections.abc import Iterable

from prometheus_client.metrics_core import Metric
from prometheus_client.samples import Sample

from gpuwatch.text import label_text

Labels = dict[str, str]

_DECIMALS = 9


def family(name: str, description: str, samples: Iterable[tuple[Labels, float | None]], kind: str = "gauge") -> Metric:
    """A name that ends in `_total` is a counter. An unknown value exports no series."""
    metric = Metric(name.removesuffix("_total"), description, "counter" if name.endswith("_total") else kind)
    metric.samples = [Sample(name, labels, value) for labels, value in samples if value is not None]
    return metric


def column_family(
    name: str, description: str, labels: Iterable[Labels], values: Iterable[float | None], factor: float
) -> Metric:
    """As `family` with `scaled` values, in one pass, for the families that make up most of every sample's body."""
    metric = family(name, description, ())
    metric.samples = [
        Sample(name, own, round(value * factor, _DECIMALS))
        for own, value in zip(labels, values, strict=True)
        if value is not None
    ]
    return metric


def workload_labels(namespace: str | None, workload: str | None) -> Labels:
    """Empty outside Kubernetes."""
    named = {"job_namespace": namespace, "job_workload": workload}
    return {name: label_text(value) for name, value in named.items() if value}


def scaled(value: float | None, factor: float) -> float | None:
    """Rounded, so that 57 percent is 0.57 and not 0.5700000000000001."""
    return None if value is None else round(value * factor, _DECIMALS)
