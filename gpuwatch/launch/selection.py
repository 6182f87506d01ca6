"""Chooses among the GPUs that are granted and free."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpuwatch.errors import UserError
from gpuwatch.launch.grants import GpuRestriction, Leasable, slots_of
from gpuwatch.model.availability import IN_USE_BY_UNKNOWN, why_not_free
from gpuwatch.model.contexts import is_context
from gpuwatch.model.finding import Finding
from gpuwatch.model.maintenance import Maintenance
from gpuwatch.model.report import NodeReport
from gpuwatch.text import counted, format_size, named


class GpuRequest(Struct, frozen=True):
    gpus: int = 1
    memory: int | None = None  # free bytes on each

    def __str__(self) -> str:
        return counted(self.gpus, "GPU") + (f" with {format_size(self.memory)} free" if self.memory else "")


class Selection(Struct, frozen=True):
    chosen: list[Leasable]  # empty if too few are free
    not_free: dict[str, list[Leasable]]  # the granted slots that cannot be taken now, by reason
    excluded: dict[str, list[Leasable]]  # those that are free and still cannot serve, likewise

    def explain(self) -> str:
        """`status` shows the excluded ones as free, so they need a reason too."""
        return _by_reason(self.not_free | self.excluded)

    def may_be_settling(self) -> bool:
        """A card's utilization and memory go on reading high for a moment after its last process has ended."""
        return any(not slot.gpu.allocations for slot in self.not_free.get(IN_USE_BY_UNKNOWN.reason, ()))


def select_slots(
    report: NodeReport,
    findings: Sequence[Finding],
    request: GpuRequest,
    limits: Sequence[GpuRestriction],
    maintenance: Maintenance | None = None,
) -> Selection:
    """Raises UserError if no wait could help."""
    excluded: dict[str, list[Leasable]] = {}
    not_free: dict[str, list[Leasable]] = {}
    free = []
    for slot in slots_of(report.gpus):
        if reason := _why_never(slot, request, limits):
            excluded.setdefault(reason, []).append(slot)
        elif reason := _why_not_now(slot, request, report, findings, maintenance):
            not_free.setdefault(reason, []).append(slot)
        else:
            free.append(slot)
    possible = len(free) + sum(map(len, not_free.values()))
    if possible < request.gpus:
        how_many = f"only {possible}" if possible else "none"
        why = f" ({_by_reason(excluded)})" if excluded else ""
        raise UserError(f"asked for {request}, but {how_many} here could ever serve{why}")
    free_to_others = {
        reason: unused
        for reason, slots in excluded.items()
        if (unused := [one for one in slots if not why_not_free(report, findings, one.gpu, one.instance, maintenance)])
    }
    return Selection(_best(free, request) if len(free) >= request.gpus else [], not_free, free_to_others)


def _why_never(slot: Leasable, request: GpuRequest, limits: Sequence[GpuRestriction]) -> str | None:
    if limit := next((limit for limit in limits if not limit.allows(slot)), None):
        return limit.reason
    if slot.instance and request.gpus > 1:
        return "a program can use only one MIG instance"
    total = (slot.instance or slot.gpu).memory_total
    return f"only {format_size(total)} in all" if request.memory and total and total < request.memory else None


def _why_not_now(
    slot: Leasable,
    request: GpuRequest,
    report: NodeReport,
    findings: Sequence[Finding],
    maintenance: Maintenance | None,
) -> str | None:
    if not_free := why_not_free(report, findings, slot.gpu, slot.instance, maintenance):
        return not_free.reason
    free = report.host_memory_available if slot.gpu.unified_memory else (slot.instance or slot.gpu).memory_free
    if request.memory and (free is None or free < request.memory):
        return "its free memory is unknown" if free is None else f"only {format_size(free)} free"
    return None


def _best(free: list[Leasable], request: GpuRequest) -> list[Leasable]:
    """Prefers cards of one model: the smallest that meet --memory, or without that option the largest."""

    def rank(slot: Leasable) -> tuple[bool, float, str, bool, int]:
        too_few_of_model = sum(other.gpu.name == slot.gpu.name for other in free) < request.gpus
        size = (slot.instance or slot.gpu).memory_total or 0
        has_desktop = any(map(is_context, slot.gpu.allocations or ())) and not slot.instance
        return too_few_of_model, size if request.memory else -size, slot.gpu.name or "", has_desktop, slot.gpu.index

    return sorted(sorted(free, key=rank)[: request.gpus], key=lambda slot: slot.gpu.index)


def name_slots(slots: Sequence[Leasable]) -> str:
    """GPU 2; GPUs 2 and 3; GPU 0 MIG 1."""
    return named("GPU", [slot.label.removeprefix("GPU ") for slot in slots], limit=16)


def _by_reason(slots: Mapping[str, list[Leasable]]) -> str:
    return "; ".join(f"{name_slots(group)}: {reason}" for reason, group in slots.items())
