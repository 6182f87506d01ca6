"""GPU memory and pids that no visible process accounts for, and whether those processes are dead or only hidden."""

from msgspec import Struct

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
    is_hidden: bool  # live processes that the collector cannot see are the likelier explanation than dead ones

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
            found.append(
                Unaccounted(gpu, unlisted, unseen, _is_hidden(snapshot, visible, has_unseen_pids=bool(unseen)))
            )
    return found


def _is_hidden(snapshot: Snapshot, visible: set[int], has_unseen_pids: bool) -> bool:
    if snapshot.hidden_by.pid_namespace or (snapshot.hidden_by.hidepid and has_unseen_pids):
        return True
    listed = [allocation for gpu in snapshot.gpus for allocation in gpu.allocations or ()]
    unseen = [allocation for allocation in listed if allocation.pid not in visible]
    if has_unseen_pids and any(allocation.sm_utilization for allocation in unseen):
        return True  # a dead process would show no utilization
    # Our collector, which always gives a boot id, reports what hides processes. In a snapshot from any other source,
    # processes are taken to be hidden if not one of them is visible.
    none_visible = snapshot.boot_id is None and len(unseen) == len(listed)
    return none_visible and (bool(unseen) or any(gpu.is_busy for gpu in snapshot.gpus))
