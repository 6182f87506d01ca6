"""The series that only a node has."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client.metrics_core import Metric

from gpuwatch.agent.feed import Feed
from gpuwatch.agent.latest import LatestSample
from gpuwatch.collect.sampler import SamplerHealth
from gpuwatch.config.metrics import MetricsSettings
from gpuwatch.server.metrics.alerts import alert_details
from gpuwatch.server.metrics.dcgm import dcgm_families
from gpuwatch.server.metrics.family import family, workload_labels
from gpuwatch.server.metrics.gpus import gpu_families, gpu_labels, verdict_families
from gpuwatch.server.metrics.network import network_families
from gpuwatch.server.metrics.processes import process_families
from gpuwatch.text import label_text

if TYPE_CHECKING:
    from gpuwatch.agent.uplink import Uplink


def node_families(latest: LatestSample, feed: Feed, settings: MetricsSettings) -> Iterator[Metric]:
    node, live = latest.node, latest.get()
    if live is None or live.report is None:
        return
    report, labels = live.report, {"node": node}
    problem = report.driver_problem
    versions = {"driver_version": report.driver_version or "", "cuda_version": report.cuda_version or ""}
    yield family("gpuwatch_node_info", "The driver's versions, as labels.", [(labels | versions, 1)])
    yield family("gpuwatch_driver_up", "1 if NVML answers and shows a GPU.", [(labels, not report.blindness)])
    yield family(
        "gpuwatch_driver_problem",
        "Present while the driver has a problem, with the reason.",
        [(labels | {"reason": problem.reason}, 1)] if problem else [],
    )
    yield family("gpuwatch_last_sample_time_seconds", "When the latest sample was taken.", [(labels, report.time)])
    if not latest.is_stale():  # old readings would pass for new ones
        yield from gpu_families(report, live.summary)
        yield from verdict_families(report, live.summary)
        yield from network_families(report)
        yield from process_families(report, settings)
        if settings.dcgm:
            yield from dcgm_families(report, feed.last_xids, settings)
    yield from alert_details(live.firing)

    gpus = {gpu.uuid: gpu_labels(node, gpu) for gpu in report.gpus}
    yield family(
        "gpuwatch_gpu_xid_events_total",
        "Xid events since the agent started, each counted once.",
        ((gpus[uuid] | {"code": str(code)}, count) for (uuid, code), count in feed.xids.copy().items() if uuid in gpus),
    )
    usage = [
        (labels | {"user": label_text(user)} | workload_labels(namespace, workload), part, milliseconds / 1000)
        for ((user, namespace, workload), part), milliseconds in feed.milliseconds.copy().items()
    ]
    yield family(
        "gpuwatch_usage_held_seconds_total",
        "GPU time that a user held. A shared GPU is split among its users.",
        ((owner, seconds) for owner, part, seconds in usage if part == "held"),
    )
    yield family(
        "gpuwatch_usage_used_seconds_total",
        "The part of it in which the GPU worked.",
        ((owner, seconds) for owner, part, seconds in usage if part == "used"),
    )
    yield family(
        "gpuwatch_usage_wasted_seconds_total",
        "The part of it that was wasted: idle, stalled or stray.",
        ((owner | {"reason": part}, seconds) for owner, part, seconds in usage if part not in ("held", "used")),
    )


def sampler_families(health: SamplerHealth) -> Iterator[Metric]:
    sources = [({"source": source.name}, source) for source in health.sources]
    yield family("gpuwatch_collector_success", "1 if a source was read in full.", ((at, s.ok) for at, s in sources))
    yield family(
        "gpuwatch_collector_duration_seconds", "How long that took.", ((at, source.seconds) for at, source in sources)
    )
    for name, value, description in (
        ("restarts_total", health.nvml_restarts, "NVML child processes that had to be replaced."),
        ("stuck_children", health.nvml_stuck_children, "Children that were killed, and are still inside the driver."),
        ("cpu_seconds_total", health.nvml_cpu_seconds, "CPU time of those children, nearly all of it in NVML."),
    ):
        yield family(f"gpuwatch_nvml_{name}", description, [({}, value)])


def uplink_families(uplink: "Uplink") -> Iterator[Metric]:
    spool = uplink.spool
    yield family("gpuwatch_hub_connected", "1 if the latest push reached the hub.", [({}, uplink.connected)])
    yield family("gpuwatch_spool_size_bytes", "What waits for the hub.", [({}, spool.size)])
    yield family("gpuwatch_spool_dropped_total", "Spool records that the hub will never get.", [({}, spool.dropped)])
