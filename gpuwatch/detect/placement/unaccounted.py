"""GPU memory and pids that no visible process accounts for, and whether those processes are dead or only hidden."""

from msgspec import Struct

from gpuwatch.detect.placement.activity import is_busy
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.contexts import is_context
from gpuwatch.model.gpu import Allocation, Gpu, MigInstance
from gpuwatch.text import MIB

# What the driver may keep for itself: old ones count their reserve as used, which is 480 MiB of an 80 GB card.
_DRIVER_OVERHEAD = 896 * MIB
_DRIVER_PER_PROCESS = 16 * MIB


class Unaccounted(Struct, frozen=True):
    gpu: Gpu
    unlisted: int  # bytes in use beyond what the listed processes hold
    unseen: list[Allocation]  # listed, with a pid that /proc does not show

    @property
    def size(self) -> int:
        return self.unlisted + sum(allocation.memory_used or 0 for allocation in self.unseen)


def unlisted_memory(gpu: Gpu) -> int | None:
    """0 when it is no more than the driver may use. None when the figures to tell are missing."""
    if gpu.allocations is None or gpu.unified_memory:
        return None
    if not gpu.mig_instances:
        return _beyond(gpu, gpu.allocations)
    parts = [_beyond(part, tuple(a for a in gpu.allocations if a.mig_uuid == part.uuid)) for part in gpu.mig_instances]
    return None if None in parts or any(not a.mig_uuid for a in gpu.allocations) else sum(filter(None, parts))


def _beyond(device: Gpu | MigInstance, allocations: tuple[Allocation, ...]) -> int | None:
    sizes = [allocation.memory_used for allocation in allocations]
    if device.memory_used is None or None in sizes:
        return None
    rest = device.memory_used - sum(filter(None, sizes))
    return rest if rest > _DRIVER_OVERHEAD + _DRIVER_PER_PROCESS * len(sizes) else 0


def unaccounted(attributed: AttributedSnapshot) -> list[Unaccounted]:
    found = []
    for gpu in attributed.snapshot.gpus:
        unseen = [a for a in gpu.allocations or () if a.pid not in attributed.processes and is_context(a)]
        if (unlisted := unlisted_memory(gpu) or 0) or unseen:
            found.append(Unaccounted(gpu, unlisted, unseen))
    return found


def is_hidden(item: Unaccounted, attributed: AttributedSnapshot) -> bool:
    """Whether live processes that the collector cannot see are the likelier explanation than dead ones."""
    hidden_by = attributed.snapshot.hidden_by
    if hidden_by.pid_namespace or (hidden_by.hidepid and item.unseen):
        return True
    gpus = attributed.snapshot.gpus
    unseen = [a for gpu in gpus for a in gpu.allocations or () if a.pid not in attributed.processes]
    if item.unseen and any(allocation.sm_utilization for allocation in unseen):
        return True  # the dead do no work
    # Our collector, which gives a boot id, says what hides processes. For others, that not one is visible says it.
    none_visible = attributed.snapshot.boot_id is None and attributed.processes.keys().isdisjoint(attributed.owners)
    return none_visible and (bool(unseen) or any(map(is_busy, gpus)))
