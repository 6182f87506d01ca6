"""The same readings under dcgm-exporter's names, units and labels, for dashboards that were made for it."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client.metrics_core import Metric

from gpuwatch.config.metrics import MetricsSettings
from gpuwatch.knowledge.xids import xid
from gpuwatch.model.gpu import Gpu, MigInstance
from gpuwatch.model.job import Job
from gpuwatch.model.readings import READINGS
from gpuwatch.model.report import NodeReport
from gpuwatch.server.metrics.family import Labels, family, scaled
from gpuwatch.text import MIB, label_text

_FABRIC_FAILED = 4  # in DCGM's dcgmFabricManagerStatus_t, whose lower values are those of `fabric_state`


def _reserve(device: Gpu | MigInstance) -> int | None:
    if device.memory_total is None or device.memory_used is None or device.memory_free is None:
        return None
    return max(device.memory_total - device.memory_used - device.memory_free, 0)


# These are not in the table of readings, since MIG instances have them too and DCGM rounds them down to whole MiB.
_MEMORY: tuple[tuple[str, Callable[[Gpu | MigInstance], int | None], str], ...] = (
    ("DEV_FB_FREE", lambda device: device.memory_free, "Free memory, in MiB."),
    ("DEV_FB_USED", lambda device: device.memory_used, "Memory in use, in MiB."),
    ("DEV_FB_RESERVED", _reserve, "The driver's reserve, in MiB."),
)


def dcgm_families(report: NodeReport, last_xids: Mapping[str, int], settings: MetricsSettings) -> Iterator[Metric]:
    gpus = [(_card_labels(report, g, settings) | _holder_labels(report, g, g.uuid), g) for g in report.gpus]
    for reading in READINGS:
        if dcgm := reading.dcgm:
            # Counters are exported untyped, since prometheus-client would add `_total` to a counter's name.
            kind = "unknown" if reading.metric.endswith("_total") else "gauge"
            field, factor = reading.field, dcgm.factor
            samples = ((labels, scaled(getattr(gpu, field), factor)) for labels, gpu in gpus)
            yield family(f"DCGM_FI_{dcgm.name}", dcgm.help or reading.help, samples, kind)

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
        (
            (labels | {"err_code": str(code), "err_msg": xid(code).meaning if code else "No Error"}, code)
            for labels, code in codes
        ),
    )
    yield family(
        "DCGM_FI_DEV_FABRIC_MANAGER_STATUS",
        "Registration with the NVLink fabric: 1 not started, 2 in progress, 3 succeeded, 4 failed.",
        ((labels, _FABRIC_FAILED if gpu.fabric_status else gpu.fabric_state) for labels, gpu in gpus),
    )


def _card_labels(report: NodeReport, gpu: Gpu, settings: MetricsSettings) -> Labels:
    return {
        "gpu": str(gpu.index),
        "UUID": gpu.uuid,
        "pci_bus_id": gpu.pci_bus_id or "",
        "device": f"nvidia{gpu.index}",  # dcgm-exporter uses the index, though /dev goes by the minor number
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
