"""The same readings under dcgm-exporter's names, units and labels, for dashboards that were made for it."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client.metrics_core import Metric

from gpuwatch.config.metrics import MetricsSettings
from gpuwatch.model.gpu import Gpu, MigInstance
from gpuwatch.model.job import Job
from gpuwatch.model.report import NodeReport
from gpuwatch.server.metrics.family import Labels, family, scaled
from gpuwatch.text import MIB, label_text

# The name after `DCGM_FI_`, the field of Gpu, the factor to DCGM's unit, and the help text.
_GAUGES = (
    ("DEV_SM_CLOCK", "sm_clock_mhz", 1, "Clock of the multiprocessors, in MHz."),
    ("DEV_MEM_CLOCK", "memory_clock_mhz", 1, "Clock of the memory, in MHz."),
    ("DEV_MEMORY_TEMP", "memory_temperature_celsius", 1, "Temperature of the memory, in Celsius."),
    ("DEV_GPU_TEMP", "temperature_celsius", 1, "Temperature of the chip, in Celsius."),
    ("DEV_POWER_USAGE", "power_watts", 1, "Power drawn, in watts."),
    ("DEV_GPU_UTIL", "utilization", 1, "Time in which any kernel ran, in percent."),
    ("DEV_MEM_COPY_UTIL", "memory_utilization", 1, "Time in which memory was read or written, in percent."),
    ("DEV_ENC_UTIL", "encoder_utilization", 1, "Use of the video encoder, in percent."),
    ("DEV_DEC_UTIL", "decoder_utilization", 1, "Use of the video decoder, in percent."),
    ("DEV_ROW_REMAP_FAILURE", "row_remap_failed", 1, "1 if a row remap has ever failed."),
    ("PROF_GR_ENGINE_ACTIVE", "graphics_activity", 0.01, "Share of time in which the graphics engine worked."),
    ("PROF_SM_ACTIVE", "sm_activity", 0.01, "Share of the multiprocessors that were busy."),
    ("PROF_PIPE_TENSOR_ACTIVE", "tensor_activity", 0.01, "Share of time in which the tensor cores worked."),
    ("PROF_DRAM_ACTIVE", "dram_activity", 0.01, "Share of the memory bandwidth in use."),
    ("PROF_PCIE_TX_BYTES", "pcie_tx_bytes_per_second", 1, "PCIe traffic from the card, in bytes a second."),
    ("PROF_PCIE_RX_BYTES", "pcie_rx_bytes_per_second", 1, "PCIe traffic to the card, in bytes a second."),
)
# Exported untyped, since prometheus-client would add `_total` to a counter's name.
_COUNTERS = (
    ("DEV_TOTAL_ENERGY_CONSUMPTION", "energy_joules", 1000, "Energy used since the driver loaded, in millijoules."),
    ("DEV_PCIE_REPLAY_COUNTER", "pcie_replays", 1, "PCIe packets that had to be sent again."),
    ("DEV_UNCORRECTABLE_REMAPPED_ROWS", "remapped_rows_uncorrected", 1, "Rows remapped for uncorrected errors."),
    ("DEV_CORRECTABLE_REMAPPED_ROWS", "remapped_rows_corrected", 1, "Rows remapped for corrected errors."),
)


def _reserve(device: Gpu | MigInstance) -> int | None:
    if device.memory_total is None or device.memory_used is None or device.memory_free is None:
        return None
    return max(device.memory_total - device.memory_used - device.memory_free, 0)


_MEMORY: tuple[tuple[str, Callable[[Gpu | MigInstance], int | None], str], ...] = (
    ("DEV_FB_FREE", lambda device: device.memory_free, "Free memory, in MiB."),
    ("DEV_FB_USED", lambda device: device.memory_used, "Memory in use, in MiB."),
    ("DEV_FB_RESERVED", _reserve, "The driver's reserve, in MiB."),
)


def dcgm_families(report: NodeReport, last_xids: Mapping[str, int], settings: MetricsSettings) -> Iterator[Metric]:
    gpus = [(_card_labels(report, g, settings) | _holder_labels(report, g, g.uuid), g) for g in report.gpus]
    for table, kind in ((_GAUGES, "gauge"), (_COUNTERS, "unknown")):
        for name, field, factor, description in table:
            samples = ((labels, scaled(getattr(gpu, field), factor)) for labels, gpu in gpus)
            yield family(f"DCGM_FI_{name}", description, samples, kind)

    # A partitioned card reports memory for each instance in place of the whole.
    devices: list[tuple[Labels, Gpu | MigInstance]] = [(labels, gpu) for labels, gpu in gpus if not gpu.mig_instances]
    for gpu in report.gpus:
        for instance in {each.gpu_instance_id: each for each in gpu.mig_instances}.values():
            own = {"GPU_I_PROFILE": instance.profile or "", "GPU_I_ID": str(instance.gpu_instance_id)}
            devices.append(
                (_card_labels(report, gpu, settings) | own | _holder_labels(report, gpu, instance.uuid), instance)
            )
    for name, read, description in _MEMORY:
        sizes = ((labels, read(device)) for labels, device in devices)
        yield family(f"DCGM_FI_{name}", description, ((labels, size and size // MIB) for labels, size in sizes))

    yield family(
        "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL",
        "NVLink traffic in both directions, in thousands of KiB a second.",
        (
            (labels, round((gpu.nvlink_tx_bytes_per_second + gpu.nvlink_rx_bytes_per_second) / 1024 / 1000))
            for labels, gpu in gpus
            if gpu.nvlink_tx_bytes_per_second is not None and gpu.nvlink_rx_bytes_per_second is not None
        ),
    )
    codes = [(labels, last_xids.get(gpu.uuid, 0)) for labels, gpu in gpus]
    yield family(
        "DCGM_FI_DEV_XID_ERRORS",
        "The last Xid since the agent started, or 0.",
        ((labels | {"err_code": str(code)}, code) for labels, code in codes),
    )


def _card_labels(report: NodeReport, gpu: Gpu, settings: MetricsSettings) -> Labels:
    return {
        "gpu": str(gpu.index),
        "UUID": gpu.uuid,
        "pci_bus_id": gpu.pci_bus_id or "",
        "device": f"nvidia{gpu.index if gpu.minor is None else gpu.minor}",
        "modelName": gpu.name or "",
        settings.dcgm_hostname_label: report.node,
        "DCGM_FI_DRIVER_VERSION": report.driver_version or "",
    }


def _holder_labels(report: NodeReport, gpu: Gpu, uuid: str) -> Labels:
    """The pod or Slurm job that a device was given to, if there is exactly one."""
    jobs: set[Job] = {reservation.job for reservation in report.reservations if uuid in reservation.gpu_uuids}
    if not jobs:
        pids = {a.pid for a in gpu.allocations or () if (a.mig_uuid or gpu.uuid) == uuid}
        jobs = {p.job for p in report.processes if p.pid in pids and p.job.kind in ("slurm", "kubernetes")}
    job = jobs.pop() if len(jobs) == 1 else None
    if job and job.kind == "kubernetes":
        return {name: label_text(getattr(job, name)) for name in ("pod", "namespace", "container")}
    return {"hpc_job": label_text(job.id)} if job and job.kind == "slurm" else {}
