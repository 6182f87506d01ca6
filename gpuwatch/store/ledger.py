"""Counts each rollup's usage, once."""

import msgspec

from gpuwatch.model.history import GpuRollup, Rollup, Tenant
from gpuwatch.model.job import Job
from gpuwatch.store.database import Connection
from gpuwatch.store.tiers import floor_to

HOUR, DAY = 3600, 86400
# A node has some 20 GPUs and tenants in use, and a busy one hundreds. Those of ended jobs go when it is emptied.
_MAX_REMEMBERED, _MORE_FOR_EACH_NODE = 1000, 50

_COUNT = """
insert into usage_{} values (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) on conflict (start, node, gpu, tenant)
do update set
    held = held + excluded.held, used = used + excluded.used, idle = idle + excluded.idle,
    stalled = stalled + excluded.stalled, stray = stray + excluded.stray, unknown = unknown + excluded.unknown,
    busy = busy + excluded.busy, joules = joules + excluded.joules,
    peak_memory_mib = nullif(max(coalesce(peak_memory_mib, -1), coalesce(excluded.peak_memory_mib, -1)), -1),
    first_seen = min(first_seen, excluded.first_seen), last_seen = max(last_seen, excluded.last_seen)
"""


class Ledger:
    """Use it only inside a transaction. It remembers rows' ids, so `forget` must follow a rollback or a deletion."""

    def __init__(self) -> None:
        self._ids: dict[object, int] = {}
        self._nodes: set[str] = set()

    def forget(self) -> None:
        self._ids.clear()

    def node_id(self, db: Connection, name: str) -> int:
        self._nodes.add(name)
        if len(self._ids) > _MAX_REMEMBERED + _MORE_FOR_EACH_NODE * len(self._nodes):
            self.forget()
        if name not in self._ids:
            db.conn.execute("insert or ignore into nodes (name) values (?)", (name,))
            (self._ids[name],) = db.conn.execute("select id from nodes where name = ?", (name,)).fetchone()
        return self._ids[name]

    def count(self, db: Connection, node: int, piece: Rollup) -> bool:
        """False if the rollup had been counted before."""
        if not _note_receipt(db, node, piece):
            return False
        gpus = [self._gpu_id(db, node, gpu) for gpu in piece.gpus]
        seen = int(piece.start), int(piece.end)
        observed, joules = sum(gpu.milliseconds for gpu in piece.gpus), sum(gpu.joules for gpu in piece.gpus)
        rows: list[tuple[int | None, ...]] = [(node, 0, 0, observed, 0, 0, 0, 0, 0, 0, joules, None, *seen)]
        for row in piece.usage:
            tenant = self._tenant_id(db, piece.tenants[row.tenant])
            times = row.held, row.used, row.idle, row.stalled, row.stray, row.unknown, row.busy
            rows.append((node, gpus[row.gpu], tenant, *times, row.joules, row.peak_memory_mib, *seen))
        for span in (HOUR, DAY):
            start = (floor_to(piece.middle, span),)
            db.conn.executemany(_COUNT.format(span), [start + row for row in rows])
        return True

    def _gpu_id(self, db: Connection, node: int, gpu: GpuRollup) -> int:
        key = node, gpu.uuid, gpu.index, gpu.memory_total_mib
        if key not in self._ids:
            db.conn.execute(
                "insert into gpus (node, uuid, position, memory_total_mib) values (?, ?, ?, ?)"
                " on conflict (node, uuid) do update set position = excluded.position,"
                " memory_total_mib = coalesce(excluded.memory_total_mib, memory_total_mib)",
                key,
            )
            (self._ids[key],) = db.conn.execute("select id from gpus where node = ? and uuid = ?", key[:2]).fetchone()
        return self._ids[key]

    def _tenant_id(self, db: Connection, tenant: Tenant) -> int:
        if tenant not in self._ids:
            job = tenant.job
            key = job.id if job else "", job.kind if job else "", tenant.user or ""
            db.conn.execute("insert or ignore into tenants (job_id, job_kind, user) values (?, ?, ?)", key)
            find = "select id, job from tenants where job_id = ? and job_kind = ? and user = ?"
            self._ids[tenant], known = db.conn.execute(find, key).fetchone()
            if job:
                # The scheduler may name a job and its account only some samples after its first process.
                fields = (msgspec.json.decode(known) if known else {}) | msgspec.to_builtins(job)
                job = msgspec.convert(fields, Job)
                db.conn.execute(
                    "update tenants set account = ?, array_id = ?, job_group = ?, job = ? where id = ?",
                    (job.payer, job.array_id, job.group, msgspec.json.encode(job).decode(), self._ids[tenant]),
                )
        return self._ids[tenant]


def _note_receipt(db: Connection, node: int, piece: Rollup) -> bool:
    """Joins the rollup to its run's stretches, which keeps about one row a run. False if it overlaps one."""
    run = node, piece.run
    before = db.conn.execute(
        "select start, stop from received where node = ? and run = ? and start <= ? order by start desc limit 1",
        (*run, piece.start),
    ).fetchone()
    after = db.conn.execute(
        "select start, stop from received where node = ? and run = ? and start > ? order by start limit 1",
        (*run, piece.start),
    ).fetchone()
    if (before and (piece.start < before[1] or piece.end == before[1])) or (after and after[0] < piece.end):
        return False
    start, stop = before[0] if before and before[1] == piece.start else piece.start, piece.end
    if after and after[0] == piece.end:
        db.conn.execute("delete from received where node = ? and run = ? and start = ?", (*run, after[0]))
        stop = after[1]
    db.conn.execute(
        "insert into received values (?, ?, ?, ?) on conflict (node, run, start) do update set stop = excluded.stop",
        (*run, start, stop),
    )
    return True
