"""The scenarios by name, and how one case is drawn and scored."""

import inspect
import random
from collections.abc import Callable

import msgspec

from benchmarks.composed import faulty, healthy
from benchmarks.composed.builder import NodeBuilder
from benchmarks.score import Score, score_snapshots
from gpuwatch.model.snapshot import Snapshot

SCENARIOS: dict[str, Callable[[NodeBuilder], None]] = {
    name: function
    for module in (faulty, healthy)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__ and not name.startswith("_")
}


def compose(scenario: str, seed: int) -> NodeBuilder:
    node = NodeBuilder(random.Random(f"{scenario}-{seed}"))
    SCENARIOS[scenario](node)
    return node


def score(node: NodeBuilder, every: int = 1) -> Score:
    return score_snapshots(msgspec.convert(node.frames(), list[Snapshot]), node.label(), every=every)
