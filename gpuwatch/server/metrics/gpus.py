"""Series for each GPU."""

from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from gpuwatch.model.gpu import CLOCK_EVENTS, Gpu
from gpuwatch.model.report import NodeReport
from gpuwatch.model.summary import NodeSummary
from gpuwatch.server.metrics.family import Labels, family, scaled

_PERCENT, _MEGA = 0.01, 1e6

# The name after `gpuwatch_gpu_`, the field of Gpu, the factor to base units, and the help text.
READINGS = (
    ("memory_total_bytes", "memory_total", 1, "Memory on the card, the driver's reserve included."),
    ("memory_used_bytes", "memory_used", 1, "Memory in use, without the driver's reserve."),
    ("memory_free_bytes", "memory_free", 1, "Memory that can still be allocated."),
    ("utilization_ratio", "utilization", _PERCENT, "Share of time in which any kernel ran."),
    ("memory_utilization_ratio", "memory_utilization", _PERCENT, "Share of time in which memory was read or written."),
    ("encoder_utilization_ratio", "encoder_utilization", _PERCENT, "Use of the video encoder."),
    ("decoder_utilization_ratio", "decoder_utilization", _PERCENT, "Use of the video decoder."),
    ("sm_activity_ratio", "sm_activity", _PERCENT, "Share of the multiprocessors that were busy."),
    ("sm_occupancy_ratio", "sm_occupancy", _PERCENT, "Resident warps, as a share of the most possible."),
    ("tensor_activity_ratio", "tensor_activity", _PERCENT, "Share of time in which the tensor cores worked."),
    ("dram_activity_ratio", "dram_activity", _PERCENT, "Share of the memory bandwidth in use."),
    ("pcie_transmit_bytes_per_second", "pcie_tx_bytes_per_second", 1, "PCIe traffic from the card."),
    ("pcie_receive_bytes_per_second", "pcie_rx_bytes_per_second", 1, "PCIe traffic to the card."),
    ("nvlink_transmit_bytes_per_second", "nvlink_tx_bytes_per_second", 1, "NVLink traffic from the card."),
    ("nvlink_receive_bytes_per_second", "nvlink_rx_bytes_per_second", 1, "NVLink traffic to the card."),
    ("power_watts", "power_watts", 1, "Power drawn."),
    ("power_limit_watts", "power_limit_watts", 1, "The power limit in force."),
    ("energy_joules_total", "energy_joules", 1, "Energy used since the driver loaded."),
    ("temperature_celsius", "temperature_celsius", 1, "Temperature of the chip."),
    ("memory_temperature_celsius", "memory_temperature_celsius", 1, "Temperature of the memory."),
    ("fan_speed_ratio", "fan_percent", _PERCENT, "Fan speed, as a share of its maximum."),
    ("sm_clock_hertz", "sm_clock_mhz", _MEGA, "Clock of the multiprocessors."),
    ("memory_clock_hertz", "memory_clock_mhz", _MEGA, "Clock of the memory."),
    ("ecc_corrected_errors_total", "ecc_corrected", 1, "Corrected memory errors since the driver loaded."),
    ("ecc_uncorrected_errors_total", "ecc_uncorrected", 1, "Uncorrected memory errors since the driver loaded."),
    ("remapped_rows_corrected_total", "remapped_rows_corrected", 1, "Rows remapped for corrected errors."),
    ("remapped_rows_uncorrected_total", "remapped_rows_uncorrected", 1, "Rows remapped for uncorrected errors."),
    ("row_remap_pending", "row_remap_pending", 1, "1 if a row remap waits for a reset."),
    ("row_remap_failed", "row_remap_failed", 1, "1 if a row remap has ever failed."),
    ("pcie_replays_total", "pcie_replays", 1, "PCIe packets that had to be sent again."),
)


def gpu_labels(node: str, gpu: Gpu) -> Labels:
    return {"node": node, "gpu": str(gpu.index), "uuid": gpu.uuid}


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
            (labels, None if glance.state == "unknown" else glance.state == "free")
            for (labels, _), glance in zip(gpus, summary.gpus, strict=True)
        ),
    )
    for name, field, factor, description in READINGS:
        samples = ((labels, scaled(getattr(gpu, field), factor)) for labels, gpu in gpus)
        yield family(f"gpuwatch_gpu_{name}", description, samples)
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
