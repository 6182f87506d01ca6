"""The memory that processes compete for: a card's, a MIG instance's, or the host's under a unified-memory card."""

from msgspec import Struct

from gpuwatch.model.gpu import Allocation, Gpu, MigInstance
from gpuwatch.model.snapshot import Snapshot


class Pool(Struct, frozen=True):
    gpu: Gpu
    mig: MigInstance | None
    total: int | None  # bytes
    used: int | None  # also None for host memory, most of which is not used by GPU processes
    free: int | None
    allocations: tuple[Allocation, ...] | None

    @property
    def uuid(self) -> str:
        return self.mig.uuid if self.mig else self.gpu.uuid

    @property
    def label(self) -> str:
        if self.mig:
            return f"MIG instance {self.mig.index} of GPU {self.gpu.index}"
        return f"GPU {self.gpu.index}" + (" (host memory)" if self.gpu.unified_memory else "")


def pools_of(gpu: Gpu, snapshot: Snapshot) -> list[Pool]:
    if gpu.mig_instances:
        return [
            _pool(gpu, mig, gpu.allocations and tuple(a for a in gpu.allocations if a.mig_uuid == mig.uuid))
            for mig in gpu.mig_instances
        ]
    if gpu.unified_memory and snapshot.host_memory_available is not None:
        return [Pool(gpu, None, snapshot.host_memory_total, None, snapshot.host_memory_available, gpu.allocations)]
    return [_pool(gpu, None, gpu.allocations)]


def _pool(gpu: Gpu, mig: MigInstance | None, allocations: tuple[Allocation, ...] | None) -> Pool:
    memory = mig or gpu
    total, used, free = memory.memory_total, memory.memory_used, memory.memory_free
    # Any two of the three values give the third, apart from the memory that the driver reserves.
    if total is not None and free is None and used is not None:
        free = total - used
    elif total is not None and used is None and free is not None:
        used = total - free
    elif total is None and used is not None and free is not None:
        total = used + free
    return Pool(gpu, mig, total, used, free, allocations)
