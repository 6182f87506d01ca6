"""The hub's own series, whose number does not grow with the cluster."""

from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from gpuwatch.hub.core import Hub
from gpuwatch.model.overview import add_up
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.metrics.daemon import detector_failures
from gpuwatch.server.metrics.family import family, scaled


def cluster_families(cluster: Cluster) -> Iterator[Metric]:
    totals = add_up([node.summary for node in cluster.nodes()])
    nodes = {"up": totals.nodes - totals.nodes_down, "down": totals.nodes_down}
    yield family("gpuwatch_cluster_nodes", "Nodes that the hub knows.", (({"state": s}, n) for s, n in nodes.items()))
    yield family(
        "gpuwatch_cluster_gpus", "GPUs on those nodes.", (({"state": s}, n) for s, n in totals.gpus_by_state.items())
    )
    for name, value, description in (
        ("memory_total_bytes", totals.memory_total, "Memory of the GPUs that report it."),
        ("memory_used_bytes", totals.memory_used, "The part of it in use."),
        ("utilization_ratio", scaled(totals.utilization, 0.01), "The mean utilization of the GPUs."),
        ("power_watts", totals.power_watts, "Power that the GPUs draw."),
    ):
        yield family(f"gpuwatch_cluster_{name}", description, [({}, value)])


def hub_families(hub: Hub) -> Iterator[Metric]:
    yield detector_failures(hub.pipeline.detector_failures)
    yield family(
        "gpuwatch_hub_batches_total",
        "Batches from agents, by what became of them.",
        (({"outcome": o}, hub.batches[o]) for o in ("stored", "not_stored", "malformed", "unwelcome")),
    )
    yield family(
        "gpuwatch_hub_overload_refusals_total",
        "Batches that were refused unread, for lack of room. Their agents send them again.",
        [({}, hub.overload.refusals)],
    )
