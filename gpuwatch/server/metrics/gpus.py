"""Series for each GPU."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import get_args

from prometheus_client.metrics_core import Metric

from gpuwatch.model.gpu import CLOCK_EVENTS, Gpu
from gpuwatch.model.readings import METRIC_PREFIX, PERCENT_TO_RATIO, READINGS
from gpuwatch.model.report import NodeReport
from gpuwatch.model.summary import NodeSummary
from gpuwatch.model.verdict import Health, Verdict
from gpuwatch.server.metrics.family import Labels, column_family, family, scaled

_EXPORTED = {METRIC_PREFIX + reading.metric: reading for reading in READINGS if reading.metric}
_exported_values = attrgetter(*(reading.field for reading in _EXPORTED.values()))


def gpu_labels(node: str, gpu: Gpu) -> Labels:
    return {"node": node, "gpu": str(gpu.index), "uuid": gpu.uuid}


def verdict_families(report: NodeReport, summary: NodeSummary) -> Iterator[Metric]:
    node = {"node": report.node}
    yield family(
        "gpuwatch_node_health",
        "1 for the node's verdict and 0 for the others, by `health`: healthy, degraded, drain or unknown.",
        _by_health(node, summary.verdict),
    )
    yield family(
        "gpuwatch_gpu_health",
        "1 for the GPU's verdict and 0 for the others, by `health`.",
        (
            sample
            for gpu, shown in zip(report.gpus, summary.gpus, strict=True)
            for sample in _by_health(gpu_labels(report.node, gpu), shown.verdict)
        ),
    )
    in_maintenance = summary.maintenance is not None and summary.maintenance.state == "active"
    yield family(
        "gpuwatch_node_out_of_service",
        "1 while the node is out of service, by `cause`: maintenance, or scheduler for a drain or a cordon.",
        [
            (node | {"cause": "maintenance"}, in_maintenance),
            (node | {"cause": "scheduler"}, bool(summary.scheduler_drain)),
        ],
    )


def _by_health(labels: Labels, verdict: Verdict | None) -> Iterator[tuple[Labels, bool]]:
    for health in get_args(Health):
        yield labels | {"health": health}, health == (verdict.health if verdict else "unknown")


def _reading_families(labels: Sequence[Labels], gpus: Sequence[Gpu]) -> Iterator[Metric]:
    columns = zip(*map(_exported_values, gpus), strict=True) if gpus else [()] * len(_EXPORTED)
    for (name, reading), column in zip(_EXPORTED.items(), columns, strict=True):
        yield column_family(name, reading.help, labels, column, reading.unit.factor)


def gpu_families(report: NodeReport, summary: NodeSummary) -> Iterator[Metric]:
    gpus = [(gpu_labels(report.node, gpu), gpu) for gpu in report.gpus]
    yield family(
        "gpuwatch_gpu_info",
        "The card's fixed facts, as labels.",
        (
            (labels | {"model": g.name or "", "pci_bus_id": g.pci_bus_id or "", "arch": g.compute_capability or ""}, 1)
            for labels, g in gpus
        ),
    )
    yield family("gpuwatch_gpu_up", "1 if the card could be read.", ((labels, not g.fault) for labels, g in gpus))
    yield family(
        "gpuwatch_gpu_free",
        "1 if the card is healthy, unused and granted to nobody.",
        (
            (labels, None if shown.state == "unknown" else shown.state == "free")
            for (labels, _), shown in zip(gpus, summary.gpus, strict=True)
        ),
    )
    yield from _reading_families([labels for labels, _ in gpus], report.gpus)
    yield family(
        "gpuwatch_gpu_clock_event_active",
        "1 while this reason holds the clocks down.",
        (
            (labels | {"reason": reason}, bool(gpu.clock_event_reasons & bit))
            for labels, gpu in gpus
            if gpu.clock_event_reasons is not None
            for reason, bit in CLOCK_EVENTS.items()
        ),
    )
    instances = [
        (labels | {"mig_uuid": instance.uuid, "profile": instance.profile or ""}, instance)
        for labels, gpu in gpus
        for instance in gpu.mig_instances
    ]
    for field, description in (("total", "Memory of"), ("used", "Memory in use in"), ("free", "Free memory in")):
        samples = ((labels, getattr(instance, f"memory_{field}")) for labels, instance in instances)
        yield family(f"gpuwatch_mig_memory_{field}_bytes", f"{description} a MIG instance.", samples)
    for field, description in (
        ("graphics_activity", "Share of time in which a MIG instance ran any kernel."),
        ("sm_activity", "Share of a MIG instance's multiprocessors that were busy."),
        ("tensor_activity", "Share of time in which a MIG instance's tensor cores worked."),
        ("dram_activity", "Share of a MIG instance's memory bandwidth in use."),
    ):
        samples = ((labels, scaled(getattr(instance, field), PERCENT_TO_RATIO)) for labels, instance in instances)
        yield family(f"gpuwatch_mig_{field}_ratio", description, samples)
