"""The sizes of GPU that a cluster offers, so that a job can be pointed to a smaller one."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from gpuwatch.model.gpu import Gpu

MAX_GPU_SIZES = 32  # the hub sends them in every receipt


class GpuSize(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A model of card, or a MIG profile."""

    name: str  # such as NVIDIA L4, or 1g.10gb
    memory_total: int
    node: str  # one that has it
    is_mig: bool = False
    compute_capability: str | None = None


def gpu_sizes(nodes: Iterable[tuple[str, Sequence[Gpu]]]) -> tuple[GpuSize, ...]:
    """Takes each node's name and GPUs. The smallest come first."""
    found: dict[tuple[str, int, bool], tuple[str, str | None]] = {}
    for node, gpus in nodes:
        for gpu in gpus:
            offers = [(each.profile, each.memory_total) for each in gpu.mig_instances]
            if not gpu.mig_enabled and not offers and gpu.compute_mode != "prohibited":
                offers = [(gpu.name, gpu.memory_total)]
            for name, memory in offers:
                if name and memory and not gpu.fault:
                    found.setdefault((name, memory, bool(gpu.mig_instances)), (node, gpu.compute_capability))
    sizes = (
        GpuSize(name=name, memory_total=memory, is_mig=is_mig, node=node, compute_capability=capability)
        for (name, memory, is_mig), (node, capability) in found.items()
    )
    return tuple(sorted(sizes, key=lambda size: (size.memory_total, size.name))[:MAX_GPU_SIZES])
