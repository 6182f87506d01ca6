"""A real hub with a day of history, under 100 and 1,000 nodes of 8 GPUs and 16 processes, on loopback.

python -m benchmarks.hub [NODES...]

Each node has its own connection and pushes every 10 s, and one in fifty has an alert. A dashboard asks for the
overview every 2 s. It takes about 10 minutes, and 15 GB in the temporary folder.
"""

import gzip
import http.client
import resource
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from benchmarks.history_fill import fill_history, noisy_reports, rollup_at, sample_rollups
from benchmarks.measuring import cpu_seconds, memory_mib, misses, show
from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.settings import Settings
from gpuwatch.model.batch import INGEST_PATH, Batch, Receipt, Sender, SpoolRecord
from gpuwatch.model.job import Grant
from gpuwatch.model.report import NodeReport
from gpuwatch.pipeline.node import Pipeline
from tests.support.daemons import Daemon
from tests.support.system import RECORDINGS

PUSH_SECONDS, OVERVIEW_SECONDS = 10, 2
WARM_UP_ROUNDS, ROUNDS = 2, 18  # three minutes, and so three rounds of history's maintenance
COMMAND = "python -u train.py --config configs/finetune-70b.yaml --output /scratch/runs/finetune --lr 3e-4"


def full_report() -> NodeReport:
    """With every field that a real H100 node under Slurm would fill."""
    (report,) = noisy_reports(processes=16, samples=1)
    readings = {
        name: 12345
        for name, kind in type(report.gpus[0]).__annotations__.items()
        if kind in (int | None, float | None) and getattr(report.gpus[0], name) is None
    }
    gpus = tuple(replace(gpu, name="NVIDIA H100 80GB HBM3", **readings) for gpu in report.gpus)
    processes = tuple(
        replace(
            process,
            command=COMMAND,
            start_time=time.time(),
            state="R",
            grant=Grant(source="slurm", gpu_uuids=(gpus[place % 8].uuid,), evidence="Slurm gave the job this GPU"),
        )
        for place, process in enumerate(report.processes)
    )
    return replace(report, gpus=gpus, processes=processes)


class Fleet:
    def __init__(self, hub: Daemon, names: list[str]) -> None:
        self._connections = {name: http.client.HTTPConnection("127.0.0.1", hub.port, timeout=60) for name in names}
        self._headers = {"Authorization": f"Bearer {hub.ingest_token}"}
        self._report, self._rollups = full_report(), sample_rollups(16)
        snapshots = list(read_recording(RECORDINGS / "placement/darknet.jsonl.gz")[1])[:20]
        *_, step = map(Pipeline("template", Settings()).step, snapshots)
        self._alerts = {name: (replace(step.firing[0], node=name, nodes=(name,), id=name),) for name in names[::50]}
        self.sizes: list[int] = []

    def push_round(self, start: int) -> None:
        """Spread evenly over the interval that follows the rollup that begins at `start`."""
        for place, (name, connection) in enumerate(self._connections.items()):
            time.sleep(max(start + PUSH_SECONDS * (1 + place / len(self._connections)) - time.time(), 0))
            spool_record = msgspec.msgpack.encode(SpoolRecord(rollups=(rollup_at(self._rollups, name, start),)))
            batch = Batch(
                sender=Sender(node=name, agent_id=name, version=""),
                sent_at=time.time(),
                report=replace(self._report, node=name, time=time.time()),
                firing=self._alerts.get(name, ()),
                spool_records=(msgspec.Raw(spool_record),),
            )
            body = gzip.compress(msgspec.msgpack.encode(batch), 3)
            connection.request("POST", INGEST_PATH, body, self._headers)
            receipt = msgspec.json.decode(connection.getresponse().read(), type=Receipt)
            assert receipt.stored and not receipt.refused, receipt
            self.sizes.append(len(body))


def watch_overview(hub: Daemon, times: list[float], done: threading.Event) -> None:
    while not done.wait(OVERVIEW_SECONDS):
        start = time.perf_counter()
        response = hub.request("GET", "/api/v1/overview", headers={"Accept-Encoding": "gzip"}, decode_content=False)
        times.append((time.perf_counter() - start) * 1000 if response.status == 200 else float("inf"))


def measure(count: int) -> float:
    names, label = [f"node-{number:04}" for number in range(count)], f"{count:,} nodes"
    with tempfile.TemporaryDirectory() as folder:
        stored = fill_history(Path(folder) / "data", names)
        with Daemon("hub", Path(folder)) as hub:
            fleet, times, done = Fleet(hub, names), [], threading.Event()
            first = int(time.time()) // PUSH_SECONDS * PUSH_SECONDS
            starts = range(first, first + (WARM_UP_ROUNDS + ROUNDS) * PUSH_SECONDS, PUSH_SECONDS)
            for start in starts[:WARM_UP_ROUNDS]:
                fleet.push_round(start)
            threading.Thread(target=watch_overview, args=(hub, times, done), daemon=True).start()
            began, before, peak = time.monotonic(), cpu_seconds(hub.process.pid), 0.0
            for start in starts[WARM_UP_ROUNDS:]:
                fleet.push_round(start)
                peak = max(peak, memory_mib(hub.process.pid, "Rss"))
            cpu = (cpu_seconds(hub.process.pid) - before) / (time.monotonic() - began) * 100
            done.set()
            show(f"{label}: the last push was late by", max(time.time() - starts[-1] - 2 * PUSH_SECONDS, 0), "s", 1)
            assert hub.metric("gpuwatch_cluster_nodes", state="up") == [count]
            assert hub.json("/api/v1/alerts", state="all", kind="node_down")["alerts"] == []
            began = time.perf_counter()
            assert hub.json("/api/v1/usage", since="24h")["rows"]
            show(f"{label}: a day's usage by user", (time.perf_counter() - began) * 1000, "ms")
    is_target = count == 1000
    show(f"{label}: CPU", cpu, "% of a core", 60 if is_target else None)
    show(f"{label}: peak RSS", peak, "MiB", 500 if is_target else None)
    show(f"{label}: overview, median", statistics.median(times), "ms")
    show(f"{label}: overview, p95", statistics.quantiles(times, n=20)[-1], "ms", 200 if is_target else None)
    show(f"{label}: a batch", statistics.mean(fleet.sizes) / 1000, "kB")
    show(f"{label}: disk for the first day", stored / 1e9, "GB")
    return cpu


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    counts = sorted(map(int, sys.argv[1:])) or [100, 1000]
    costs = list(map(measure, counts))
    growth = counts[-1] / counts[0]
    show(f"CPU for {growth:g} times the nodes", costs[-1] / costs[0], "x", growth)
    sys.exit(1 if misses else 0)
