"""Who else draws on the memory that some contexts hold, and whether there is room for them."""

from collections.abc import Iterable, Sequence

from gpuwatch.detect.placement.activity import Context, ContextIndex
from gpuwatch.model.finding import Bystander
from gpuwatch.text import GIB

# A card is nearly full with less than this free: one evaluation step or one longer batch may not fit.
_MIN_HEADROOM_BYTES = GIB
_MIN_HEADROOM_FRACTION = 0.03
# With this much free, a card is never nearly full, however small it is or however much is misplaced on it.
_AMPLE_HEADROOM_ABOVE_FRACTION = 0.1


def total_memory(contexts: Iterable[Context]) -> int | None:
    sizes = [context.allocation.memory_used for context in contexts]
    return None if None in sizes else sum(filter(None, sizes))


def neighbours_of(contexts: Sequence[Context], layout: ContextIndex) -> list[list[Context]]:
    """The other jobs that draw on the same memory, largest first."""
    first = contexts[0]
    jobs = layout.jobs_on(first.gpu, first.allocation.mig_uuid)
    return [job for whose, job in jobs if whose != (first.owner.job.id, first.owner.user)]


def bystander(job: Sequence[Context]) -> Bystander:
    pids = tuple(sorted(context.pid for context in job))
    return Bystander(user=job[0].owner.user, job=job[0].owner.job, pids=pids, memory_used=total_memory(job))


def headroom(context: Context) -> tuple[int, int] | None:
    """The free and total bytes of the GPU or MIG instance that the context is on."""
    device = context.gpu.mig_instance(context.allocation.mig_uuid) or context.gpu
    if not device.memory_total:
        return None
    if device.memory_free is not None:
        return device.memory_free, device.memory_total
    return None if device.memory_used is None else (device.memory_total - device.memory_used, device.memory_total)


def is_nearly_full(contexts: Sequence[Context]) -> bool:
    """Whether the card is so full that what these contexts hold matters to the others on it."""
    if (room := headroom(contexts[0])) is None:
        return False
    free, total = room
    wanted = max(_MIN_HEADROOM_BYTES, _MIN_HEADROOM_FRACTION * total, total_memory(contexts) or 0)
    return free < min(wanted, _AMPLE_HEADROOM_ABOVE_FRACTION * total)
