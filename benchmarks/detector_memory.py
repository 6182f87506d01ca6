"""Plays a week of 64 processes on 8 GPUs through the memory and health detectors and the post-mortem recorder.

    python -m benchmarks.detector_memory [--days 7] [--interval 60]

It then times them at the agent's own interval, on 32 processes. One process in eight leaks for a day at a time, one in
eight is replaced every hour, and the rest are steady, spike or swing at random.
"""

import argparse
import gc
import random
import sys
import time
from collections.abc import Iterator
from itertools import islice
from types import FunctionType, ModuleType
from typing import NamedTuple

from benchmarks.measuring import misses, show
from benchmarks.synthetic import START, card, detectors_in, process
from gpuwatch.config.settings import Settings
from gpuwatch.detect.clock import SteadyClock
from gpuwatch.detect.engine import Engine
from gpuwatch.detect.health.jobs_hit import JobsHit
from gpuwatch.detect.postmortem.recorder import PostMortemRecorder
from gpuwatch.detect.sanity import plausible
from gpuwatch.model.gpu import Allocation
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.resolve import Ownership
from gpuwatch.text import GIB, MIB

GPUS = 8
DAY = 86400
LIFETIMES = {0: DAY, 7: 3600}
MAX_MIB = 10
MAX_SLOWDOWN = 1.5  # of the last day against the second; the first fills the history
MAX_MILLISECONDS = 2
REFERENCE_ROUNDS = 20


def memory_of(slot: int, now: float, rng: random.Random) -> int:
    match slot % 8:
        case 0:
            extra = 38 * (now % DAY) / DAY
        case 1 | 2:
            extra = 2 * (now % (600 + 10 * slot) < 90)
        case 3:
            extra = 2 * rng.random()
        case _:
            extra = 0
    return int((4 + extra) * GIB)


def snapshots(processes: int, seconds: float, interval: float) -> Iterator[Snapshot]:
    rng, each = random.Random(0), processes // GPUS
    for sample in range(int(seconds / interval)):
        now = sample * interval
        pids = [1000 + slot + 100 * int(now // LIFETIMES.get(slot % 8, seconds)) for slot in range(processes)]
        held = [
            Allocation(pid=pid, memory_used=memory_of(slot, now, rng), sm_utilization=40)
            for slot, pid in enumerate(pids)
        ]
        gpus = tuple(card(index, 80 * GIB, held[index * each : (index + 1) * each]) for index in range(GPUS))
        yield Snapshot(time=START + now, gpus=gpus, processes=tuple(map(process, pids)))


def size_of(*roots: object) -> int:
    """The bytes of every object that they keep alive."""
    seen, stack, size = set(), list(roots), 0
    while stack:
        item = stack.pop()
        if id(item) not in seen and not isinstance(item, type | ModuleType | FunctionType):
            seen.add(id(item))
            size += sys.getsizeof(item)
            stack += gc.get_referents(item)
    return size


def reference_work() -> None:
    """A fixed workload like the detectors' own: scans of short lists, and small dictionaries."""
    for start in range(REFERENCE_ROUNDS):
        sizes = [(start + 37 * bucket) % 1000 for bucket in range(48)]
        rises = {bucket: size - min(sizes[bucket:]) for bucket, size in enumerate(sizes)}
        sorted(rises, key=rises.__getitem__)


class Cost(NamedTuple):
    """The mean CPU time of a sample."""

    milliseconds: float
    # In runs of `reference_work`, which follows each sample. A busy machine slows both, even in CPU time.
    relative: float


class Run:
    def __init__(self) -> None:
        settings = Settings()
        self.clock, self.ownership = SteadyClock(), Ownership("node-01", settings)
        self.engine = Engine(settings, detectors_in("memory", "health"))
        self.jobs_hit = JobsHit()
        self.recorder = PostMortemRecorder()

    def cost(self, samples: Iterator[Snapshot], count: int) -> Cost:
        """The cost of the next `count` samples, without working out their owners."""
        spent = reference = 0.0
        for snapshot in islice(samples, count):
            attributed = self.ownership.attributed(snapshot, self.clock.advance(snapshot))
            began = time.process_time()
            plausible(snapshot)
            self.recorder.observe(attributed)
            self.jobs_hit.apply(attributed, self.engine.observe(attributed))
            ended = time.process_time()
            reference_work()
            spent, reference = spent + ended - began, reference + time.process_time() - ended
        if self.engine.failures:
            raise RuntimeError(f"detectors failed: {dict(self.engine.failures)}")
        return Cost(1000 * spent / count, spent / reference)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--days", type=int, default=7)
    parser.add_argument("--interval", type=float, default=60, help="seconds between samples")
    options = parser.parse_args()
    if options.days < 3 or not 1 <= options.interval <= 300:
        parser.error("--days must be 3 or more, and --interval from 1 to 300")

    print(f"64 processes, a sample every {options.interval:g} s")
    run, samples, costs, sizes = Run(), snapshots(64, options.days * DAY, options.interval), [], []
    for day in range(1, options.days + 1):
        costs.append(run.cost(samples, int(DAY / options.interval)))
        sizes.append(size_of(run.engine, run.jobs_hit, run.recorder) / MIB)
        show(f"day {day}: time a sample", costs[-1].milliseconds, "ms")
        show(f"day {day}: against the reference work", costs[-1].relative, "times")
    show("that on the last day over the second", costs[-1].relative / costs[1].relative, "times", MAX_SLOWDOWN)
    show("memory at its most", max(sizes), "MiB", MAX_MIB)
    show("saved state for each process", sum(map(len, run.engine.save().values())) / 64 / 1024, "KiB")

    print("32 processes, a sample every 2 s for 3 h")
    run = Run()
    show("time a sample", run.cost(snapshots(32, 3 * 3600, 2), 3 * 1800).milliseconds, "ms", MAX_MILLISECONDS)
    show("memory of the post-mortem recorder", size_of(run.recorder) / MIB, "MiB")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
