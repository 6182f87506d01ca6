"""MIG instances. Each is asked through its own handle, since asking the whole GPU needs privileges."""

from gpuwatch.collect.nvml.library import Handle
from gpuwatch.collect.nvml.memory import read_memory
from gpuwatch.collect.nvml.processes import merge, read_allocations
from gpuwatch.collect.nvml.protocol import Fields

_MAX_INSTANCES = 64  # cards so far have 7


def read_instances(gpu: Handle) -> tuple[list[Fields], dict[int, Fields] | None]:
    """The instances, and the allocations of them all. Handles are not cached, since a new layout reuses them."""
    instances = []
    allocations: dict[int, Fields] = {}
    complete = True
    for index in range(min(gpu.ask("nvmlDeviceGetMaxMigDeviceCount") or 0, _MAX_INSTANCES)):
        if (pointer := gpu.ask("nvmlDeviceGetMigDeviceHandleByIndex", index)) is None:
            continue  # a gap in the layout
        handle = Handle(pointer)
        uuid = handle.ask("nvmlDeviceGetUUID")
        found = read_allocations(handle) if uuid else None
        complete = complete and found is not None
        if uuid:
            instances.append({"uuid": uuid, "index": index, **_describe(handle)})
        for allocation in (found or {}).values():
            merge(allocations, **allocation, mig_uuid=uuid)
    return instances, allocations if complete else None


def _describe(handle: Handle) -> Fields:
    _, marker, profile = (handle.ask("nvmlDeviceGetName") or "").rpartition("MIG ")  # NVIDIA A100 MIG 1g.10gb
    return {
        "profile": profile if marker else None,
        "gpu_instance_id": handle.ask("nvmlDeviceGetGpuInstanceId"),
        "compute_instance_id": handle.ask("nvmlDeviceGetComputeInstanceId"),
        **read_memory(handle)[1],
    }
