"""Finds the users and jobs that history has seen. They are the rows of the table `tenants`."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from gpuwatch.model.job import Job
from gpuwatch.store.database import Connection
from gpuwatch.store.tiers import EACH
from gpuwatch.store.usage_tables import DAILY_USAGE_BY_USER_JOB, DAY


class UserJobRow(NamedTuple):
    id: int
    user: str | None
    job: Job


class NodeSpan(NamedTuple):
    """A period on one node."""

    node: str
    since: float
    until: float


def job_of_step(name: str) -> str | None:
    """The job's id, if the name is a Slurm step's, such as 7.batch."""
    step = re.fullmatch(r"([0-9_]+)\.\w+", name)
    return step[1] if step else None


def find_job(db: Connection, job_id: str) -> list[UserJobRow]:
    """By its id, a Slurm step's (7.batch), an array task's (3_7), a whole array's (3), its group's or workload's."""
    for name in filter(None, (job_id, job_of_step(job_id))):
        rows = db.conn.execute(
            "select id, user, job from tenants where job_id = ?1 or array_id = ?1 or job_group = ?1"
            " or array_id between ?1 || '_0' and ?1 || '_:' order by id",
            (name,),
        ).fetchall()
        if not rows and "/" in name:
            rows = db.conn.execute(
                "select id, user, job from tenants where job_id between ?1 || '/' and ?1 || '0'"
                " and json_extract(job, '$.workload') = ?2 order by id",
                name.split("/", 1),
            ).fetchall()
        if rows:
            return [UserJobRow(row, user or None, msgspec.json.decode(job, type=Job)) for row, user, job in rows]
    return []


def find_user(db: Connection, user: str) -> list[int]:
    """The ids of the user's rows."""
    return [row for (row,) in db.conn.execute("select id from tenants where user = ?", (user,))]


def node_spans(db: Connection, row_ids: Sequence[int], since: float, until: float) -> list[NodeSpan]:
    """Each node that those users and jobs were on between `since` and `until`, with the first and last time there."""
    rows = db.conn.execute(
        f"select name, max(min(first_seen), ?), min(max(last_seen) + 1, ?) from {DAILY_USAGE_BY_USER_JOB}"
        f" join nodes on nodes.id = node where last_seen + 1 >= ? and first_seen <= ? and start between ? and ?"
        f" and tenant in {EACH} group by node",
        (since, until, since, until, since - 2 * DAY, until + DAY, json.dumps(row_ids)),
    )
    return [NodeSpan(*row) for row in rows]
