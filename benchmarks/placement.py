"""The CPU time that ownership and the placement detectors take for one sample.

python -m benchmarks.placement
"""

import sys
import time
from collections.abc import Sequence

from benchmarks.measuring import misses, show
from benchmarks.synthetic import detectors_in
from gpuwatch.config.settings import Settings
from gpuwatch.detect.clock import SteadyClock
from gpuwatch.detect.engine import Engine
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.resolve import Ownership
from tests.placement.nodes import Node, busy, idle, slurm_cgroup

TARGET_MS = 2  # for 32 processes, and in proportion for more
SAMPLES = 300


def busy_node(processes: int, strays: bool, churn: bool) -> Node:
    """Eight-rank runs on 8 GPUs, every other one under Slurm. With `churn`, a short process starts every 20 s."""
    node = Node(gpus=8, total=1_000_000)
    for run in range(processes // 8):
        in_slurm = {"cgroup": slurm_cgroup(run), "env": {"SLURM_JOB_GPUS": "0,1,2,3,4,5,6,7"}} if run % 2 else {}
        launcher = node.run("python torchrun train.py", parent=node.run("bash"))
        stray = {0: idle(518)} if strays else {}
        node.ranks(lambda rank, stray=stray: stray | {rank: busy(9000)}, 8, parent=launcher, **in_slurm)
    for start in range(0, 2 * SAMPLES if churn else 0, 20):
        node.run("python short.py", {1: busy(900)}, since=start, until=start + 20)
    return node


def milliseconds_a_sample(snapshots: Sequence[Snapshot]) -> float:
    ownership, engine, clock = (
        Ownership("node-01", Settings()),
        Engine(Settings(), detectors_in("placement")),
        SteadyClock(),
    )
    started = time.process_time()
    for snapshot in snapshots:
        engine.observe(ownership.attributed(snapshot, clock.advance(snapshot)))
    if engine.failures:
        raise RuntimeError(f"detectors failed: {dict(engine.failures)}")
    return (time.process_time() - started) / len(snapshots) * 1000


def main() -> int:
    for processes in (32, 256):
        for case, strays, churn in [("steady", False, False), ("with churn", False, True), ("all strays", True, False)]:
            snapshots = busy_node(processes, strays, churn).snapshots(2 * SAMPLES, interval=2)
            cost = min(milliseconds_a_sample(snapshots) for _ in range(3))
            show(f"{processes} processes, {case}", cost, "ms a sample", TARGET_MS * processes / 32)
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
