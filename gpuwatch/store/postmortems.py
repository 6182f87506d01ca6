"""Stored post-mortems and their recordings."""

import json
import math
from collections.abc import Sequence

import msgspec

from gpuwatch.config.daemon import is_node_name
from gpuwatch.errors import BadCursor
from gpuwatch.model.postmortem import PostMortem, PostMortemRecord
from gpuwatch.model.usage import PostMortemList
from gpuwatch.store.checks import MAX_FUTURE_SECONDS
from gpuwatch.store.database import Connection, decode_bodies
from gpuwatch.store.tiers import EACH

MAX_RECORDING_BYTES = 4 << 20
_MAX_JSON_BYTES = 256 << 10
_MAX_ID_LENGTH = 128
# A job in a crash loop must not push out every other node's post-mortems.
MAX_PER_NODE = 200
# When one rank fails, its peers on other nodes fail within the first time, or time out within the second: PyTorch waits
# up to 30 minutes for a collective.
_SAME_FAILURE_WITHIN_SECONDS, _TIMED_OUT_WITHIN_SECONDS = 120, 35 * 60
_MAX_PER_JOB_SEARCHED = 2000
_MAX_PER_USER_SEARCHED = 10_000  # Slurm's largest array by default has 1,001 tasks

_decoder = msgspec.json.Decoder(PostMortem)


def checked_text(postmortem: PostMortem, now: float) -> str:
    """Raises ValueError."""
    try:
        text = msgspec.json.encode(postmortem)
        _decoder.decode(text)
    except (msgspec.MsgspecError, TypeError, UnicodeError) as error:
        raise ValueError(f"malformed post-mortem: {error}") from None
    valid_id = 0 < len(postmortem.id) <= _MAX_ID_LENGTH and postmortem.id.isprintable() and "/" not in postmortem.id
    valid_time = 0 <= postmortem.time <= now + MAX_FUTURE_SECONDS
    valid_revision = 0 <= postmortem.revision < 1 << 31
    if not (
        valid_id and valid_time and valid_revision and is_node_name(postmortem.node) and len(text) <= _MAX_JSON_BYTES
    ):
        raise ValueError("malformed post-mortem: its id, node, time, revision or size is out of bounds")
    return text.decode()


def insert(db: Connection, record: PostMortemRecord, text: str) -> None:
    """An oversized recording is dropped, and the account of what happened is kept."""
    postmortem, victim = record.postmortem, record.postmortem.victim
    recording = record.recording if len(record.recording) <= MAX_RECORDING_BYTES else b""
    db.execute(
        "delete from postmortems where id = ? and node = ? and ifnull(json_extract(postmortem, '$.revision'), 0) < ?",
        (postmortem.id, postmortem.node, postmortem.revision),
    )
    db.execute(
        "insert or ignore into postmortems values (?, ?, ?, ?, ?, ?, ?, ?)",
        (
            postmortem.id,
            postmortem.time,
            postmortem.node,
            postmortem.gpu_uuid,
            victim.user,
            victim.job and victim.job.id,
            text,
            recording,
        ),
    )
    # The oldest of the user who has the most goes first, so that one user's crash loop costs nobody else's.
    db.execute(
        "delete from postmortems where id in (select id from postmortems where node = ?"
        " order by row_number() over (partition by user order by time desc), time desc limit -1 offset ?)",
        (postmortem.node, MAX_PER_NODE),
    )


def search(
    db: Connection,
    *,
    node: str | None = None,
    gpu_uuid: str | None = None,
    user: str | None = None,
    job_ids: Sequence[str] | None = None,
    alert_id: str | None = None,
    limit: int = 100,
    cursor: str | None = None,
) -> PostMortemList:
    filters = {
        "node = ?": node,
        "gpu_uuid = ?": gpu_uuid,
        "user = ?": user,
        f"job_id in {EACH}": None if job_ids is None else json.dumps(job_ids),
        "? in (select value from json_each(postmortem, '$.alert_ids'))": alert_id,
    }
    given = {condition: value for condition, value in filters.items() if value is not None}
    rows = db.execute(
        f"select postmortem, time, id from postmortems where {' and '.join([*given, '(time, id) < (?, ?)'])}"
        " order by time desc, id desc limit ?",
        (*given.values(), *_position(cursor), limit + 1),
    ).fetchall()
    page = list(decode_bodies("history.db", PostMortem, (text for text, _, _ in rows[:limit])))
    last = rows[limit - 1] if len(rows) > limit else None
    return PostMortemList(postmortems=page, next=f"{last[1]!r}_{last[2]}" if last else None)


def of_jobs(db: Connection, job_ids: Sequence[str]) -> list[PostMortem]:
    """One for each failure, newest first. Every node of a job writes one, and the first rank's is kept."""
    return _one_per_failure(search(db, job_ids=job_ids, limit=_MAX_PER_JOB_SEARCHED).postmortems)


def _one_per_failure(found: Sequence[PostMortem]) -> list[PostMortem]:
    kept: dict[tuple[str | None, str], list[PostMortem]] = {}
    for postmortem in sorted(found, key=lambda each: each.precedence):
        victim = postmortem.victim
        failures = kept.setdefault((victim.user, victim.job.run if victim.job else postmortem.id), [])
        if not any(_follows_from(postmortem, first) for first in failures):
            failures.append(postmortem)
    return sorted((each for failures in kept.values() for each in failures), key=lambda each: -each.time)


def by_job(db: Connection, job_ids: Sequence[str]) -> dict[str, PostMortem]:
    """For each job that has any, the one that best says why it ended: its latest confirmed failure, if it has one."""
    found: dict[str, list[PostMortem]] = {}
    for postmortem in search(db, job_ids=job_ids, limit=_MAX_PER_USER_SEARCHED).postmortems:
        if postmortem.victim.job:
            found.setdefault(postmortem.victim.job.id, []).append(postmortem)
    return {job_id: max(_one_per_failure(own), key=lambda each: each.confirmed) for job_id, own in found.items()}


def _follows_from(postmortem: PostMortem, first: PostMortem) -> bool:
    delay = postmortem.time - first.time
    if first.confirmed and not first.secondary and (postmortem.secondary or not postmortem.confirmed):
        return -_SAME_FAILURE_WITHIN_SECONDS <= delay <= _TIMED_OUT_WITHIN_SECONDS
    return postmortem.node != first.node and abs(delay) <= _SAME_FAILURE_WITHIN_SECONDS


def _position(cursor: str | None) -> tuple[float, str]:
    if cursor is None:
        return math.inf, ""
    time, _, last_id = cursor.partition("_")
    try:
        return float(time), last_id
    except ValueError:
        raise BadCursor() from None


def find(db: Connection, postmortem_id: str) -> PostMortemRecord | None:
    row = db.execute("select postmortem, recording from postmortems where id = ?", (postmortem_id,)).fetchone()
    postmortem = next(decode_bodies("history.db", PostMortem, row[:1]), None) if row else None
    return PostMortemRecord(postmortem, row[1]) if postmortem else None
