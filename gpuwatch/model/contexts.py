"""How much memory a CUDA context takes before its process has put anything in it."""

from gpuwatch.model.gpu import Allocation
from gpuwatch.text import GIB, MIB

# NCCL's peers list each other with no bytes, and Xorg or EGL's search for devices keeps a few MiB on every card.
MIN_CONTEXT_BYTES = 32 * MIB
# An allocation above this may be a small model just as well as an empty context.
MAX_BARE_CONTEXT_BYTES = GIB + 64 * MIB
# A context with NCCL's buffers and every kernel loaded takes about 2 GiB.
MAX_CONTEXT_BYTES = 2 * GIB + 256 * MIB


def is_context(allocation: Allocation) -> bool:
    """Whether an entry of NVML's lists means that the process is really on that GPU."""
    size = allocation.memory_used
    return size is None or size >= MIN_CONTEXT_BYTES or bool(allocation.sm_utilization)
