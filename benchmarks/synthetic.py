"""Turns a generated shape into a labelled recording, as if a job had been watched on a card."""

import random
from collections.abc import Iterator
from typing import Any

from benchmarks.shapes import SECONDS, Family, Shape
from gpuwatch.detect.base import Detector
from gpuwatch.detect.node import DETECTORS
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.process import Process
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.text import GIB, MIB

START = 1_800_000_000
FIRST_PID = 1000
PAGE = 2 * MIB


def card(index: int, total: int, allocations: list[Allocation]) -> Gpu:
    used = sum(allocation.memory_used or 0 for allocation in allocations)
    return Gpu(
        index=index,
        uuid=f"GPU-{index:08x}-0000-0000-0000-000000000000",
        memory_total=total,
        memory_used=used,
        memory_free=total - used,
        allocations=tuple(allocations),
    )


def process(pid: int, user: str = "user1") -> Process:
    return Process(pid=pid, ppid=1, start_time=START - 1, user=user, state="R", command=("python", "train.py"), env={})


def generate(family: Family, seed: int, every: int = 1) -> tuple[Shape, list[Snapshot]]:
    """A sample for each `every` seconds of the shape."""
    rng = random.Random(f"{family.__name__} {seed}")
    shape = family(rng)
    total = rng.choice([12, 24, 48, 80, 140]) * GIB
    sighted = 1 - (1 - rng.uniform(0.2, 1)) ** every  # NVML's utilization samples are sparse
    processes = [process(FIRST_PID + number, f"user{number + 1}") for number in range(len(shape.curves))]

    def snapshots() -> Iterator[Snapshot]:
        for second in range(0, shape.oom_at or SECONDS, every):
            allocations = [
                Allocation(
                    pid=FIRST_PID + number,
                    memory_used=int(curve[second] * total) // PAGE * PAGE,
                    sm_utilization=50 * (second >= shape.idle_until and rng.random() < sighted),
                )
                for number, curve in enumerate(shape.curves)
                if curve[second] > 0
            ]
            present = tuple(processes[allocation.pid - FIRST_PID] for allocation in allocations)
            yield Snapshot(time=START + second, gpus=(card(0, total, allocations),), processes=present)

    return shape, list(snapshots())


def label_of(shape: Shape) -> dict[str, Any]:
    """What must be found, in the form and on the terms of the recorded cases' labels."""
    kinds = ["oom_risk", "memory_leak"]
    if shape.stops_at is not None:
        return {"expect": [], "allow": kinds, "quiet_by": shape.stops_at + 240}
    if shape.oom_at is None or shape.leaks_from is None:
        return {"expect": []}
    notice = min(60, 0.15 * (shape.oom_at - shape.leaks_from))
    wanted = {
        "kinds": kinds,
        "gpus": [0],
        "pids": [FIRST_PID + number for number in range(shape.leaking)],
        "between": [shape.leaks_from, shape.oom_at - notice],
        "until": shape.oom_at - 5,
        "oom_at": shape.oom_at,
        "at_most": 2 * shape.leaking,  # a leak's alert, then the OOM's
    }
    return {"expect": [wanted]}


def detectors_in(*packages: str) -> list[type[Detector[Any]]]:
    """A node's detectors from these packages of `gpuwatch.detect`, such as `health`."""
    return [detector for detector in DETECTORS if detector.__module__.split(".")[2] in packages]
