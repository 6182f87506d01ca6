"""Finds this machine's faults without an agent, for `gpuwatch check` and `gpuwatch doctor`."""

import time
from collections.abc import Sequence

from msgspec import Struct, structs

from gpuwatch.collect.kmsg import KernelLog, LoggedEvents, pci_address
from gpuwatch.collect.sampler import sample_briefly
from gpuwatch.config.settings import Settings
from gpuwatch.detect.health.repairs import NOTICE_SECONDS, REPAIRED_AFTER_WORK_SECONDS, has_new_work
from gpuwatch.knowledge.xids import RECOVERY_ACTION_XID, xid
from gpuwatch.model.finding import Finding
from gpuwatch.model.gpu import Gpu, XidDetail
from gpuwatch.model.kinds import HEALTH_KINDS
from gpuwatch.model.report import NodeReport
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.one_shot import check_once


class MachineHealth(Struct, frozen=True):
    snapshot: Snapshot
    report: NodeReport
    findings: list[Finding]


def check_health(settings: Settings, *, read_past: bool = True) -> MachineHealth:
    """Takes one sample. `read_past` adds the Xids and SXids that the kernel has logged since the driver was loaded."""
    snapshot = sample_briefly(settings, 0)[0]
    if read_past:
        snapshot = with_logged_events(snapshot, KernelLog.read_past(settings.collect.kernel_log), time.monotonic())
    result = check_once([snapshot], settings, HEALTH_KINDS)
    return MachineHealth(snapshot, result.report, result.findings)


def with_logged_events(snapshot: Snapshot, logged: Sequence[LoggedEvents], uptime: float) -> Snapshot:
    """Adds those events that an agent would still hold against the node, had it been running."""
    details: dict[str, list[XidDetail]] = {gpu.uuid: [] for gpu in snapshot.gpus}
    by_address = {pci_address(gpu.pci_bus_id): gpu for gpu in snapshot.gpus}
    sxids = list(snapshot.sxids)
    for logged_at, events in logged:
        age = uptime - logged_at
        for address, detail in events.xids:
            if (gpu := by_address.get(address)) and _still_counts(snapshot, gpu, detail, age):
                details[gpu.uuid].append(detail)
        if events.sxids and not any(_has_worked_since(snapshot, gpu, age) for gpu in snapshot.gpus):
            sxids += [sxid for sxid in events.sxids if sxid.fatal]
    gpus = tuple(
        structs.replace(
            gpu,
            xids=(*(detail.code for detail in details[gpu.uuid]), *gpu.xids),
            xid_details=(*details[gpu.uuid], *gpu.xid_details),
        )
        for gpu in snapshot.gpus
    )
    return structs.replace(snapshot, gpus=gpus, sxids=tuple(sxids))


def bears_on_repair(detail: XidDetail) -> bool:
    # Every Xid 154 counts, even one that asks for nothing, because it withdraws the one before it.
    return detail.code == RECOVERY_ACTION_XID or xid(detail.code, detail.message).needs_repair


def _still_counts(snapshot: Snapshot, gpu: Gpu, detail: XidDetail, age: float) -> bool:
    if bears_on_repair(detail):
        return not _has_worked_since(snapshot, gpu, age)
    return age < NOTICE_SECONDS


def _has_worked_since(snapshot: Snapshot, gpu: Gpu, age: float) -> bool:
    """Whether a program that started after an event of this age has worked long enough to show a repair."""
    earliest, latest = snapshot.time - age, snapshot.time - REPAIRED_AFTER_WORK_SECONDS
    proven = {process.pid for process in snapshot.processes if earliest < (process.start_time or 0) <= latest}
    return has_new_work(gpu, {allocation.pid for allocation in gpu.allocations or ()} - proven)
