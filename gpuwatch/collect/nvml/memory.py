"""The memory of a GPU or MIG instance."""

from ctypes import c_ulonglong

from gpuwatch.collect.nvml.codes import SUCCESS
from gpuwatch.collect.nvml.library import Handle
from gpuwatch.collect.nvml.protocol import Fields

_VERSION_2 = 2 << 24 | 40  # NVML's versioned structs start with their version and size


def read_memory(handle: Handle) -> tuple[int, Fields]:
    """NVML's return code, and the values if it gave any."""
    values = (c_ulonglong * 5)(_VERSION_2)
    if handle.call("nvmlDeviceGetMemoryInfo_v2", values) == SUCCESS:
        _, total, reserved, free, used = values
        used = min(used, max(total - reserved - free, 0))  # some drivers count their reserve as used here too
    elif code := handle.call("nvmlDeviceGetMemoryInfo", values):
        return code, {}
    else:
        total, free, used = values[:3]
    return SUCCESS, {"memory_total": total, "memory_used": used, "memory_free": free} if total else {}
