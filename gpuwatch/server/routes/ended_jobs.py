"""A user's jobs that have lately ended, and why."""

from typing import Annotated

from msgspec import Meta, Struct

from gpuwatch.model.job import Job
from gpuwatch.model.postmortem import PostMortem
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.routes.postmortems import shown_to
from gpuwatch.server.routing import Caller, Clock, Limit, Name, Routes, Since
from gpuwatch.store import past_jobs, postmortems
from gpuwatch.store.history import History
from gpuwatch.text import natural_order
from gpuwatch.usage.periods import parse_period

routes = Routes()


class EndedJobQuery(Struct, kw_only=True):
    user: Name
    since: Since = "7d"
    failed: Annotated[bool, Meta(description="Only those with a confirmed post-mortem.")] = False
    limit: Limit = 20


class EndedJob(Struct, kw_only=True):
    job: Job
    nodes: list[str]
    first_seen: float
    last_seen: float
    postmortem: PostMortem | None  # of its latest confirmed failure, or else its latest; null if none was seen


class EndedJobList(Struct):
    jobs: list[EndedJob]
    total: int  # before `failed` and `limit`
    failed: int


@routes.get("/api/v1/ended-jobs")
def list_ended_jobs(
    cluster: Cluster, history: History, clock: Clock, caller: Caller, query: EndedJobQuery
) -> EndedJobList:
    """A user's jobs that have left their GPUs, the latest first, each with the post-mortem that says why."""
    since, _ = parse_period(query.since, "now", clock())
    not_ended = {job.id for node in cluster.nodes() for _, job in node.user_jobs}
    with history.database.reading() as db:
        ended = [each for each in past_jobs.of_user(db, query.user, since) if each.job.id not in not_ended]
        postmortem_of = postmortems.by_job(db, [each.job.id for each in ended])
    ended.sort(key=lambda each: (-each.last_seen, natural_order(each.job.id)))
    failed = [each for each in ended if each.job.id in postmortem_of and postmortem_of[each.job.id].confirmed]
    jobs = [
        EndedJob(
            job=each.job,
            nodes=sorted(each.last_seen_by_node, key=natural_order),
            first_seen=each.first_seen,
            last_seen=each.last_seen,
            postmortem=shown_to(caller, postmortem_of[each.job.id]) if each.job.id in postmortem_of else None,
        )
        for each in (failed if query.failed else ended)[: query.limit]
    ]
    return EndedJobList(jobs, len(ended), len(failed))
