"""What reading the machine costs, and how soon it gets past a bad GPU, on the NVML stub. Takes about 6 minutes.

python -m benchmarks.collection [cost|faults]
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from benchmarks.measuring import memory_mib, misses, show
from gpuwatch.collect.processes import ProcessTable
from gpuwatch.collect.sampler import Sampler
from gpuwatch.config.settings import Settings
from gpuwatch.model.snapshot import Snapshot
from tests.collect.support import HEADER, frame, gpu, held, nvml_children, readable
from tests.nvml_stub.node import StubNode

PARTS = ("cost", "faults")
INTERVAL = 2
GPUS = 8
SAMPLES = 30  # a minute, so that every cadence comes round
SETTLING_SAMPLES = 20  # a process's files are read more often in its first 40 s


def busy_node(count: int, fault: str | None = None) -> dict[str, Any]:
    pids = range(1000, 1000 + count)
    command = ["python", "train.py", "--lr", "3e-4", "--max-tokens", "4096"]
    processes = [{"pid": pid, "ppid": pid % 4 + 10, "command": command, "env": {"RANK": "0"}} for pid in pids]
    readings = {"sm_activity": 80, "power_watts": 400, "temperature_celsius": 60, "clock_event_reasons": 0}
    gpus = [
        gpu(index, *(held(pid, sm_utilization=20) for pid in pids[index::GPUS]), **readings) for index in range(GPUS)
    ]
    gpus[3]["stub_fault"] = fault
    return frame(*gpus, processes=processes)


@contextmanager
def sampling(count: int) -> Iterator[tuple[StubNode, Sampler]]:
    with StubNode(HEADER, [busy_node(count)], costs=True) as node, Sampler(Settings()) as sampler:
        os.environ.update(node.env)
        sampler.sample()
        yield node, sampler


def measure_cost(count: int) -> float:
    with sampling(count) as (node, sampler), closing(ProcessTable(Settings().collect)) as table:
        pids = [node.pids[pid] for pid in range(1000, 1000 + count)]
        start = time.process_time()
        table.read(pids)
        show(f"{count} processes: /proc, when all are new", (time.process_time() - start) * 1000, "ms")
        for _ in range(SETTLING_SAMPLES):
            time.sleep(INTERVAL)
            sampler.sample()
            table.read(pids)
        parent, procfs, child = 0.0, 0.0, -sampler.health().nvml_cpu_seconds
        for _ in range(SAMPLES):
            time.sleep(INTERVAL)
            start = time.process_time()
            sampler.sample()
            middle = time.process_time()
            table.read(pids)  # again, to time it alone
            parent, procfs = parent + middle - start, procfs + time.process_time() - middle
        child += sampler.health().nvml_cpu_seconds
        show(f"{count} processes: CPU in the NVML child", child / SAMPLES / INTERVAL * 100, "% of a core")
        show(f"{count} processes: CPU in the agent", parent / SAMPLES / INTERVAL * 100, "% of a core")
        show(f"{count} processes: of that, /proc", procfs / SAMPLES * 1000, "ms a sample", 2 * count / 32)
        show(f"{count} processes: the child's PSS", memory_mib(nvml_children(os.getpid())[0], "Pss"), "MiB", 16)
    return parent + child


def seconds_until(sampler: Sampler, condition: Callable[[Snapshot], object], since: float) -> float:
    while not condition(sampler.sample()) and time.monotonic() - since < 120:
        time.sleep(INTERVAL)
    return time.monotonic() - since


def measure_fault(fault: str) -> None:
    with sampling(32) as (node, sampler):
        node.show(busy_node(32, fault))
        since = time.monotonic()
        others = seconds_until(sampler, lambda snapshot: len(readable(snapshot)) == GPUS - 1, since)
        show(f"{fault}: the other GPUs are reported after", others, "s", 30)
        named = seconds_until(sampler, lambda snapshot: snapshot.gpus[3].fault == fault, since)
        show(f"{fault}: the fault is reported after", named, "s", 30)
        node.show(busy_node(32))  # just after a probe, which is the worst moment
        back = seconds_until(sampler, lambda snapshot: len(readable(snapshot)) == GPUS, time.monotonic())
        show(f"{fault}: the GPU is back, once it recovers, after", back, "s", 60)


def main() -> int:
    parts = sys.argv[1:] or PARTS
    if set(parts) - set(PARTS):
        sys.exit(__doc__)
    if "cost" in parts:
        few, many = measure_cost(32), measure_cost(320)
        show("CPU for ten times the processes", many / few, "x", 10)
    if "faults" in parts:
        for fault in ("lost", "hang", "crash"):
            measure_fault(fault)
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
