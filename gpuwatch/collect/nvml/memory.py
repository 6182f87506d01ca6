"""The memory of a GPU or MIG instance."""

from gpuwatch.collect.nvml.codes import SUCCESS
from gpuwatch.collect.nvml.library import Handle, binding
from gpuwatch.collect.nvml.protocol import Fields


def read_memory(handle: Handle) -> tuple[int, Fields]:
    """NVML's return code, and the values if it gave any."""
    code, memory = handle.attempt("nvmlDeviceGetMemoryInfo", binding.nvmlMemory_v2)
    has_reserve = code == SUCCESS
    if not has_reserve:
        code, memory = handle.attempt("nvmlDeviceGetMemoryInfo")
    if code:
        return code, {}
    total, used, free = memory.total, memory.used, memory.free
    if has_reserve:  # some drivers count their reserve as used here too
        used = min(used, max(total - memory.reserved - free, 0))
    return SUCCESS, {"memory_total": total, "memory_used": used, "memory_free": free} if total else {}
