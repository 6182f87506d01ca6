"""Finds the large jobs that have lately left their GPUs."""

import math
from typing import NamedTuple

import msgspec

from gpuwatch.model.job import Job
from gpuwatch.store.database import Connection
from gpuwatch.store.tiers import floor_to
from gpuwatch.store.usage_tables import DAILY_USAGE_BY_USER_JOB, HOUR

# The parts of one distributed job share a group, and their hours count together.
_LARGE_JOBS = f"""
select t.user, t.job from (
    select tenant from usage_{HOUR} where start >= ? and tenant group by tenant having max(last_seen) between ? and ?
) recent cross join tenants t on t.id = recent.tenant
where t.user != '' and t.job is not null and ? <= (
    select total(held) from {DAILY_USAGE_BY_USER_JOB}
    where tenant in (select t.id union select id from tenants where job_group = t.job_group)
)
"""
_PARTS_OF_GROUP = f"""
select t.job_id, min(first_seen), max(last_seen), total(held)
from tenants t cross join {DAILY_USAGE_BY_USER_JOB} on t.id = u.tenant
where t.job_group = ? and t.user = ? and json_extract(t.job, '$.namespace') is ? group by t.job_id order by 2
"""
# A part that is restarted comes back within this time, and is still the same run.
_MAX_RESTART_SECONDS = 300


class Run(NamedTuple):
    user: str
    job: Job  # one of its parts
    job_ids: tuple[str, ...]  # of all its parts


def large_runs_last_seen(db: Connection, since: float, until: float, min_gpu_hours: float) -> list[Run]:
    """A job whose node stopped reporting in that period is among them, and may still run."""
    min_held = min_gpu_hours * HOUR * 1000
    runs, seen = [], set[tuple[str, str]]()
    for user, encoded in db.conn.execute(_LARGE_JOBS, (floor_to(since, HOUR), since, until, min_held)).fetchall():
        job = msgspec.json.decode(encoded, type=Job)
        if (user, job.id) not in seen:
            parts = _held_by_part(db, user, job) if job.group else {job.id: min_held}
            seen |= {(user, job_id) for job_id in parts}
            if sum(parts.values()) >= min_held:
                runs.append(Run(user, job, tuple(parts)))
    return runs


def _held_by_part(db: Connection, user: str, job: Job) -> dict[str, float]:
    """A group such as node1:29500 is used again by other people and by later runs, which are left out."""
    parts: dict[str, float] = {}
    end = -math.inf
    for job_id, first, last, held in db.conn.execute(_PARTS_OF_GROUP, (job.group, user, job.namespace)).fetchall():
        if first > end + _MAX_RESTART_SECONDS:
            if job.id in parts:
                break
            parts = {}
        parts[job_id], end = held, max(end, last)
    return parts
