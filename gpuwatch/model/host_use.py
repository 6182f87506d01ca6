"""A job's use of its node's CPUs, storage and RAM. `None` always means unknown, never zero."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from gpuwatch.model.readings import BYTES, PERCENT, PERCENT_TO_RATIO, Unit
from gpuwatch.text import MIB


class HostUse(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """The rates are means since the previous reading. `HOST_READINGS` describes each field."""

    cpus_used: float | None = None
    cpus_granted: float | None = None
    busiest_process_cpu: float | None = None  # percent of one core
    io_wait: float | None = None  # these three are percentages of the time
    io_pressure: float | None = None
    cpu_pressure: float | None = None
    ram_used: int | None = None  # bytes
    ram_limit: int | None = None


class HostReading(HostUse, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """What the collector read of one job's or container's cgroup, or of one process tree where there is none."""

    pids: tuple[int, ...]  # those of its processes that are on a GPU
    cpu_mask: str | None = None  # the CPUs that its processes are bound to, in hexadecimal; None for all
    busy_workers: int = 0  # processes that are on no GPU and keep a core nearly busy, as saturated data loaders do


class JobHostUse(HostUse, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One job on one node, its data loaders included."""

    job_id: str
    busy_workers: int = 0


class HostField(NamedTuple):
    name: str  # of HostUse
    unit: Unit
    resolution: float  # history stores whole multiples of it
    is_additive: bool  # the parts of a job add up; otherwise the highest part stands for the job
    metric: str
    help: str


_CPUS = Unit(0, 65536)
_PERCENT_OF_A_CORE = Unit(0, 100 * _CPUS.high, PERCENT_TO_RATIO)

# Rollups hold the values in this order, so rows are only ever appended, and a released resolution never changes.
# fmt: off
HOST_READINGS = (
    HostField("cpus_used", _CPUS, 0.01, True, "gpuwatch_job_cpus_used",
              "CPU cores that a job keeps busy, its data loaders included."),
    HostField("cpus_granted", _CPUS, 0.01, True, "gpuwatch_job_cpus_granted",
              "CPU cores that a job may use on the node. Absent if nothing limits it."),
    HostField("busiest_process_cpu", _PERCENT_OF_A_CORE, 0.1, False, "gpuwatch_job_busiest_process_cpu_ratio",
              "CPU use of a job's busiest process, where 1 is one core."),
    HostField("io_wait", PERCENT, 0.1, False, "gpuwatch_job_io_wait_ratio",
              "Share of time in which a process of the job was blocked on I/O. It is sampled, so average it."),
    HostField("io_pressure", PERCENT, 0.1, False, "gpuwatch_job_io_pressure_ratio",
              "Share of time in which the job's cgroup was stalled on I/O. Needs cgroup v2."),
    HostField("cpu_pressure", PERCENT, 0.1, False, "gpuwatch_job_cpu_pressure_ratio",
              "Share of time in which a process of the job waited for a CPU."),
    HostField("ram_used", BYTES, MIB, True, "gpuwatch_job_ram_used_bytes",
              "Host memory that a job holds, without the page cache."),
    HostField("ram_limit", BYTES, MIB, True, "gpuwatch_job_ram_limit_bytes",
              "Host memory that a job may hold on the node. Absent if nothing limits it."),
)
# fmt: on


def combined(parts: Sequence[HostUse]) -> dict[str, Any]:
    """The fields of a `HostUse` for the whole of these parts."""
    whole = {}
    for field in HOST_READINGS:
        known = [value for part in parts if (value := getattr(part, field.name)) is not None]
        whole[field.name] = round((sum if field.is_additive else max)(known), 2) if known else None
    return whole
