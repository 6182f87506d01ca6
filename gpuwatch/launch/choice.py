"""Which of the granted GPUs are free and healthy, and which of those to take."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpuwatch.collect.leases import HeldLease
from gpuwatch.errors import UserError
from gpuwatch.launch.grants import Limit, Slot, slots_of
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.availability import is_unused
from gpuwatch.model.contexts import is_context
from gpuwatch.model.gpu import HELD_DOWN_BY_HARDWARE, Gpu
from gpuwatch.text import GIB, counted, format_size, listed, named

_SYSTEM_BYTES = GIB  # more than a desktop program or a monitoring daemon keeps on a card
_IN_USE = "in use"


class Need(Struct, frozen=True):
    gpus: int = 1
    memory: int | None = None  # free bytes on each

    def __str__(self) -> str:
        return counted(self.gpus, "GPU") + (f" with {format_size(self.memory)} free" if self.memory else "")


class Survey(Struct, frozen=True):
    chosen: list[Slot]  # empty if too few are free
    obstacles: dict[str, list[Slot]]  # the granted ones that are not free now, by reason

    def explain(self) -> str:
        return _by_reason(self.obstacles)

    def may_be_settling(self) -> bool:
        """A card's utilization and memory trail the end of its last process."""
        return any(not slot.gpu.allocations for slot in self.obstacles.get(_IN_USE, ()))


def survey(
    attributed: AttributedSnapshot,
    need: Need,
    limits: Sequence[Limit],
    leases: Sequence[HeldLease],
    unfit: Mapping[str, str],
) -> Survey:
    """`unfit` says what is wrong with a GPU, by UUID. Raises UserError if no wait could help."""
    excluded: dict[str, list[Slot]] = {}
    obstacles: dict[str, list[Slot]] = {}
    free = []
    for slot in slots_of(attributed.snapshot.gpus):
        if reason := _never(slot, need, limits):
            excluded.setdefault(reason, []).append(slot)
        elif reason := _not_now(slot, need, attributed, leases, unfit):
            obstacles.setdefault(reason, []).append(slot)
        else:
            free.append(slot)
    possible = len(free) + sum(map(len, obstacles.values()))
    if possible < need.gpus:
        why = f" ({_by_reason(excluded)})" if excluded else ""
        raise UserError(
            f"asked for {need}, but {f'only {possible}' if possible else 'none'} here could ever serve{why}"
        )
    return Survey(_best(free, need) if len(free) >= need.gpus else [], obstacles)


def _never(slot: Slot, need: Need, limits: Sequence[Limit]) -> str | None:
    if limit := next((limit for limit in limits if not limit.allows(slot)), None):
        return limit.reason
    if slot.instance and need.gpus > 1:
        return "a program can use only one MIG instance"
    total = (slot.instance or slot.gpu).memory_total
    return f"only {format_size(total)} in all" if need.memory and total and total < need.memory else None


def _not_now(
    slot: Slot, need: Need, attributed: AttributedSnapshot, leases: Sequence[HeldLease], unfit: Mapping[str, str]
) -> str | None:
    gpu = slot.gpu
    if reason := unfit.get(gpu.uuid) or unfit.get(slot.uuid) or _unusable(slot):
        return reason
    if lease := next((held for held in leases if {slot.uuid, gpu.uuid} & set(held.record.uuids)), None):
        return f"leased by {lease.user}, pid {lease.record.pid}"
    if not is_unused(gpu, _system_pids(gpu, attributed), slot.instance):
        pids = [a.pid for a in gpu.allocations or () if not slot.instance or a.mig_uuid in (slot.uuid, None)]
        users = {
            owner.user for pid in pids if (owner := attributed.owners.get(pid)) and owner.user and not owner.system
        }
        return f"in use by {listed(sorted(users), most=3)}" if users else _IN_USE
    free = attributed.snapshot.host_memory_available if gpu.unified_memory else (slot.instance or gpu).memory_free
    if need.memory and (free is None or free < need.memory):
        return "its free memory is unknown" if free is None else f"only {format_size(free)} free"
    return None


def _unusable(slot: Slot) -> str | None:
    gpu = slot.gpu
    if gpu.fault or gpu.allocations is None:
        return "cannot be read"
    if gpu.compute_mode == "prohibited":
        return "its compute mode is prohibited"
    if gpu.mig_enabled and not slot.instance:
        return "MIG is on, with no instance"
    return "held down by heat or power" if (gpu.clock_event_reasons or 0) & HELD_DOWN_BY_HARDWARE else None


def _system_pids(gpu: Gpu, attributed: AttributedSnapshot) -> set[int]:
    """The desktop and the driver's daemons, while they are small: an MPS server grows with its clients."""
    allocations = gpu.allocations or ()
    exempt = [a for a in allocations if a.pid in attributed.owners and attributed.owners[a.pid].system]
    has_desktop = any(a.kind == "graphics" and is_context(a) for a in exempt)
    windows = [a for a in allocations if has_desktop and a.kind == "graphics"]
    return {a.pid for a in [*exempt, *windows] if (a.memory_used or 0) < _SYSTEM_BYTES}


def _best(free: list[Slot], need: Need) -> list[Slot]:
    """Cards of one model, if there are enough. The smallest that is sure to fit; without --memory, the largest."""

    def rank(slot: Slot) -> tuple[bool, float, str, bool, int]:
        alike = sum(other.gpu.name == slot.gpu.name for other in free)
        size = (slot.instance or slot.gpu).memory_total or 0
        shows_desktop = any(map(is_context, slot.gpu.allocations or ())) and not slot.instance
        return alike < need.gpus, size if need.memory else -size, slot.gpu.name or "", shows_desktop, slot.gpu.index

    return sorted(sorted(free, key=rank)[: need.gpus], key=lambda slot: slot.gpu.index)


def name_slots(slots: Sequence[Slot]) -> str:
    """GPU 2; GPUs 2 and 3; GPU 0 MIG 1."""
    return named("GPU", [slot.label.removeprefix("GPU ") for slot in slots], most=16)


def _by_reason(slots: Mapping[str, list[Slot]]) -> str:
    return "; ".join(f"{name_slots(group)}: {reason}" for reason, group in slots.items())
