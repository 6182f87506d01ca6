"""The demo's nodes. The first few hold the incidents, and the rest are healthy."""

import random

from gpuwatch.demo import incidents
from gpuwatch.demo.cards import A100, H100, H200, L40S, V100, SimulatedCard
from gpuwatch.demo.healthy import healthy_schedule
from gpuwatch.demo.node import GPUS_PER_NODE, RunSchedule, SimulatedNode
from gpuwatch.demo.runs import JobScheduler

_WHOLE_NODE = tuple(range(GPUS_PER_NODE))
_SPLITS = ((8,), (4, 4), (4, 2, 2), (4, 2, 1, 1), (2, 2, 2, 1, 1))
_POOLS: tuple[tuple[str, SimulatedCard, JobScheduler], ...] = (
    ("hpc", H100, "slurm"),
    ("k8s", A100, "kubernetes"),
    ("hpc", H200, "slurm"),
    ("lab", L40S, "none"),
)


def build_cluster(size: int, origin: float) -> list[SimulatedNode]:
    """The same size and origin always give the same cluster."""
    digits = max(2, len(str(size)))
    counts: dict[str, int] = {}

    def next_name(pool: str) -> str:
        counts[pool] = counts.get(pool, 0) + 1
        return f"{pool}-{counts[pool]:0{digits}}"

    def busy(seed: str, card: SimulatedCard, *gpus: int) -> RunSchedule:
        return healthy_schedule(seed, card, gpus, origin, always_busy=True)

    lab_name = next_name("lab")
    lab = [incidents.nearly_full(V100, 0, origin), incidents.darknet(V100, origin)]
    lab.append(incidents.idle_notebook(V100, 3, origin))
    ranks = [incidents.leaking_ranks(H100, _WHOLE_NODE, origin)]
    stalled = [incidents.stall(H100, (0, 1, 2, 3), origin), busy("beside the stall", H100, 4, 5)]
    leaks = [incidents.fast_leak(A100, 1, origin), incidents.slow_leak(A100, 4, origin)]
    leaks += [busy("pod", A100, 0), busy("pod", A100, 2, 3), busy("pod", A100, 5)]
    nodes = [
        SimulatedNode(lab_name, V100, "none", [*lab, busy("lab", V100, 1, 2)]),
        SimulatedNode(next_name("hpc"), H100, "slurm", ranks, {5: incidents.bad_riser(origin)}),
        SimulatedNode(next_name("hpc"), H100, "slurm", stalled, {7: incidents.off_the_bus(origin)}),
        SimulatedNode(
            next_name("k8s"),
            A100,
            "kubernetes",
            leaks,
            {2: incidents.thermal_slowdown(origin), 6: incidents.contained_errors(origin), 7: incidents.worn_memory},
        ),
    ]
    if size < len(nodes):
        # Too few nodes to spread the incidents over, so one takes them all.
        lab += [incidents.leaking_ranks(V100, (1, 2), origin), incidents.stall(V100, (4,), origin)]
        lab.append(incidents.fast_leak(V100, 3, origin, ceiling=incidents.FULL - incidents.NOTEBOOK_SHARE))
        faults = {5: incidents.off_the_bus(origin), 0: incidents.thermal_slowdown(origin)}
        faults |= {2: incidents.bad_riser(origin), 7: incidents.worn_memory}
        nodes, counts = [SimulatedNode(lab_name, V100, "none", lab, faults)], {"lab": 1}
    elif size >= len(nodes) + 2:
        nodes += [SimulatedNode(next_name("hpc"), H200, "slurm", [busy("wide", H200, *_WHOLE_NODE)]) for _ in range(2)]

    for place in range(size - len(nodes)):
        pool, card, scheduler = _POOLS[place % len(_POOLS)]
        nodes.append(_healthy_node(next_name(pool), card, scheduler, origin))
    return nodes


def _healthy_node(name: str, card: SimulatedCard, scheduler: JobScheduler, origin: float) -> SimulatedNode:
    schedules, first = [], 0
    for width in random.Random(name).choice(_SPLITS if scheduler == "slurm" else _SPLITS[2:]):
        schedules.append(healthy_schedule(name, card, _WHOLE_NODE[first : first + width], origin))
        first += width
    return SimulatedNode(name, card, scheduler, schedules)
