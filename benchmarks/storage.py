"""What history costs: an agent's disk over 30 days, and a hub's CPU at 100 and 1,000 nodes. Takes about 5 minutes.

python -m benchmarks.storage [agent|hub]
"""

import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from benchmarks.history_fill import fill_history, noisy_reports, rollup_at, sample_rollups
from benchmarks.measuring import misses, show
from gpuwatch.charts.queries import Window, gpu_history, node_history, user_history
from gpuwatch.config.history import HistorySettings
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Size
from gpuwatch.rollups import RollupBuilder
from gpuwatch.store.history import History, open_history
from gpuwatch.store.usage_tables import DAY, HOUR
from gpuwatch.usage.report import SortedReport

START = 20_000 * DAY
MB = 1e6


def cpu_milliseconds(work: Callable[[], object]) -> float:
    before = time.process_time()
    work()
    return (time.process_time() - before) * 1000


def bytes_written() -> tuple[int, int]:
    """As handed to the kernel, and as whole pages that it must then write out."""
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["wchar"]), int(counters["write_bytes"])


def written_since(before: tuple[int, int]) -> int:
    return max(after - earlier for after, earlier in zip(bytes_written(), before, strict=True))


def measure_agent(folder: Path) -> None:
    reports, builder = list(noisy_reports(processes=32, samples=2000)), RollupBuilder(10)
    slicing = cpu_milliseconds(lambda: [builder.add(report, []) for report in reports])
    show("agent: slicing a sample of 8 GPUs and 32 processes", slicing / len(reports), "ms", 0.5)

    now, largest = START, 0
    fine, coarse = sample_rollups(32), sample_rollups(32, seconds=60)
    with closing(open_history(Settings(), folder, lambda: now)) as history:
        # The finest tier holds two days, so earlier days leave the same rows when they arrive by the minute.
        for hour in range(START, START + 30 * DAY, HOUR):
            samples, step = (fine, 10) if hour >= START + 28 * DAY else (coarse, 60)
            now = hour + HOUR
            history.add([rollup_at(samples, "node", start) for start in range(hour, now, step)])
            history.maintain()
        before = bytes_written()
        for start in range(now, now + DAY, 10):
            now = start + 10
            history.add([rollup_at(fine, "node", start)])
            if now % 60 == 0:
                history.maintain()
                largest = max(largest, history.database.size())
        show("agent: written on day 31, with the log", written_since(before) / MB, "MB", 500)
        show("agent: largest size on day 31, with the log", largest / MB, "MB", 300)
        for name, seconds in (("1 hour", HOUR), ("1 day", DAY), ("30 days", 30 * DAY)):
            show_chart(f"agent: a GPU's chart of {name}", gpu_history, history, "node", "0", seconds=seconds)


def show_chart(name: str, query: Callable[..., object], history: History, *of: str, seconds: float) -> None:
    now = history.clock()
    show(name, cpu_milliseconds(lambda: query(history, *of, Window(now - seconds, now))), "ms")


def measure_hub(folder: Path, count: int) -> float:
    """Ten minutes on top of a stored day, at the size cap, with a commit a rollup and a merge into every tier."""
    nodes, samples = [f"node-{number:04}" for number in range(count)], sample_rollups(16)
    now, label = START - 300, f"hub of {count:,}"
    size = fill_history(folder, nodes, now)
    show(f"{label}: disk for a node's first day", size / count / MB, "MB")
    full = Settings(history=HistorySettings(max_size=Size(size)))
    with closing(open_history(full, folder, lambda: now)) as history:
        history.maintain()
        random.Random(1).shuffle(nodes)  # agents do not push in the order in which they joined
        spent, before = 0.0, bytes_written()
        for start in range(now, now + 600, 10):
            now = start + 10
            rollups = [rollup_at(samples, node, start) for node in nodes]
            began = time.process_time()
            stored = [history.add([rollup]) for rollup in rollups]
            if now % 60 == 0:
                history.maintain()
            spent += time.process_time() - began
            if not all(stored):
                sys.exit(f"history could not be written: {history.problem}")
        cost = spent * 1000 / (60 * count)
        show(f"{label}: adding and merging a rollup", cost, "ms", 1.5)
        written = written_since(before) * DAY / 600 / count / MB
        show(f"{label}: written for a node-day, with the log", written, "MB", 250)
        show_chart(f"{label}: a node's chart of 1 day", node_history, history, nodes[-1], seconds=DAY)
        show_chart(f"{label}: 1 hour of a user on every node", user_history, history, "user1", seconds=HOUR)
        reporting = cpu_milliseconds(
            lambda: SortedReport(history.database, "user", (now - DAY, now), now).page(range(100))
        )
        show(f"{label}: usage of 1 day", reporting, "ms")
    return cost


def main(parts: list[str]) -> None:
    if "agent" in parts:
        with tempfile.TemporaryDirectory() as folder:
            measure_agent(Path(folder))
    if "hub" in parts:
        costs = []
        for count in (100, 1000):
            with tempfile.TemporaryDirectory() as folder:
                costs.append(measure_hub(Path(folder), count))
        show("hub: a rollup's cost at 1,000 nodes over that at 100", costs[1] / costs[0], "x", 1.25)
    sys.exit(1 if misses else 0)


if __name__ == "__main__":
    if set(sys.argv[1:]) - {"agent", "hub"}:
        sys.exit(__doc__)
    main(sys.argv[1:] or ["agent", "hub"])
