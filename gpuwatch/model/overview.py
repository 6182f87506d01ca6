"""The cluster's totals, and where its free GPUs are."""

from collections.abc import Iterable, Sequence
from typing import get_args

from msgspec import Struct

from gpuwatch.model.availability import GpuState
from gpuwatch.model.summary import GpuSummary, NodeSummary


class Totals(Struct, kw_only=True):
    """Sums leave out what is unknown, and are null if nothing is known."""

    nodes: int
    nodes_down: int
    gpus: int
    gpus_by_state: dict[str, int]
    memory_total: int | None
    memory_used: int | None
    memory_misplaced: int
    utilization: float | None  # the mean, in percent
    power_watts: float | None
    users: int


class Overview(Struct, kw_only=True):
    now: float
    totals: Totals  # of the nodes that match
    models: list[str]  # every GPU model in the cluster
    compact: bool  # so many GPUs match that `tenants`, power and temperature are left out
    nodes: list[NodeSummary]
    free_by_model: dict[str, int] = {}  # free GPUs on the nodes that match every filter but `free_model`


class FreeGpu(Struct, kw_only=True):
    index: int
    uuid: str  # a MIG instance's own, where the card is partitioned
    name: str | None
    memory_free: int | None
    only_for: str | None = None  # if the site's policy keeps it for some people


class FreeNode(Struct, kw_only=True):
    node: str
    gpus: list[FreeGpu]


def add_up(nodes: Sequence[NodeSummary]) -> Totals:
    gpus = [gpu for node in nodes for gpu in node.gpus]
    by_state = dict.fromkeys(get_args(GpuState), 0)
    for gpu in gpus:
        by_state[gpu.state] += 1
    measured = [gpu for gpu in gpus if gpu.memory_used is not None and gpu.memory_total]
    utilizations = [gpu.utilization for gpu in gpus if gpu.utilization is not None]
    powers = [gpu.power_watts for gpu in gpus if gpu.power_watts is not None]
    misplaced = [tenant for gpu in gpus if gpu.severity for tenant in gpu.tenants if tenant.misplaced]
    return Totals(
        nodes=len(nodes),
        nodes_down=sum(not node.up for node in nodes),
        gpus=len(gpus),
        gpus_by_state=by_state,
        memory_total=sum(gpu.memory_total or 0 for gpu in measured) if measured else None,
        memory_used=sum(gpu.memory_used or 0 for gpu in measured) if measured else None,
        memory_misplaced=sum(tenant.memory_used or 0 for tenant in misplaced),
        utilization=round(sum(utilizations) / len(utilizations), 1) if utilizations else None,
        power_watts=round(sum(powers), 1) if powers else None,
        users=len({user for gpu in gpus for user in gpu.users}),
    )


def find_free(nodes: Iterable[NodeSummary], count: int = 1, memory: int = 0, model: str = "") -> list[FreeNode]:
    """Nodes with at least `count` such GPUs, the tightest fit first, so that small jobs leave empty nodes empty."""
    found = []
    for node in nodes:
        candidates = []
        for gpu in node.gpus:
            if gpu.free_instances:
                candidates += [
                    _free_gpu(gpu, i.uuid, f"{gpu.name} MIG {i.profile}", i.memory_free) for i in gpu.free_instances
                ]
            elif gpu.state == "free":
                candidates.append(_free_gpu(gpu, gpu.uuid, gpu.name, gpu.memory_free))
        fitting = [c for c in candidates if (c.memory_free or 0) >= memory and model.lower() in (c.name or "").lower()]
        if len(fitting) >= count:
            found.append(FreeNode(node=node.name, gpus=fitting))
    return sorted(found, key=lambda free: len(free.gpus))


def _free_gpu(card: GpuSummary, uuid: str, name: str | None, memory_free: int | None) -> FreeGpu:
    return FreeGpu(index=card.index, uuid=uuid, name=name, memory_free=memory_free, only_for=card.only_for)
