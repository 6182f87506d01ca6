"""Lists the jobs that history has seen, by their names or their user, with where and when they ran."""

import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from gpuwatch.model.job import Job
from gpuwatch.store.database import Connection
from gpuwatch.store.tiers import EACH
from gpuwatch.store.usage_tables import DAILY_USAGE_BY_USER_JOB, DAY

# A row's job is compact JSON, in which every name stands between :" and ". The user is put in the same form.
_NAMES = """(':"' || t.user || '"' || t.job)"""
# Each pair is what stands before and after a word: anywhere in a name, at its start, and as the whole name.
_NARROWING_MATCHES = (("", ""), (':"', ""), (':"', '"'))

_job_decoder = msgspec.json.Decoder(Job)


class PastJob(NamedTuple):
    """It may still be running."""

    user: str | None
    job: Job
    first_seen: float
    last_seen_by_node: dict[str, float]

    @property
    def last_seen(self) -> float:
        return max(self.last_seen_by_node.values())


def with_words(db: Connection, words: Sequence[str], limit: int) -> tuple[list[PastJob], bool]:
    """The jobs that may have every word in their names, user or nodes, and whether those are all of them.

    Where there are more than `limit`, it returns that many of the newest, and as many again of those whose names begin
    with the words and of those whose names are the words. So a thousand `train-N` cannot hide an older `train`.
    """
    nodes = [(row, f':"{name.lower()}"') for row, name in db.conn.execute("select id, name from nodes")]
    found: set[int] = set()
    for before, after in _NARROWING_MATCHES:
        conditions, values = [], []
        for word in words:
            text = before + msgspec.json.encode(word).decode()[1:-1] + after
            condition, pattern = _contains(text)
            values.append(pattern)
            if on_nodes := [row for row, name in nodes if text in name]:
                condition += (
                    f" or exists (select 1 from {DAILY_USAGE_BY_USER_JOB} where tenant = t.id and +node in {EACH})"
                )
                values.append(json.dumps(on_nodes))
            conditions.append(f"({condition})")
        query = (
            f"select id from tenants t where job is not null and {' and '.join(conditions)} order by id desc limit ?"
        )
        rows = db.conn.execute(query, (*values, limit)).fetchall()
        found.update(row for (row,) in rows)
        if len(rows) < limit:
            return _jobs(db, found), not before
    return _jobs(db, found), False


def _contains(text: str) -> tuple[str, str]:
    """A condition that ignores case, and its value. LIKE is the faster, but it knows the cases of ASCII only."""
    if text.isascii():
        escaped = "".join(f"!{letter}" if letter in "!%_" else letter for letter in text)
        return f"{_NAMES} like ? escape '!'", f"%{escaped}%"
    letters = "".join(letter if letter in "^]" else f"[{letter}{letter.upper()}]" for letter in text)
    return f"{_NAMES} glob ?", f"*{letters}*"


def of_user(db: Connection, user: str, since: float) -> list[PastJob]:
    """The user's jobs that were on a GPU at some time after `since`."""
    rows = db.conn.execute(
        f"select id from tenants t where user = ?1 and job is not null and exists (select 1"
        f" from {DAILY_USAGE_BY_USER_JOB} where tenant = t.id and start >= ?2 - {2 * DAY} and last_seen >= ?2)",
        (user, since),
    )
    return _jobs(db, [row for (row,) in rows])


def _jobs(db: Connection, row_ids: Iterable[int]) -> list[PastJob]:
    rows = db.conn.execute(
        f"select t.id, t.user, t.job, name, min(first_seen), max(last_seen)"
        f" from tenants t cross join {DAILY_USAGE_BY_USER_JOB} on tenant = t.id join nodes on nodes.id = node"
        f" where t.id in {EACH} group by t.id, node order by min(first_seen)",
        (json.dumps(list(row_ids)),),
    )
    jobs: dict[int, PastJob] = {}
    for row, user, job, node, first_seen, last_seen in rows:
        if row not in jobs:
            jobs[row] = PastJob(user or None, _job_decoder.decode(job), first_seen, {})
        jobs[row].last_seen_by_node[node] = last_seen
    return list(jobs.values())
