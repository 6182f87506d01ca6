"""Gives a data folder the usage of 1,000,000 jobs on 1,000 nodes in a year.

python -m benchmarks.year_of_jobs DIR
"""

import json
import random
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from pathlib import Path

from benchmarks.history_fill import GPUS, fill_history
from gpuwatch.store.database import Connection
from gpuwatch.store.usage_tables import DAY, HOUR, PEAK_SECONDS

NODES = [f"node-{number:04}" for number in range(1000)]
MODELS = ("NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB", "NVIDIA L40S")
JOBS, USERS, DAYS = 1_000_000, 500, 365
NODES_WITH_CHARTS = 16
# Each node runs jobs of 1, 1, 2 and 4 GPUs side by side. These are the positions of their first and last GPUs.
GPU_RANGES = ((0, 0), (1, 1), (2, 3), (4, 7))
DAYS_OF_HOURLY_ROWS = 2


def _jobs(since: int, until: int) -> Iterator[tuple[int, ...]]:
    """Every GPU is always held. Most jobs are short, and a few last for weeks."""
    noise = random.Random(1)
    for node in range(1, len(NODES) + 1):
        for gpus in GPU_RANGES:
            lengths = [noise.lognormvariate(0, 1.2) for _ in range(JOBS // len(NODES) // len(GPU_RANGES))]
            scale, moments = (until - since - len(lengths)) / sum(lengths), [since]
            for length in lengths:
                moments.append(moments[-1] + 1 + int(length * scale))
            for first, last in pairwise(moments):
                yield first, last, node, *gpus, noise.randrange(USERS), noise.randrange(1000)


def _add_usage(db: Connection, span: int, since: int, until: int) -> None:
    db.execute(
        f"""insert or ignore into usage_{span}
        select start, node, gpu, id, held, held * use / 1000, held * (1000 - use) / 2000, held * (id % 7) / 100,
            held * (id % 97 = 0) / 10, held * (id % 3) / 100, held * use / 1100, held * (100 + use / 2) / 1000,
            20000 + use, first_seen, last_seen
        from (
            select *, (last_seen - first_seen) * 1000 held from (
                select j.id, j.node, use, g.id gpu, n * {span} start, max(first, n * {span}) first_seen,
                    min(last, (n + 1) * {span}) last_seen
                from jobs j cross join numbers on n between max(first, ?1) / {span} and (last - 1) / {span}
                cross join gpus g on g.node = j.node and position between low and high where last > ?1
            )
        ) order by 1, 2, 3, 4""",
        (since,),
    )
    db.execute(
        f"""insert or replace into usage_{span}
        select n * {span}, id, 0, 0, min({span}, ?2 - n * {span}) * {GPUS * 1000}, 0, 0, 0, 0, 0, 0,
            min({span}, ?2 - n * {span}) * {GPUS * 400}, null, n * {span}, min(?2, (n + 1) * {span})
        from numbers cross join nodes where n between ?1 / {span} and ?2 / {span}""",
        (since, until),
    )


def fill_year(data_dir: Path) -> None:
    """The file has none of the summaries and indexes that release 0.1.0 lacks, so a hub opens it as an upgrade."""
    until = int(time.time())
    since = (until // DAY - DAYS + 1) * DAY
    fill_history(data_dir, NODES[:NODES_WITH_CHARTS])
    with closing(Connection(data_dir / "history.db")) as db:
        db.executescript("pragma journal_mode = off; pragma synchronous = off; pragma cache_size = -500000;")
        for (trigger,) in db.execute("select name from sqlite_master where type = 'trigger'").fetchall():
            db.execute(f"drop trigger {trigger}")
        db.executescript(
            "drop table if exists job_totals; drop table if exists node_totals; drop table if exists unsummed_jobs;"
            f"drop index if exists tenants_by_user; drop index if exists usage_{DAY}_of_nodes;"
        )
        with db.atomic():
            db.conn.executemany("insert or ignore into nodes (name) values (?)", [(name,) for name in NODES])
            db.conn.executemany(
                "insert into gpus (node, uuid, position, memory_total_mib) values (?, ?, ?, 81559)",
                [(n + 1, f"GPU-{n}-{at}", at) for n in range(NODES_WITH_CHARTS, len(NODES)) for at in range(GPUS)],
            )
            db.execute(
                "insert into gpu_models select id, json_extract(?, '$[' || (node % 3) || ']') from gpus",
                (json.dumps(MODELS),),
            )
            db.execute("insert into received select id, 0, ?, ? from nodes", (since, until))
            db.execute("create temp table numbers (n integer primary key)")
            for span in (DAY, HOUR):
                db.conn.executemany("insert into numbers values (?)", zip(range(since // span, until // span + 1)))
            db.execute("create temp table jobs (id integer primary key, first, last, node, low, high, user, use)")
            first_id = 1_000_000
            rows = ((number, *job) for number, job in enumerate(sorted(_jobs(since, until)), first_id))
            db.conn.executemany("insert into jobs values (?, ?, ?, ?, ?, ?, ?, ?)", rows)
            db.execute(
                "insert into tenants (id, job_id, job_kind, user, account, job)"
                " select id, id, 'slurm', 'owner' || user, 'lab' || (user % 40), json_object('kind', 'slurm',"
                " 'id', '' || id, 'name', 'train-' || use, 'account', 'lab' || (user % 40),"
                " 'partition', 'gpu' || (node % 3)) from jobs"
            )
            hours_since = (until // DAY - DAYS_OF_HOURLY_ROWS + 1) * DAY
            _add_usage(db, DAY, since, until)
            _add_usage(db, HOUR, hours_since, until)
            db.execute(f"insert or replace into marks values ('usage_{HOUR}', ?)", (hours_since,))
            held = len(NODES) * GPUS * PEAK_SECONDS * 1000 // len(MODELS)
            windows = [(start, model, held) for start in range(since, until, PEAK_SECONDS) for model in MODELS]
            db.conn.executemany(f"insert or replace into held_{PEAK_SECONDS} values (?, ?, ?)", windows)


if __name__ == "__main__":
    fill_year(Path(sys.argv[1]))
