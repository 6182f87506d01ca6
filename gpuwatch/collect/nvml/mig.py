"""MIG instances. Each is asked through its own handle, since asking the whole GPU needs privileges."""

from collections import Counter

from gpuwatch.collect.nvml.gpm import GpmReader
from gpuwatch.collect.nvml.library import Handle
from gpuwatch.collect.nvml.memory import read_memory
from gpuwatch.collect.nvml.processes import merge, read_allocations
from gpuwatch.collect.nvml.protocol import GPM_REFUSED, Fields

_MAX_INSTANCES = 64  # cards so far have 7
_ACTIVITIES = ("graphics_activity", "sm_activity", "tensor_activity", "dram_activity")


class InstanceActivity:
    """NVML gives no utilization under MIG. GPM, where the card has it, measures each GPU instance."""

    def __init__(self, gpu: Handle) -> None:
        self._gpu = gpu
        self._layout: list[tuple[str, int | None]] = []
        self._readers: dict[int, GpmReader] = {}  # by GPU instance

    def fill(self, instances: list[Fields], allocations: dict[int, Fields], now: float) -> Fields:
        """Adds the activities to the instances and their allocations. Returns what there is to add to the GPU."""
        layout = [(instance["uuid"], instance["gpu_instance_id"]) for instance in instances]
        if layout != self._layout:  # a new layout reuses the ids, and samples of two instances cannot be compared
            for reader in self._readers.values():
                reader.close()
            self._layout = layout
            self._readers = {number: GpmReader(self._gpu, number) for _, number in layout if number is not None}
        by_number = {number: reader.read(now) for number, reader in self._readers.items()}
        values = {uuid: {} if number is None else by_number[number] for uuid, number in layout}
        for instance in instances:
            instance |= {name: value for name, value in values[instance["uuid"]].items() if name in _ACTIVITIES}
        numbers = dict(layout)
        on_instances = [allocation for allocation in allocations.values() if allocation.get("mig_uuid") in numbers]
        sharers = Counter(numbers[allocation["mig_uuid"]] for allocation in on_instances)
        for allocation in on_instances:
            activity = values[allocation["mig_uuid"]].get("graphics_activity")
            # The work of an instance that several processes share may be that of any of them.
            if activity == 0 or (activity and sharers[numbers[allocation["mig_uuid"]]] == 1):
                allocation["sm_utilization"] = activity
        return {GPM_REFUSED: True} if any(GPM_REFUSED in each for each in by_number.values()) else {}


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
