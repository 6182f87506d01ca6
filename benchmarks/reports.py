"""A year's reports of 1,000,000 jobs from a real hub, and its live pages while reports and charts run.

python -m benchmarks.reports [DIR]

Building the history takes 2 minutes and 2 GB, and measuring as long again. DIR keeps the history for the next run.
"""

import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from benchmarks.measuring import cpu_seconds, memory_mib, misses, show
from benchmarks.storm import Storm
from benchmarks.year_of_jobs import JOBS, NODES, fill_year
from gpuwatch.config.settings import Settings
from gpuwatch.model.usage import SORT_COLUMNS
from gpuwatch.store.history import open_history
from tests.support.daemons import Daemon
from tests.support.system import GPUWATCH

CONFIG = "[prices]\ngpu_hour = { H100 = 2.5, A100 = 1.4 }\nkwh = 0.2\n"
YEAR = {"by": "job", "since": "365d", "limit": 200}  # as the Usage page asks
CHARTS = (
    ("node", {"node": NODES[0]}),
    ("node", {"node": NODES[1]}),
    ("gpu", {"node": NODES[2], "gpu": 0}),
    ("user", {"name": "user1"}),
)
CROWDED_SECONDS = 20


def build(data_dir: Path) -> None:
    if not (data_dir / "history.db").exists():
        fill_year(data_dir)
    began = time.process_time()
    with closing(open_history(Settings(), data_dir)) as history:
        show("opening the file, which an upgrade indexes: CPU", time.process_time() - began, "s")
        began = time.process_time()
        history.maintain()
        show("summing what is not summed, in the background: CPU", time.process_time() - began, "s")


def seconds_for(hub: Daemon, path: str, **query: object) -> float:
    began = time.perf_counter()
    answer = hub.json(f"/api/v1/{path}", **query)
    assert answer.get("rows") or answer.get("results") or answer.get("jobs"), (path, query)
    return time.perf_counter() - began


def first_pages(hub: Daemon) -> None:
    times = {
        sign + name: seconds_for(hub, "usage", **YEAR, sort=sign + name) for name in SORT_COLUMNS for sign in ("-", "")
    }
    slowest = max(times, key=times.__getitem__)
    show("a year by job, first page", times["-held"], "s", 2)
    show(f"the same in the slowest of {len(times)} orders, {slowest}", times[slowest], "s", 2)
    show("the same for one user", seconds_for(hub, "usage", **YEAR, user="owner7"), "s", 2)
    for by in ("user", "partition", "node", "day"):
        show(f"a year by {by}", seconds_for(hub, "usage", **YEAR | {"by": by}), "s")
    show("a search for one job", seconds_for(hub, "search", q="1234567"), "s")
    show("a user's ended jobs of a year", seconds_for(hub, "ended-jobs", user="owner7", since="365d"), "s")


def whole_report(hub: Daemon, since: str, flag: str) -> tuple[int, float]:
    """Runs the command. Returns the jobs that it printed, and the CPU time that it and the hub spent on each."""
    command = [*GPUWATCH, "report", "--url", hub.url, "--by", "job", "--since", since, flag]
    pid, jobs, rest, peaks = hub.process.pid, 0, b"", [0.0, 0.0]
    marker = b",slurm," if flag == "--csv" else b'"slurm"'
    before, rss_before, began = cpu_seconds(pid), memory_mib(pid, "Rss"), time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=hub.env) as process:
        while chunk := process.stdout.read(1 << 20):
            jobs, rest = jobs + (rest + chunk).count(marker), chunk[1 - len(marker) :]
            if len(chunk) == 1 << 20:
                with suppress(ProcessLookupError, IndexError):  # the command may have ended
                    peaks = [max(peaks[0], memory_mib(pid, "Rss")), max(peaks[1], memory_mib(process.pid, "Rss"))]
        cpu = cpu_seconds(pid) - before + cpu_seconds(process.pid)
    assert process.returncode == 0
    label = f"{flag} of {since}, {jobs:,} jobs"
    show(label, time.perf_counter() - began, "s")
    show(f"{label}: the hub grew by", peaks[0] - rss_before, "MiB", 100)
    show(f"{label}: the command's RSS", peaks[1], "MiB", 100)
    return jobs, cpu / jobs


def whole_reports(hub: Daemon) -> None:
    _, month = whole_report(hub, "30d", "--json")
    jobs, year = whole_report(hub, "366d", "--json")
    show("CPU for each job, a year against a month", year / month, "x", 1.2)
    assert whole_report(hub, "366d", "--csv")[0] == jobs >= JOBS


def crowded(hub: Daemon) -> None:
    """One reader keeps asking for a year's first page, one exports the year, and four keep asking for a day's chart."""
    done, statuses = threading.Event(), Counter()

    def ask(path: str, query: dict[str, object]) -> float:
        began = time.perf_counter()
        options = {"headers": {"Accept-Encoding": "gzip"}, "preload_content": False, "timeout": 120}
        response = hub.request("GET", f"/api/v1/{path}", fields=query, **options)
        while response.read(1 << 20, decode_content=False) and not done.is_set():
            pass
        statuses[response.status] += 1
        response.close()
        return (time.perf_counter() - began) * 1000

    def keep_asking(path: str, query: dict[str, object]) -> None:
        while not done.is_set():
            ask(path, query)

    heavy = [("usage", YEAR), ("usage", YEAR | {"format": "csv"})]
    heavy += [(f"history/{what}", query | {"since": "2d"}) for what, query in CHARTS]
    live = {"overview": {}, "alerts": {"limit": 200}}
    times: dict[str, list[float]] = {path: [] for path in live}
    with Storm(hub, NODES, alerts_per_node=1), ThreadPoolExecutor(len(heavy)) as readers:
        asking = [readers.submit(keep_asking, *each) for each in heavy]
        deadline = time.monotonic() + CROWDED_SECONDS
        while time.monotonic() < deadline:
            for path, query in live.items():
                times[path].append(ask(path, query))
            time.sleep(0.25)
        done.set()
    for each in asking:
        each.result()
    for path, taken in times.items():
        show(f"{path} beside two reports and four charts, p95", statistics.quantiles(taken, n=20)[-1], "ms", 200)
    show(f"answers other than 200, of {statuses.total()}", statuses.total() - statuses[200], "", 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(sys.argv[1] if sys.argv[1:] else temporary)
        build(folder / "data")
        with Daemon("hub", folder, config=CONFIG) as running:
            for part in (first_pages, whole_reports, crowded):
                part(running)
    sys.exit(1 if misses else 0)
