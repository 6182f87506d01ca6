"""Series for each process, or for each job."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from prometheus_client.metrics_core import Metric

from gpuwatch.config.metrics import MetricsSettings
from gpuwatch.model.host_use import HOST_READINGS, HostUse, combined
from gpuwatch.model.readings import PERCENT_TO_RATIO
from gpuwatch.model.report import NodeReport, ProcessReport
from gpuwatch.server.metrics.family import Labels, column_family, family, scaled
from gpuwatch.server.metrics.gpus import gpu_labels
from gpuwatch.text import label_text

_LabelPairs = tuple[tuple[str, str], ...]


@dataclass
class _ProcessTotals:
    labels: Labels
    memory: int | None = None
    utilization: float | None = None


def _owner_labels(pid: int, process: ProcessReport | None, by_pid: bool) -> Labels:
    labels = {"user": label_text(process.user if process else None)}
    if by_pid:
        labels |= {"pid": str(pid), "name": label_text(process.name if process else None)}
    if process:
        job = process.job
        # These have a `job_` prefix, since Prometheus uses `job`, `namespace`, `pod` and `container` for the target.
        named = {
            "job_kind": job.kind,
            # A plain process's job id contains its pid, which would make a new series for every process after all.
            "job_id": job.id if by_pid or job.kind != "process" else None,
            "job_name": job.name,
            "account": job.account,
            "job_namespace": job.namespace,
            "job_pod": job.pod,
            "job_container": job.container,
            "job_workload": job.workload,
            "job_workload_kind": job.workload_kind,
            # Pod labels are named as kube-state-metrics names them.
            **{f"label_{re.sub('[^a-zA-Z0-9_]', '_', key)}": value for key, value in (job.labels or {}).items()},
        }
        labels |= {name: label_text(value) for name, value in named.items() if value}
    return labels


def process_families(report: NodeReport, settings: MetricsSettings) -> Iterator[Metric]:
    if settings.processes == "none":
        return
    processes = {process.pid: process for process in report.processes}
    uses: dict[tuple[str, ...], _ProcessTotals] = {}
    for gpu in report.gpus:
        for allocation in gpu.allocations or ():
            owner = _owner_labels(allocation.pid, processes.get(allocation.pid), settings.processes == "pid")
            labels = gpu_labels(report.node, gpu) | owner
            use = uses.setdefault((*labels, *labels.values()), _ProcessTotals(labels))
            if allocation.memory_used is not None:
                use.memory = (use.memory or 0) + allocation.memory_used
            if allocation.sm_utilization is not None:
                use.utilization = min((use.utilization or 0) + allocation.sm_utilization, 100)
    kept = list(uses.values())
    if len(kept) > settings.max_process_series:
        kept = sorted(kept, key=lambda use: -(use.memory or 0))[: settings.max_process_series]
    yield family(
        "gpuwatch_process_gpu_memory_bytes", "GPU memory that a process holds.", ((u.labels, u.memory) for u in kept)
    )
    yield family(
        "gpuwatch_process_sm_utilization_ratio",
        "A process's use of the multiprocessors, smoothed over about ten seconds.",
        ((use.labels, scaled(use.utilization, PERCENT_TO_RATIO)) for use in kept),
    )
    yield family(
        "gpuwatch_process_series_dropped",
        "Series left out by metrics.max_process_series.",
        [({"node": report.node}, len(uses) - len(kept))],
    )
    yield from _host_families(report, settings)


def _host_families(report: NodeReport, settings: MetricsSettings) -> Iterator[Metric]:
    processes = {process.job.id: process for process in report.processes}
    jobs: dict[_LabelPairs, list[HostUse]] = defaultdict(list)
    for use in report.host_use:
        if process := processes.get(use.job_id):
            labels = {"node": report.node} | _owner_labels(process.pid, process, settings.processes == "pid")
            jobs[tuple(item for item in labels.items() if item[0] not in ("pid", "name"))].append(use)
    kept = list(jobs.items())[: settings.max_process_series]
    yield from _job_families(tuple((labels, tuple(parts)) for labels, parts in kept))


@lru_cache(maxsize=1)  # the host is read far less often than the GPUs
def _job_families(jobs: tuple[tuple[_LabelPairs, tuple[HostUse, ...]], ...]) -> list[Metric]:
    labels, uses = [dict(pairs) for pairs, _ in jobs], [combined(parts) for _, parts in jobs]
    return [
        column_family(field.metric, field.help, labels, [use[field.name] for use in uses], field.unit.factor)
        for field in HOST_READINGS
    ]
