"""A real hub with stored history, under nodes of 8 GPUs and 16 processes, on loopback.

python -m benchmarks.hub [NODES...]

Each node has its own connection and pushes every 10 s, each job spans 8 nodes, and one node in fifty has an alert. A
dashboard asks for the overview every 2 s, and Prometheus scrapes every 15 s. The default is 100, 1,000 and 2,500
nodes. Each takes 4 to 6 minutes, and up to 15 GB in the temporary folder.
"""

import gzip
import http.client
import random
import resource
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from benchmarks.history_fill import fill_history, noisy_reports, rollup_at, sample_rollups
from benchmarks.measuring import cpu_seconds, memory_mib, misses, show
from gpuwatch.collect.recordings import read_recording
from gpuwatch.config.settings import Settings
from gpuwatch.model.batch import INGEST_PATH, Batch, Receipt, Sender, SpoolRecord
from gpuwatch.model.history import Rollup
from gpuwatch.model.host_use import JobHostUse
from gpuwatch.model.job import Grant
from gpuwatch.model.network import Port
from gpuwatch.model.report import NodeReport
from gpuwatch.pipeline.node import Pipeline
from gpuwatch.store.host_rollups import host_row, merge_host
from gpuwatch.store.usage_tables import DAY, HOUR
from gpuwatch.text import GIB
from tests.support.daemons import Daemon
from tests.support.system import RECORDINGS

PUSH_SECONDS, OVERVIEW_SECONDS, SCRAPE_SECONDS = 10, 2, 15
NODES_PER_JOB = 8
SENDERS = 50  # threads, so that one slow answer holds up few other agents
TARGET_NODES = 1000  # the targets for CPU, memory and the overview are for this many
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


def host_use(job_id: str, noise: random.Random) -> JobHostUse:
    return JobHostUse(
        job_id=job_id,
        cpus_used=noise.uniform(2, 8),
        cpus_granted=12,
        busiest_process_cpu=noise.uniform(80, 100),
        io_wait=noise.uniform(0, 5),
        io_pressure=noise.uniform(0, 5),
        cpu_pressure=noise.uniform(0, 5),
        ram_used=noise.randrange(20 * GIB, 60 * GIB),
        ram_limit=120 * GIB,
    )


def report_of(template: NodeReport, name: str, number: int) -> NodeReport:
    """The template with the node's own cards, jobs, use of the host and network ports."""
    uuids = {gpu.uuid: f"{gpu.uuid[:-5]}{number:05}" for gpu in template.gpus}
    processes = tuple(
        replace(
            process,
            job=replace(process.job, id=f"{number // NODES_PER_JOB}{process.job.id}"),
            grant=process.grant and replace(process.grant, gpu_uuids=(uuids[process.grant.gpu_uuids[0]],)),
            rank=number % NODES_PER_JOB,
            cpu_percent=100,
            resident_bytes=20 * GIB,
        )
        for process in template.processes
    )
    noise = random.Random(number)
    return replace(
        template,
        node=name,
        gpus=tuple(replace(gpu, uuid=uuids[gpu.uuid]) for gpu in template.gpus),
        processes=processes,
        host_use=tuple(host_use(job_id, noise) for job_id in sorted({process.job.id for process in processes})),
        ports=tuple(
            Port(device=f"mlx5_{n}", up=True, gigabits_per_second=400, times_down=0, errors=0) for n in range(8)
        ),
    )


def full_rollups() -> list[Rollup]:
    """With each job's use of the host."""
    noise = random.Random(1)

    def with_hosts(rollup: Rollup) -> Rollup:
        parts = ([host_row(host_use("", noise), 5) for _ in range(2)] for _ in rollup.user_jobs)
        return replace(rollup, hosts=tuple(merge_host(place, rows) for place, rows in enumerate(parts)))

    return list(map(with_hosts, sample_rollups(16)))


class Fleet:
    def __init__(self, hub: Daemon, names: list[str]) -> None:
        self._names = names
        self._connections = [http.client.HTTPConnection("127.0.0.1", hub.port, timeout=60) for _ in names]
        self._headers = {"Authorization": f"Bearer {hub.ingest_token}"}
        template, self._rollups = full_report(), full_rollups()
        self._reports = [report_of(template, name, number) for number, name in enumerate(names)]
        snapshots = list(read_recording(RECORDINGS / "placement/darknet.jsonl.gz")[1])[:20]
        *_, step = map(Pipeline("template", Settings()).step, snapshots)
        self._alerts = {name: (replace(step.firing[0], node=name, nodes=(name,), id=name),) for name in names[::50]}
        self._senders = ThreadPoolExecutor(SENDERS)
        self.sizes: list[int] = []
        self.delays: list[float] = []  # from when each push was due until it was answered
        self.failures = 0  # pushes that were refused or not stored

    def push_round(self, start: int) -> None:
        """Spread evenly over the interval that follows the rollup that begins at `start`."""
        list(self._senders.map(partial(self._push, start), range(len(self._names))))

    def _push(self, start: int, place: int) -> None:
        name, connection = self._names[place], self._connections[place]
        due = start + PUSH_SECONDS * (1 + place / len(self._names))
        time.sleep(max(due - time.time(), 0))
        spool_record = msgspec.msgpack.encode(SpoolRecord(rollups=(rollup_at(self._rollups, name, start),)))
        batch = Batch(
            sender=Sender(node=name, agent_id=name, version=""),
            sent_at=time.time(),
            report=replace(self._reports[place], time=time.time()),
            firing=self._alerts.get(name, ()),
            spool_records=(msgspec.Raw(spool_record),),
        )
        body = gzip.compress(msgspec.msgpack.encode(batch), 3)
        try:
            connection.request("POST", INGEST_PATH, body, self._headers)
            response = connection.getresponse()
            answer = response.read()
            receipt = msgspec.json.decode(answer, type=Receipt) if response.status == 200 else None
        except (OSError, http.client.HTTPException):
            connection.close()  # the next push opens it again
            receipt = None
        if not receipt or not receipt.stored or receipt.refused:
            self.failures += 1
        self.sizes.append(len(body))
        self.delays.append(time.time() - due)


def scrape(hub: Daemon, done: threading.Event) -> None:
    while not done.wait(SCRAPE_SECONDS):
        hub.request("GET", "/metrics")


def watch_overview(hub: Daemon, times: list[float], done: threading.Event) -> None:
    while not done.wait(OVERVIEW_SECONDS):
        start = time.perf_counter()
        response = hub.request("GET", "/api/v1/overview", headers={"Accept-Encoding": "gzip"}, decode_content=False)
        times.append((time.perf_counter() - start) * 1000 if response.status == 200 else float("inf"))


def measure(count: int) -> float:
    names, label = [f"node-{number:04}" for number in range(count)], f"{count:,} nodes"
    with tempfile.TemporaryDirectory() as folder:
        seconds = DAY if count <= TARGET_NODES else HOUR  # a day of 2,500 nodes would take 32 GB
        stored = fill_history(Path(folder) / "data", names, seconds=seconds)
        with Daemon("hub", Path(folder)) as hub:
            fleet, times, done = Fleet(hub, names), [], threading.Event()
            first = int(time.time()) // PUSH_SECONDS * PUSH_SECONDS
            starts = range(first, first + (WARM_UP_ROUNDS + ROUNDS) * PUSH_SECONDS, PUSH_SECONDS)
            for start in starts[:WARM_UP_ROUNDS]:
                fleet.push_round(start)
            threading.Thread(target=watch_overview, args=(hub, times, done), daemon=True).start()
            threading.Thread(target=scrape, args=(hub, done), daemon=True).start()
            began, before, peak = time.monotonic(), cpu_seconds(hub.process.pid), 0.0
            for start in starts[WARM_UP_ROUNDS:]:
                fleet.push_round(start)
                peak = max(peak, memory_mib(hub.process.pid, "Rss"))
            cpu = (cpu_seconds(hub.process.pid) - before) / (time.monotonic() - began) * 100
            done.set()
            (up,) = hub.metric("gpuwatch_cluster_nodes", state="up")
            false_alarms = hub.json("/api/v1/alerts", state="all", kind="node_down", limit=1000)["alerts"]
            began = time.perf_counter()
            assert hub.json("/api/v1/usage", since="24h")["rows"]
            show(f"{label}: a day's usage by user", (time.perf_counter() - began) * 1000, "ms")
    is_target = count == TARGET_NODES
    show(f"{label}: CPU", cpu, "% of a core", 35 if is_target else None)
    show(f"{label}: false node_down", len(false_alarms), "alerts", 0)
    show(f"{label}: not up at the end", count - up, "nodes", 0)
    show(f"{label}: refused or not stored", fleet.failures, "pushes", 0)
    show(f"{label}: the longest delay of a push", max(fleet.delays), "s", PUSH_SECONDS)
    show(f"{label}: peak RSS", peak, "MiB", 500 if is_target else None)
    show(f"{label}: overview, median", statistics.median(times), "ms")
    show(f"{label}: overview, p95", statistics.quantiles(times, n=20)[-1], "ms", 200 if is_target else None)
    show(f"{label}: a batch", statistics.mean(fleet.sizes) / 1000, "kB")
    show(f"{label}: disk for the first {seconds // HOUR} h", stored / 1e9, "GB")
    return cpu


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    counts = sorted(map(int, sys.argv[1:])) or [100, TARGET_NODES, 2500]
    costs = list(map(measure, counts))
    growth = counts[-1] / counts[0]
    show(f"CPU for {growth:g} times the nodes", costs[-1] / costs[0], "x", growth)
    sys.exit(1 if misses else 0)
