"""Busy made-up nodes, and a quick way to give a data folder their history.

python -m benchmarks.history_fill DIR NODES
"""

import random
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from gpuwatch.config.settings import Settings
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.history import Rollup
from gpuwatch.model.job import Job
from gpuwatch.model.report import NodeReport, ProcessReport
from gpuwatch.rollups import RollupBuilder
from gpuwatch.store.database import Connection
from gpuwatch.store.history import open_history
from gpuwatch.store.tiers import TIERS
from gpuwatch.store.usage_tables import DAY, HOUR
from gpuwatch.text import MIB

GPUS = 8
JOB_SECONDS = 4 * HOUR


def noisy_reports(processes: int, samples: int, interval: float = 2) -> Iterator[NodeReport]:
    """Every reading changes at every sample, which is the worst case for compression. Each GPU has its own job."""
    noise = random.Random(1)
    uuids = [f"GPU-{uuid.UUID(int=noise.getrandbits(128))}" for _ in range(GPUS)]
    jobs = [Job(kind="slurm", id=str(gpu), name=f"finetune-{gpu}", account=f"lab{gpu % 3}") for gpu in range(GPUS)]
    pids = range(410_000, 410_000 + processes)
    running = tuple(
        ProcessReport(pid=pid, name="train.py", user=f"user{pid % GPUS}", job=jobs[pid % GPUS]) for pid in pids
    )

    def gpu(index: int) -> Gpu:
        allocations = tuple(
            Allocation(pid=pid, memory_used=noise.randrange(5000, 19000) * MIB, sm_utilization=noise.uniform(1, 25))
            for pid in pids[index::GPUS]
        )
        return Gpu(
            index=index,
            uuid=uuids[index],
            memory_total=81559 * MIB,
            memory_used=sum(allocation.memory_used or 0 for allocation in allocations),
            utilization=noise.uniform(30, 100),
            sm_activity=noise.uniform(20, 90),
            tensor_activity=noise.uniform(0, 60),
            power_watts=noise.uniform(200, 700),
            power_limit_watts=700,
            temperature_celsius=noise.uniform(50, 80),
            sm_clock_mhz=noise.uniform(1400, 1980),
            clock_event_reasons=noise.choice([0, 4]),
            allocations=allocations,
        )

    for sample in range(1, samples + 1):
        gpus = tuple(map(gpu, range(GPUS)))
        yield NodeReport(
            node="node", time=sample * interval, elapsed=interval, version="", gpus=gpus, processes=running
        )


def sample_rollups(processes: int, seconds: int = 10) -> list[Rollup]:
    builder = RollupBuilder(seconds)
    return list(filter(None, (builder.add(report, []) for report in noisy_reports(processes, 101 * 5, seconds / 5))))


def rollup_at(samples: Sequence[Rollup], node: str, start: int) -> Rollup:
    """One of `samples`, moved to a node and a time. Its jobs are replaced by new ones every four hours."""
    length = round(samples[0].end - samples[0].start)
    rollup = samples[start // length % len(samples)]
    user_jobs = tuple(
        replace(
            user_job, job=user_job.job and replace(user_job.job, id=f"{start // JOB_SECONDS}{user_job.job.id}-{node}")
        )
        for user_job in rollup.user_jobs
    )
    return replace(rollup, node=node, run=1, start=start, end=start + length, user_jobs=user_jobs)


def fill_history(data_dir: Path, nodes: Sequence[str], now: float | None = None, seconds: int = DAY) -> int:
    """Stores a day for nodes of 8 GPUs and 16 processes in a new history.db, and returns its size in bytes.

    The first node's day is stored for real, and its rows are copied for the others. Every node has its own jobs in
    usage reports, but all charts show the first node's GPUs and jobs.
    """
    end = int(now or time.time()) // 10 * 10
    samples = sample_rollups(processes=16)
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    with closing(open_history(Settings(), data_dir, lambda: end)) as history:
        history.add([rollup_at(samples, nodes[0], start) for start in range(end - seconds, end, 10)])
        history.maintain()
    with closing(Connection(data_dir / "history.db")) as db:
        # With a log, every byte would be written twice.
        db.executescript("pragma journal_mode = off; pragma synchronous = off;")
        with db.atomic():
            _copy_first_node(db, nodes)
    return (data_dir / "history.db").stat().st_size


def _copy_first_node(db: Connection, nodes: Sequence[str]) -> None:
    db.conn.executemany("insert into nodes (name) values (?)", [(name,) for name in nodes[1:]])
    per_node = db["tenants"].count
    others = "cross join nodes n where n.id > 1"
    db.execute(f"insert into received select n.id, run, start, stop from received {others}")
    db.execute(
        f"insert into gpus select g.id + {GPUS} * (n.id - 1), n.id, uuid, position, memory_total_mib"
        f" from gpus g {others}"
    )
    db.execute(
        f"insert into tenants select t.id + {per_node} * (n.id - 1), replace(job_id, ?1, n.name), job_kind, user,"
        f" account, array_id, job_group, replace(job, '-' || ?1, '-' || n.name) from tenants t {others}",
        (nodes[0],),
    )
    for span in (HOUR, DAY):
        values = ", ".join(column.name for column in db.table(f"usage_{span}").columns[4:])
        db.execute(
            f"insert into usage_{span} select start, n.id, gpu + (gpu > 0) * {GPUS} * (n.id - 1),"
            f" tenant + (tenant > 0) * {per_node} * (n.id - 1), {values} from usage_{span} {others} order by 1, 2, 3, 4"
        )
    for tier in TIERS:
        # A row at a time, in order of time, which is how a hub's own rows lie on the disk.
        for row in db.execute(f"select bucket, pending, data from {tier.table} order by bucket").fetchall():
            db.execute(
                f"insert into {tier.table} (bucket, pending, data, node) select ?, ?, ?, id from nodes where id > 1",
                row,
            )


if __name__ == "__main__":
    count = int(sys.argv[2])
    size = fill_history(Path(sys.argv[1]), [f"node-{number:04}" for number in range(count)])
    print(f"{size / 1e6:,.0f} MB, or {size / 1e6 / count:.1f} MB a node-day")
