"""Series for a node's InfiniBand and RoCE ports, and its fabric manager."""

from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from gpuwatch.model.report import NodeReport
from gpuwatch.server.metrics.family import family, scaled

_BYTES_PER_GIGABIT = 1e9 / 8


def network_families(report: NodeReport) -> Iterator[Metric]:
    node = {"node": report.node}
    ports = [(node | {"device": port.device, "port": str(port.number)}, port) for port in report.ports]
    yield family(
        "gpuwatch_port_up", "1 if an InfiniBand or RoCE port is active.", ((labels, p.up) for labels, p in ports)
    )
    yield family(
        "gpuwatch_port_rate_bytes_per_second",
        "The speed of its link.",
        ((labels, scaled(port.gigabits_per_second, _BYTES_PER_GIGABIT)) for labels, port in ports),
    )
    yield family(
        "gpuwatch_port_downs_total", "Times that it went down.", ((labels, p.times_down) for labels, p in ports)
    )
    yield family(
        "gpuwatch_port_errors_total", "Errors of its physical link.", ((labels, p.errors) for labels, p in ports)
    )
    yield family(
        "gpuwatch_fabric_manager_up",
        "1 if the fabric manager runs, on a node that has NVSwitches.",
        [(node, report.fabric_manager_running)],
    )
