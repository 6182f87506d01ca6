"""GPU memory and pids that no visible process accounts for, and whether those processes are dead or only hidden."""

from msgspec import Struct

from gpuwatch.detect.placement.activity import is_busy
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.contexts import is_context
from gpuwatch.model.gpu import Allocation, Gpu, MigInstance
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.text import MIB

# The driver keeps some memory for itself. Old drivers count their reserve as used, which is 480 MiB of an 80 GB card.
_MAX_DRIVER_BYTES = 896 * MIB
_MAX_DRIVER_BYTES_PER_PROCESS = 16 * MIB


class Unaccounted(Struct, frozen=True):
    gpu: Gpu
    unlisted: int  # bytes in use beyond what the listed processes hold
    unseen: list[Allocation]  # listed, with a pid that /proc does not show

    @property
    def size(self) -> int:
        return self.unlisted + sum(allocation.memory_used or 0 for allocation in self.unseen)


def unlisted_memory(gpu: Gpu) -> int | None:
    """The bytes that no listed process holds: 0 if the driver may be using them, and None if readings are missing."""
    if gpu.allocations is None or gpu.unified_memory:
        return None
    if not gpu.mig_instances:
        return _unlisted_on(gpu, gpu.allocations)
    parts = [
        _unlisted_on(part, tuple(a for a in gpu.allocations if a.mig_uuid == part.uuid)) for part in gpu.mig_instances
    ]
    return None if None in parts or any(not a.mig_uuid for a in gpu.allocations) else sum(filter(None, parts))


def _unlisted_on(device: Gpu | MigInstance, allocations: tuple[Allocation, ...]) -> int | None:
    sizes = [allocation.memory_used for allocation in allocations]
    if device.memory_used is None or None in sizes:
        return None
    rest = device.memory_used - sum(filter(None, sizes))
    return rest if rest > _MAX_DRIVER_BYTES + _MAX_DRIVER_BYTES_PER_PROCESS * len(sizes) else 0


def unaccounted(snapshot: Snapshot) -> list[Unaccounted]:
    found, visible = [], {process.pid for process in snapshot.processes}
    for gpu in snapshot.gpus:
        unseen = [a for a in gpu.allocations or () if a.pid not in visible and is_context(a)]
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
        return True  # a dead process would show no utilization
    # Our collector, which always gives a boot id, reports what hides processes. In a snapshot from any other source,
    # processes are taken to be hidden if not one of them is visible.
    none_visible = attributed.snapshot.boot_id is None and attributed.processes.keys().isdisjoint(attributed.owners)
    return none_visible and (bool(unseen) or any(map(is_busy, gpus)))
