"""Finds the large jobs that have lately left their GPUs."""

import msgspec

from gpuwatch.model.job import Job
from gpuwatch.store.database import Connection
from gpuwatch.store.tiers import floor_to
from gpuwatch.store.usage_tables import DAILY_USAGE_BY_USER_JOB, HOUR

# The pods of one distributed job share a group, and their hours count together.
_LARGE_JOBS = f"""
select t.user, t.job from (
    select tenant from usage_{HOUR} where start >= ? and tenant group by tenant having max(last_seen) between ? and ?
) recent cross join tenants t on t.id = recent.tenant
where t.user != '' and t.job is not null and ? <= (
    select total(held) from {DAILY_USAGE_BY_USER_JOB}
    where tenant in (select t.id union select id from tenants where job_group = t.job_group)
)
"""


def large_jobs_last_seen(db: Connection, since: float, until: float, min_gpu_hours: float) -> list[tuple[str, Job]]:
    """Each job with its user. A job whose node stopped reporting in that period is among them, and may still run."""
    rows = db.conn.execute(_LARGE_JOBS, (floor_to(since, HOUR), since, until, min_gpu_hours * HOUR * 1000))
    return [(user, msgspec.json.decode(job, type=Job)) for user, job in rows]
