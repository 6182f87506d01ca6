"""The GPUs and MIG instances on which each job computes."""

from collections import defaultdict

from msgspec import Struct

from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.contexts import is_context
from gpuwatch.model.gpu import Allocation, Gpu, MigInstance


class Device(Struct):
    """A GPU or MIG instance, and one job's allocations on it."""

    gpu: Gpu
    instance: MigInstance | None
    allocations: list[Allocation]
    is_shared: bool = False  # another job computes on it too

    @property
    def uuid(self) -> str:
        return (self.instance or self.gpu).uuid

    @property
    def memory_total(self) -> int | None:
        return (self.instance or self.gpu).memory_total

    @property
    def memory_used(self) -> int | None:
        sizes = [each.memory_used for each in self.allocations if each.memory_used is not None]
        return sum(sizes) if sizes else None

    @property
    def utilization(self) -> float | None:
        """That of the whole device: NVML's samples of a process run low, and a card that others use is no waste."""
        if self.instance:
            return self.instance.graphics_activity
        if self.gpu.utilization is None:
            return None
        return max(self.gpu.utilization, self.gpu.encoder_utilization or 0, self.gpu.decoder_utilization or 0)


def devices_by_job(attributed: AttributedSnapshot) -> dict[str, list[Device]]:
    """Desktop programs, system processes and what policy ignores are left out."""
    jobs = defaultdict(list)
    for gpu in attributed.snapshot.gpus:
        places: dict[str | None, dict[str, list[Allocation]]] = defaultdict(lambda: defaultdict(list))
        for allocation in gpu.allocations or ():
            owner = attributed.owners[allocation.pid]
            if allocation.kind != "graphics" and is_context(allocation) and not owner.ignored and not owner.system:
                places[allocation.mig_uuid][owner.job.id].append(allocation)
        for mig_uuid, here in places.items():
            instance = next((each for each in gpu.mig_instances if each.uuid == mig_uuid), None)
            for job_id, allocations in here.items():
                jobs[job_id].append(Device(gpu, instance, allocations, is_shared=len(here) > 1))
    return jobs
