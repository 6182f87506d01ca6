"""Adds each rollup's usage to the hourly and daily tables, exactly once."""

import math
from collections import Counter
from functools import cache

import msgspec

from gpuwatch.model.history import GpuRollup, Rollup, UserJob
from gpuwatch.model.job import Job
from gpuwatch.store.database import Connection
from gpuwatch.store.tiers import floor_to

HOUR, DAY = 3600, 86400
# The peak of GPUs held is the highest mean over this long. Nodes report at different moments, so it needs a window.
PEAK_SECONDS = 300
DAILY_USAGE_BY_USER_JOB = f"usage_{DAY} u indexed by usage_{DAY}_by_tenant"
# The cache of row ids is cleared when it outgrows this, which drops those of ended jobs. A node has some 20 GPUs and
# jobs in use, and a busy one hundreds.
_MAX_CACHED_IDS = 1000
_MAX_CACHED_IDS_PER_NODE = 50

# One statement for many rows costs less than one for each. This many stay within the 999 values that old SQLite binds.
_MAX_ROWS_PER_STATEMENT = 64
_ADD_USAGE = """
insert into usage_{span} values {rows} on conflict (start, node, gpu, tenant)
do update set
    held = held + excluded.held, used = used + excluded.used, idle = idle + excluded.idle,
    stalled = stalled + excluded.stalled, stray = stray + excluded.stray, unknown = unknown + excluded.unknown,
    busy = busy + excluded.busy, joules = joules + excluded.joules,
    peak_memory_mib = nullif(max(coalesce(peak_memory_mib, -1), coalesce(excluded.peak_memory_mib, -1)), -1),
    first_seen = min(first_seen, excluded.first_seen), last_seen = max(last_seen, excluded.last_seen)
"""


class UsageWriter:
    """Use it only inside a transaction. It caches row ids, so call `clear_cache` after a rollback or a deletion."""

    def __init__(self) -> None:
        self._ids: dict[object, int] = {}
        self._nodes: set[str] = set()

    def clear_cache(self) -> None:
        self._ids.clear()

    def node_id(self, db: Connection, name: str) -> int:
        self._nodes.add(name)
        if len(self._ids) > _MAX_CACHED_IDS + _MAX_CACHED_IDS_PER_NODE * len(self._nodes):
            self.clear_cache()
        if name not in self._ids:
            db.conn.execute("insert or ignore into nodes (name) values (?)", (name,))
            (self._ids[name],) = db.conn.execute("select id from nodes where name = ?", (name,)).fetchone()
        return self._ids[name]

    def add(self, db: Connection, node: int, rollup: Rollup) -> bool:
        """False if the rollup had been counted before."""
        if not _mark_received(db, node, rollup):
            return False
        gpus = [self._gpu_id(db, node, gpu) for gpu in rollup.gpus]
        seen = int(rollup.start), int(rollup.end)
        observed, joules = sum(gpu.milliseconds for gpu in rollup.gpus), sum(gpu.joules for gpu in rollup.gpus)
        # The first row is the node's own, with the time observed and all the energy drawn.
        rows: list[tuple[int | None, ...]] = [(node, 0, 0, observed, 0, 0, 0, 0, 0, 0, joules, None, *seen)]
        for row in rollup.usage:
            user_job = self._user_job_id(db, rollup.user_jobs[row.user_job])
            times = row.held, row.used, row.idle, row.stalled, row.stray, row.unknown, row.busy
            rows.append((node, gpus[row.gpu], user_job, *times, row.joules, row.peak_memory_mib, *seen))
        for span in (HOUR, DAY):
            _add_usage(db, span, floor_to(rollup.middle, span), rows)
        _add_held(db, rollup)
        return True

    def _gpu_id(self, db: Connection, node: int, gpu: GpuRollup) -> int:
        key = node, gpu.uuid, gpu.index, gpu.memory_total_mib, gpu.name
        if key not in self._ids:
            db.conn.execute(
                "insert into gpus (node, uuid, position, memory_total_mib) values (?, ?, ?, ?)"
                " on conflict (node, uuid) do update set position = excluded.position,"
                " memory_total_mib = coalesce(excluded.memory_total_mib, memory_total_mib)",
                key[:4],
            )
            (self._ids[key],) = db.conn.execute("select id from gpus where node = ? and uuid = ?", key[:2]).fetchone()
            if gpu.name:
                db.conn.execute("insert or replace into gpu_models values (?, ?)", (self._ids[key], gpu.name))
        return self._ids[key]

    def _user_job_id(self, db: Connection, user_job: UserJob) -> int:
        if user_job not in self._ids:
            job = user_job.job
            key = job.id if job else "", job.kind if job else "", user_job.user or ""
            db.conn.execute("insert or ignore into tenants (job_id, job_kind, user) values (?, ?, ?)", key)
            find = "select id, job from tenants where job_id = ? and job_kind = ? and user = ?"
            self._ids[user_job], known = db.conn.execute(find, key).fetchone()
            if job:
                # The scheduler may name a job and its account only some samples after its first process.
                fields = (msgspec.json.decode(known) if known else {}) | msgspec.to_builtins(job)
                job = msgspec.convert(fields, Job)
                db.conn.execute(
                    "update tenants set account = ?, array_id = ?, job_group = ?, job = ? where id = ?",
                    (job.payer, job.array_id, job.group, msgspec.json.encode(job).decode(), self._ids[user_job]),
                )
        return self._ids[user_job]


def _add_usage(db: Connection, span: int, start: int, rows: list[tuple[int | None, ...]]) -> None:
    for first in range(0, len(rows), _MAX_ROWS_PER_STATEMENT):
        part = rows[first : first + _MAX_ROWS_PER_STATEMENT]
        db.conn.execute(_usage_statement(span, len(part)), [value for row in part for value in (start, *row)])


@cache
def _usage_statement(span: int, rows: int) -> str:
    return _ADD_USAGE.format(span=span, rows=", ".join(["(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"] * rows))


def _add_held(db: Connection, rollup: Rollup) -> None:
    """A rollup that spans windows is divided among them, or a window could show more GPUs than there are."""
    held: Counter[str] = Counter()
    for row in rollup.usage:
        held[rollup.gpus[row.gpu].name or ""] += row.held
    length = rollup.end - rollup.start
    rows = [
        (start, model, round(total * (min(rollup.end, start + PEAK_SECONDS) - max(rollup.start, start)) / length))
        for start in range(floor_to(rollup.start, PEAK_SECONDS), math.ceil(rollup.end), PEAK_SECONDS)
        for model, total in held.items()
        if length
    ]
    db.conn.executemany(
        f"insert into held_{PEAK_SECONDS} values (?, ?, ?)"
        " on conflict (start, model) do update set held = held + excluded.held",
        rows,
    )


def _mark_received(db: Connection, node: int, rollup: Rollup) -> bool:
    """Records the rollup's period as received. Returns False if it overlaps a period that its run has sent before.

    Adjacent periods are joined, so the table keeps about one row for each run.
    """
    run = node, rollup.run
    before = db.conn.execute(
        "select start, stop from received where node = ? and run = ? and start <= ? order by start desc limit 1",
        (*run, rollup.start),
    ).fetchone()
    after = db.conn.execute(
        "select start, stop from received where node = ? and run = ? and start > ? order by start limit 1",
        (*run, rollup.start),
    ).fetchone()
    before_start, before_stop = before or (-math.inf, -math.inf)
    after_start, after_stop = after or (math.inf, math.inf)
    # The second test catches the repeat of a rollup of no length, such as a run's first.
    if rollup.start < before_stop or rollup.end == before_stop or after_start < rollup.end:
        return False
    start = before_start if before_stop == rollup.start else rollup.start
    stop = rollup.end
    if after_start == rollup.end:
        db.conn.execute("delete from received where node = ? and run = ? and start = ?", (*run, after_start))
        stop = after_stop
    db.conn.execute(
        "insert into received values (?, ?, ?, ?) on conflict (node, run, start) do update set stop = excluded.stop",
        (*run, start, stop),
    )
    return True
