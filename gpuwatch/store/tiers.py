"""Rollups at four resolutions.

Rows are only ever added. A row is `pending` until it has been merged into the next tier, so a tier and the pending
rows of the finer ones always hold everything exactly once: a late rollup needs no repair, and shows at once.
Rows are indexed by time before node, so that a thousand nodes write to the same few pages.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from gpuwatch.model.history import Rollup
from gpuwatch.store.database import Connection
from gpuwatch.store.merging import merge, without_unused_user_jobs


class Tier(NamedTuple):
    seconds: int
    kept_for: float  # at most; retention and the size cap may end it sooner

    @property
    def table(self) -> str:
        return f"samples_{self.seconds}"


TIERS = (Tier(10, 2 * 86400), Tier(60, 14 * 86400), Tier(600, 90 * 86400), Tier(3600, float("inf")))
# A rollup may reach this far outside its bucket: it is filed by its middle, and samples can be 5 minutes apart.
_MAX_OVERHANG_SECONDS = 300
# A transaction that merges this many rows takes some tens of milliseconds, and writers wait for it.
_ROWS_PER_MERGE = 200
# Many short processes can put far more rows than this in one bucket. Merging in stages bounds the memory that takes.
_MAX_UNMERGED_PROCESSES = 400

# SQL for a list of any length, which is bound as JSON.
EACH = "(select value from json_each(?))"

_decoder = msgspec.msgpack.Decoder(Rollup)


def pack(rollup: Rollup) -> bytes:
    """The node has its own column, and usage its own tables."""
    if len(rollup.user_jobs) > len(rollup.processes):  # the others are referred to only by usage, which is dropped
        rollup = without_unused_user_jobs(rollup)
    return zlib.compress(msgspec.msgpack.encode(msgspec.structs.replace(rollup, node="", run=0, usage=())), 1)


def unpack(rows: Iterable[bytes]) -> list[Rollup]:
    """Skips a row that the disk has damaged, which SQLite does not notice."""
    rollups = []
    for data in rows:
        try:
            rollups.append(_decoder.decode(zlib.decompress(data)))
        except (zlib.error, msgspec.DecodeError, TypeError):
            continue
    return rollups


def insert(db: Connection, tier: Tier, node: int, moment: float, data: bytes) -> None:
    db.conn.execute(
        f"insert into {tier.table} (bucket, node, pending, data) values (?, ?, ?, ?)",
        (floor_to(moment, tier.seconds), node, tier != TIERS[-1], data),
    )


def floor_to(moment: float, seconds: int) -> int:
    return int(moment // seconds * seconds)


def roll_up(db: Connection, fine: Tier, coarse: Tier, before: float) -> bool:
    """Merges a batch of the pending rows whose coarse bucket ended by `before`. False once there are none."""
    waiting = f"from {fine.table} indexed by {fine.table}_pending where pending"
    (oldest,) = db.conn.execute(f"select min(bucket) {waiting}").fetchone()
    if oldest is None or (start := floor_to(oldest, coarse.seconds)) + coarse.seconds > before:
        return False
    buckets = range(start, start + coarse.seconds, fine.seconds)
    first_nodes = f"select distinct node {waiting} and bucket = ? limit {_ROWS_PER_MERGE // len(buckets)}"
    nodes = [node for (node,) in db.conn.execute(first_nodes, (oldest,))]
    rows = db.conn.execute(
        f"select id, node, data {waiting} and bucket in {EACH} and node in {EACH} limit {_ROWS_PER_MERGE * 10}",
        (json.dumps(list(buckets)), json.dumps(nodes)),
    ).fetchall()
    by_node = defaultdict(list)
    for _, node, data in rows:
        by_node[node].append(data)
    for node, packed in by_node.items():
        if merged := _merge_packed(packed):
            insert(db, coarse, node, start, pack(merged))
    db.conn.executemany(f"update {fine.table} set pending = 0 where id = ?", [row[:1] for row in rows])
    return True


def _merge_packed(rows: Iterable[bytes]) -> Rollup | None:
    held: list[Rollup] = []
    for data in rows:
        held += unpack([data])
        if sum(len(rollup.processes) for rollup in held) > _MAX_UNMERGED_PROCESSES:
            held = [merge(held)]
    return merge(held) if held else None


def covering(since: float, marks: Mapping[str, float]) -> list[Tier]:
    """The tiers that still hold everything from `since` on, finest first."""
    return [tier for tier in TIERS if marks.get(tier.table, 0) <= since or tier == TIERS[-1]]


def read(db: Connection, tier: Tier, node: int, since: float, until: float) -> list[bytes]:
    buckets = list(
        range(floor_to(since - _MAX_OVERHANG_SECONDS, tier.seconds), int(until + _MAX_OVERHANG_SECONDS), tier.seconds)
    )
    own = f"select data from {tier.table} indexed by {tier.table}_by_time where bucket in {EACH} and node = ?"
    rows = db.conn.execute(own, (json.dumps(buckets), node)).fetchall()
    for finer in TIERS[: TIERS.index(tier)]:
        waiting = f"from {finer.table} indexed by {finer.table}_pending where pending"
        # Hops from one pending bucket to the next, where a range would pass over every other node's rows.
        rows += db.conn.execute(
            f"with recursive hops(at) as (select min(bucket) {waiting} and bucket >= ?1"
            f" union all select (select min(bucket) {waiting} and bucket > at) from hops where at < ?2)"
            f" select data {waiting} and bucket in (select at from hops where at <= ?2) and node = ?3",
            (since - _MAX_OVERHANG_SECONDS - finer.seconds, until + _MAX_OVERHANG_SECONDS, node),
        ).fetchall()
    return [data for (data,) in rows]
