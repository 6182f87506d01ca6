"""The one definition of a free GPU, for `status`, the dashboard, the API, `gpuwatch_gpu_free` and `run`."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gpuwatch.model.contexts import is_context
from gpuwatch.model.finding import Finding
from gpuwatch.model.gpu import HELD_DOWN_BY_HARDWARE, REBOOT_NODE, Gpu, MigInstance
from gpuwatch.model.kinds import traits_of
from gpuwatch.model.maintenance import Maintenance
from gpuwatch.model.report import NodeReport
from gpuwatch.text import GIB, listed

# Release 0.1.0's clients reject any other value, so a new reason must choose among these.
GpuState = Literal["free", "in_use", "reserved", "faulty", "unknown"]

# A desktop program or a monitoring daemon keeps less than this on a card. One that holds more is doing real work.
_MAX_BACKGROUND_PROCESS_BYTES = GIB
# An old driver counts its own reserve as used. Memory beyond this belongs to processes that are hidden from us.
_MAX_UNLISTED_BYTES = GIB
# An empty card reads a few percent now and then, such as when the driver wakes up.
_MAX_EMPTY_UTILIZATION_PERCENT = 10
_GRACE_SUPERCHIP = re.compile(r"\bG[HB][23]00\b")


class NotFree(NamedTuple):
    state: GpuState
    reason: str  # reads on from "GPU 3: "


IN_USE_BY_UNKNOWN = NotFree("in_use", "in use")


def why_not_free(
    report: NodeReport,
    findings: Sequence[Finding],
    gpu: Gpu,
    instance: MigInstance | None = None,
    maintenance: Maintenance | None = None,
) -> NotFree | None:
    """None if a job could start on the GPU, or on that MIG instance of it, now. The first reason that applies wins."""
    blocking = [f for f in findings if gpu.uuid in f.gpu_uuids and f.severity in traits_of(f.kind).blocks_gpu_at]
    for finding in blocking:
        if finding.kind == "hardware_fault":
            return _faulty(finding)
    if report.is_released:
        return NotFree("unknown", "released by an admin")
    if gpu.fault or gpu.allocations is None:
        return NotFree("faulty" if gpu.fault else "unknown", "cannot be read")
    if gpu.compute_mode == "prohibited":
        return NotFree("in_use", "its compute mode is prohibited")
    if gpu.mig_enabled and not gpu.mig_instances:
        return NotFree("in_use", "MIG is on, with no instance")
    if taken := _in_use(report, gpu, instance) or _reserved(report, gpu, instance):
        return taken
    if gpu.memory_total and gpu.memory_used is None and not gpu.unified_memory and not gpu.mig_instances:
        return NotFree("unknown", "its memory use cannot be read")  # so a hidden process cannot be ruled out
    # The rest keep new jobs away but let running ones go on, so a card that has a job still reads as in use.
    if report.driver_problem:
        return NotFree("faulty", "the driver cannot start new programs")
    if gpu.recovery_action == REBOOT_NODE:  # the alert is on the card that caused it, which may be another
        return NotFree("faulty", "the driver asks for a reboot of the node")
    if (gpu.clock_event_reasons or 0) & HELD_DOWN_BY_HARDWARE:
        return NotFree("faulty", "held down by heat or power")
    return _faulty(blocking[0]) if blocking else _out_of_service(report, maintenance)


def _out_of_service(report: NodeReport, maintenance: Maintenance | None) -> NotFree | None:
    if maintenance and maintenance.state == "active":
        return NotFree("reserved", f"the node is in maintenance: {maintenance.reason}")
    return NotFree("reserved", f"the node is {report.scheduler_drain.describe()}") if report.scheduler_drain else None


def _faulty(finding: Finding) -> NotFree:
    reason = re.sub(r"^GPU \d+('s)?", lambda match: "its" if match[1] else "it", finding.summary)
    return NotFree("faulty", reason.rstrip("."))


def _in_use(report: NodeReport, gpu: Gpu, instance: MigInstance | None) -> NotFree | None:
    allocations = [a for a in gpu.allocations or () if instance is None or a.mig_uuid in (instance.uuid, None)]
    if pids := {allocation.pid for allocation in allocations} - _background_pids(report, gpu):
        users = {process.user for process in report.processes if process.pid in pids and process.user}
        return NotFree("in_use", f"in use by {listed(sorted(users), limit=3)}") if users else IN_USE_BY_UNKNOWN
    if gpu.unified_memory:
        return None
    # Processes that are hidden from us still show in the memory and utilization of the card.
    unlisted = ((instance or gpu).memory_used or 0) - sum(allocation.memory_used or 0 for allocation in allocations)
    hidden_work = instance is None and not allocations and (gpu.utilization or 0) > _MAX_EMPTY_UTILIZATION_PERCENT
    hidden_memory = unlisted >= _MAX_UNLISTED_BYTES and not is_managed_by_kernel(gpu)
    return IN_USE_BY_UNKNOWN if hidden_memory or hidden_work else None


def is_managed_by_kernel(gpu: Gpu) -> bool:
    """Whether the GPU's memory is a NUMA node, where the kernel caches files and keeps the pages of ended processes."""
    return bool(_GRACE_SUPERCHIP.search(gpu.name or ""))


def _background_pids(report: NodeReport, gpu: Gpu) -> set[int]:
    """The driver's daemons, the display server and its windows, none of which takes a card while it stays small."""
    allocations = gpu.allocations or ()
    small = [a for a in allocations if (a.memory_used or 0) < _MAX_BACKGROUND_PROCESS_BYTES]
    if not small:
        return set()
    system = {process.pid for process in report.processes if process.system}
    has_desktop = any(a.pid in system and a.kind == "graphics" and is_context(a) for a in allocations)
    return {a.pid for a in small if a.pid in system or (has_desktop and a.kind == "graphics")}


def _reserved(report: NodeReport, gpu: Gpu, instance: MigInstance | None) -> NotFree | None:
    uuids = {gpu.uuid, *(one.uuid for one in ([instance] if instance else gpu.mig_instances))}
    for held in report.reservations:
        if uuids.isdisjoint(held.mig_uuids or held.gpu_uuids):
            continue
        if held.job.kind == "lease":  # its id ends in the launcher's pid
            return NotFree("reserved", f"leased by {held.user or 'someone'}, pid {held.job.id.rpartition(':')[2]}")
        if held.job.pod:
            return NotFree("reserved", f"held for pod {held.job.id}")
        return NotFree("reserved", f"held for {held.job.kind} job {held.job.id}")
    return None
