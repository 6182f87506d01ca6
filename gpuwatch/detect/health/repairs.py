"""Tells from new work that a fault is over, since a reset is not always visible."""

from collections.abc import Iterable

from gpuwatch.model.gpu import Gpu

# GPUs that run new programs this long have had their reset, or did not need it.
REPAIRED_AFTER_WORK_SECONDS = 600
# An Xid or an SXid that needs no repair is shown this long.
NOTICE_SECONDS = 3600


def pids_on(gpus: Iterable[Gpu]) -> set[int]:
    return {allocation.pid for gpu in gpus for allocation in gpu.allocations or ()}


def has_new_work(gpu: Gpu, pids_at_fault: set[int]) -> bool:
    newcomers = (allocation for allocation in gpu.allocations or () if allocation.pid not in pids_at_fault)
    return gpu.utilization != 0 and any(allocation.sm_utilization != 0 for allocation in newcomers)
