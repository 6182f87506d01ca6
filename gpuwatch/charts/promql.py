"""Chart data through PromQL, from the series that agents export."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from gpuwatch.charts.grid import Grid, OwnerFilter, Shares, latest_card
from gpuwatch.charts.hosts import HostColumns
from gpuwatch.charts.prometheus import Prometheus, RangeSeries, equal_to, one_of
from gpuwatch.model.charts import Band, Column, GpuSeries, ProcessSeries, ShareSeries
from gpuwatch.model.gpu import CLOCK_EVENTS
from gpuwatch.model.host_use import HOST_READINGS
from gpuwatch.model.job import Job
from gpuwatch.model.readings import METRIC_PREFIX, READINGS, STORED_RESOLUTIONS
from gpuwatch.store.merging import last_known
from gpuwatch.store.tiers import TIERS, Tier
from gpuwatch.store.user_jobs import NodeSpan
from gpuwatch.text import label_text

# The metric of each reading, by field, and the factor from the metric's unit back to the field's.
_METRICS = {row.field: METRIC_PREFIX + row.metric for row in READINGS if row.metric}
_FACTORS = {row.field: 1 / row.unit.factor for row in READINGS}
# Two metrics show that a card was scraped, as a unified-memory card exports no memory and a MIG card no utilization.
_SCRAPE_METRICS = _METRICS["memory_used"], _METRICS["utilization"]
# Replicas of Prometheus, and an agent whose address changes, leave duplicate series. Grouping by these merges them.
_GPU = "node, gpu, uuid"
_PROCESS = (
    f"{_GPU}, pid, name, user, job_kind, job_id, job_name, account, job_namespace, job_pod, job_container, "
    "job_workload, job_workload_kind"
)
_PROCESS_MEMORY, _PROCESS_UTILIZATION = "gpuwatch_process_gpu_memory_bytes", "gpuwatch_process_sm_utilization_ratio"
# A share's step is divided into this many parts, to tell processes that ran together from those that took turns.
# It divides every step's length. A month in 200 steps then costs about 1,200 evaluations of each series.
_PARTS_PER_STEP = 10


class PromqlSource:
    name = "prometheus"

    def __init__(self, server: Prometheus) -> None:
        self._server = server

    def tiers(self, since: float) -> Sequence[Tier]:
        return TIERS

    def gpu(self, node: str, gpu: str, grid: Grid) -> tuple[GpuSeries | None, list[ProcessSeries]]:
        match = f"{equal_to('node', node)}, {equal_to('gpu' if gpu.isdigit() else 'uuid', gpu)}"
        found = self._server.ranges(_gpu_queries(match, grid) | _process_queries(match, match, grid), grid)
        card = latest_card(_gpu_series(found, grid), gpu)
        processes = [
            ProcessSeries(
                pid=int(labels["pid"]) if labels.get("pid", "").isdecimal() else None,
                name=labels.get("name") or labels.get("job_name") or "its processes",
                user=labels.get("user"),
                job=_job(labels),
                **columns,
            )
            for labels, columns in _process_columns(found, grid)
            if card and labels.get("uuid") == card.uuid
        ]
        return card, processes

    def node(self, node: str, grid: Grid) -> list[GpuSeries]:
        return _gpu_series(self._server.ranges(_gpu_queries(equal_to("node", node), grid), grid), grid)

    def shares(self, owner: OwnerFilter, spans: Sequence[NodeSpan], grid: Grid) -> Shares:
        if not spans:
            return Shares([], {})
        nodes = one_of("node", [span.node for span in spans])
        if owner.user:
            selected = equal_to("user", label_text(owner.user))
        else:
            selected = one_of("job_id", map(label_text, owner.job_ids))
        queries = _share_queries(f"{nodes}, {selected}", nodes, grid)
        queries["reported"] = _reported_query(nodes, grid)
        found = self._server.ranges(queries | {"reasons": _gpu_queries(nodes, grid)["reasons"]}, grid)
        shares = [
            ShareSeries(
                node=labels.get("node", ""),
                gpu=_index(labels),
                uuid=labels.get("uuid", ""),
                clock_event_reasons=[],
                **columns,
            )
            for labels, columns in _process_columns(found, grid)
        ]
        masks = _clock_event_masks(found["reasons"], grid)
        for share in shares:
            steps = zip(masks[share.uuid], share.memory, share.utilization, strict=True)
            share.clock_event_reasons = [None if own == [None, None] else mask for mask, *own in steps]
        reported = {
            labels.get("node", ""): {step for step, value in enumerate(column) if value is not None}
            for labels, column in found["reported"]
        }
        return Shares(shares, reported)

    def hosts(self, owner: OwnerFilter, spans: Sequence[NodeSpan], grid: Grid) -> list[HostColumns]:
        if not spans:
            return []
        match = f"{one_of('node', [span.node for span in spans])}, {one_of('job_id', map(label_text, owner.job_ids))}"
        queries = {
            f"{field.name}:{function}": f"{'sum' if field.is_additive else 'max'}"
            f"({_over_step(function, field.metric, match, grid, 'node, job_id')}) / {field.unit.factor}"
            for field in HOST_READINGS
            for function in ("avg", "max")
        }
        found = self._server.ranges(queries, grid)
        return [
            HostColumns(field.name, mean, high)
            for field in HOST_READINGS
            for (_, mean), (_, high) in zip(found[f"{field.name}:avg"], found[f"{field.name}:max"], strict=False)
        ]


def _over_step(function: str, metric: str, match: str, grid: Grid, by: str = _GPU) -> str:
    """Scrapes may be further apart than steps. The last value then stands in, until its series goes stale."""
    series = f"{metric}{{{match}}}"
    return f"({function} by ({by}) ({function}_over_time({series}[{grid.step}s])) or {function} by ({by}) ({series}))"


def _gpu_queries(match: str, grid: Grid) -> dict[str, str]:
    queries = {
        f"{reading}:{function}": _over_step(function, _METRICS[reading], match, grid)
        for reading in STORED_RESOLUTIONS
        for function in ("min", "avg", "max")
    }
    return queries | {
        "memory_total": _over_step("max", _METRICS["memory_total"], match, grid),
        "power_limit": _over_step("max", _METRICS["power_limit_watts"], match, grid),
        "reasons": _over_step("max", "gpuwatch_gpu_clock_event_active", match, grid, f"{_GPU}, reason"),
    }


def _reported_query(match: str, grid: Grid) -> str:
    """Has a value for each node that was scraped in the step."""
    return " or ".join(_over_step("max", metric, match, grid, "node") for metric in _SCRAPE_METRICS)


def _process_queries(match: str, gpu_match: str, grid: Grid) -> dict[str, str]:
    scrapes = " or ".join(
        f"max by ({_GPU}) (count_over_time({metric}{{{gpu_match}}}[{grid.step}s]))" for metric in _SCRAPE_METRICS
    )

    def stacking_mean(metric: str) -> str:
        series = f"{metric}{{{match}}}"
        summed = f"max by ({_PROCESS}) (sum_over_time({series}[{grid.step}s]))"
        return f"(({summed} / on ({_GPU}) group_left () ({scrapes})) or max by ({_PROCESS}) ({series}))"

    return {
        "memory": stacking_mean(_PROCESS_MEMORY),
        "peak_memory": _over_step("max", _PROCESS_MEMORY, match, grid, _PROCESS),
        "utilization": stacking_mean(_PROCESS_UTILIZATION),
    }


def _share_queries(match: str, gpu_match: str, grid: Grid) -> dict[str, str]:
    part = grid._replace(step=grid.step // _PARTS_PER_STEP)

    def over_parts(function: str, metric: str) -> str:
        """A part without any of the processes has no value, so it does not count as 0."""
        summed = f"sum by ({_GPU}) ({_over_step(function, metric, match, part, _PROCESS)})"
        # Prometheus 2 includes a range's start, at which the previous step's last part is evaluated.
        return f"{function}_over_time(({summed})[{grid.step * 1000 - 1}ms:{part.step}s])"

    # Processes may still have taken turns within a part, so the card's own peak caps the sum.
    peak, card = over_parts("max", _PROCESS_MEMORY), _over_step("max", _METRICS["memory_used"], gpu_match, grid)
    utilization = over_parts("avg", _PROCESS_UTILIZATION)
    return {
        "memory": f"sum by ({_GPU}) ({_process_queries(match, gpu_match, grid)['memory']})",
        "peak_memory": f"(({card} < {peak}) or {peak})",
        "utilization": f"clamp_max({utilization}, 1)",
    }


def _scaled(column: Column, factor: float) -> Column:
    return [None if value is None else round(value * factor, 1) for value in column]


def _index(labels: dict[str, str]) -> int:
    return int(labels["gpu"]) if labels.get("gpu", "").isdecimal() else 0


def _job(labels: dict[str, str]) -> Job | None:
    if "job_id" not in labels:
        return None
    fields = "name", "namespace", "pod", "container", "workload", "workload_kind"
    details: dict[str, Any] = {field: labels.get(f"job_{field}") for field in fields}
    return Job(kind=labels.get("job_kind", "process"), id=labels["job_id"], account=labels.get("account"), **details)


def _process_columns(found: dict[str, list[RangeSeries]], grid: Grid) -> list[tuple[dict[str, str], dict[str, Column]]]:
    factors = {"memory": 1, "peak_memory": 1, "utilization": 100}
    processes: dict[frozenset[tuple[str, str]], dict[str, Column]] = {}
    for name, factor in factors.items():
        for labels, column in found[name]:
            columns = processes.setdefault(frozenset(labels.items()), {key: grid.column() for key in factors})
            columns[name] = _scaled(column, factor)
    return [(dict(labels), columns) for labels, columns in processes.items()]


def _gpu_series(found: dict[str, list[RangeSeries]], grid: Grid) -> list[GpuSeries]:
    cards: dict[str, GpuSeries] = {}

    def card_of(labels: dict[str, str]) -> GpuSeries:
        uuid = labels.get("uuid", "")
        return cards.setdefault(
            uuid, GpuSeries(uuid=uuid, index=_index(labels), clock_event_reasons=[None] * grid.length)
        )

    for reading in STORED_RESOLUTIONS:
        for function, field in (("min", "min"), ("avg", "mean"), ("max", "max")):
            for labels, column in found[f"{reading}:{function}"]:
                empty = Band(min=grid.column(), mean=grid.column(), max=grid.column())
                band = card_of(labels).readings.setdefault(reading, empty)
                # A card has a series for each index that it has had.
                pairs = zip(getattr(band, field), _scaled(column, _FACTORS[reading]), strict=True)
                setattr(band, field, [old if new is None else new for old, new in pairs])
    for labels, column in found["memory_total"]:
        card_of(labels).memory_total = int(last_known(column) or 0) or None
    for labels, column in found["power_limit"]:
        card_of(labels).power_limit_watts = last_known(column)
    masks = _clock_event_masks(found["reasons"], grid)
    for labels, _ in found["reasons"]:
        card_of(labels).clock_event_reasons = masks[labels.get("uuid", "")]
    return list(cards.values())


def _clock_event_masks(reasons: list[RangeSeries], grid: Grid) -> dict[str, list[int | None]]:
    """NVML's bit mask in each step, by the GPU's UUID."""
    by_gpu: dict[str, list[int | None]] = defaultdict(lambda: [None] * grid.length)
    for labels, column in reasons:
        masks, bit = by_gpu[labels.get("uuid", "")], CLOCK_EVENTS.get(labels.get("reason", ""), 0)
        for step, active in enumerate(column):
            if active is not None:
                masks[step] = (masks[step] or 0) | (bit if active else 0)
    return by_gpu
