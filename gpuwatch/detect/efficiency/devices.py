"""The GPUs and MIG instances on which each job computes."""

from collections import defaultdict

from msgspec import Struct

from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.contexts import is_context
from gpuwatch.model.gpu import Allocation, Gpu, MigInstance


class JobDevice(Struct):
    """A GPU or MIG instance, and one job's allocations on it."""

    gpu: Gpu
    instance: MigInstance | None
    uuid: str  # the instance's, or else the GPU's
    utilization: float | None
    allocations: list[Allocation]
    is_shared: bool  # another job computes on it too

    @property
    def memory_total(self) -> int | None:
        return (self.instance or self.gpu).memory_total

    @property
    def memory_used(self) -> int | None:
        sizes = [each.memory_used for each in self.allocations if each.memory_used is not None]
        return sum(sizes) if sizes else None


def devices_by_job(attributed: AttributedSnapshot) -> dict[str, list[JobDevice]]:
    """Desktop programs, system processes and what policy ignores are left out."""
    jobs = defaultdict(list)
    for gpu in attributed.snapshot.gpus:
        places: dict[str | None, dict[str, list[Allocation]]] = {}
        for allocation in gpu.allocations or ():
            owner = attributed.owners[allocation.pid]
            if allocation.kind != "graphics" and is_context(allocation) and not owner.ignored and not owner.system:
                places.setdefault(allocation.mig_uuid, {}).setdefault(owner.job.id, []).append(allocation)
        for mig_uuid, here in places.items():
            instance = gpu.mig_instance(mig_uuid)
            uuid, utilization = (instance or gpu).uuid, instance.graphics_activity if instance else _utilization(gpu)
            for job_id, allocations in here.items():
                jobs[job_id].append(JobDevice(gpu, instance, uuid, utilization, allocations, is_shared=len(here) > 1))
    return jobs


def _utilization(gpu: Gpu) -> float | None:
    """The whole card counts, since NVML's samples of a process run low, and a card that others use is no waste."""
    if gpu.utilization is None:
        return None
    return max(gpu.utilization, gpu.encoder_utilization or 0, gpu.decoder_utilization or 0)
