"""Jobs and users, with the GPUs that they are on now, or were on when a node stopped reporting."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct, structs
from werkzeug.exceptions import NotFound

from gpuwatch.model.running import JobFilter, RunningJob
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.routing import PageQuery, Routes, page_of

routes = Routes()


class JobQuery(PageQuery, kw_only=True):
    id: Annotated[str, Meta(description="Only the job with this id or array id.")] = ""
    user: Annotated[str, Meta(description="Only this user's.")] = ""
    node: Annotated[str, Meta(description="Only those on this node.")] = ""
    q: Annotated[str, Meta(description="Part of an id, name, account or user.")] = ""


class JobList(Struct):
    jobs: list[RunningJob]
    next: str | None


class UserSummary(Struct, kw_only=True, omit_defaults=True):
    name: str
    jobs: int
    nodes: int
    silent_nodes: list[str] = []  # those of its nodes that are not reporting


class UserList(Struct):
    users: list[UserSummary]
    next: str | None


class UserDetail(Struct):
    name: str
    jobs: list[RunningJob]


def _running(cluster: Cluster, wanted: JobFilter) -> list[RunningJob]:
    """Returns the wanted jobs sorted by id, each with its placements on every node."""
    parts = defaultdict(list)
    for node in cluster.nodes():
        for part in node.jobs(wanted):
            parts[part.job.id].append(part)
    return [
        structs.replace(
            min(parts[job_id], key=lambda part: part.stale),
            placements=[placement for part in parts[job_id] for placement in part.placements],
        )
        for job_id in sorted(parts)
    ]


def _has_text(text: str, names: Iterable[str | None]) -> bool:
    return any(text.lower() in name.lower() for name in names if name)


@routes.get("/api/v1/jobs")
def list_jobs(cluster: Cluster, query: JobQuery) -> JobList:
    """Jobs that are on a GPU, or were granted one. Those on a node that is not reporting are `stale`."""
    ids = {
        job.id
        for node in cluster.nodes()
        if query.node in ("", node.name)
        for user, job in node.user_jobs
        if query.id in ("", job.id, job.array_id)
        if query.user in ("", user) and _has_text(query.q, [user, *job.search_words])
    }
    page, cursor = page_of(sorted(ids), query, str)
    on_page = set(page)
    return JobList(_running(cluster, lambda _, job: job.id in on_page), cursor)


@routes.get("/api/v1/jobs/<path:job_id>")
def get_job(cluster: Cluster, job_id: str) -> RunningJob:
    """One running job, on all its nodes."""
    jobs = _running(cluster, lambda _, job: job_id in (job.id, job.array_id))
    if not jobs:
        raise NotFound(f"No job {job_id!r} is running. /api/v1/usage/job knows those that have ended.")
    return jobs[0]


@routes.get("/api/v1/users")
def list_users(cluster: Cluster, query: PageQuery) -> UserList:
    """Users who have a job on a GPU."""
    job_ids, node_names = defaultdict(set), defaultdict(set)
    nodes = cluster.nodes()
    silent = {node.name for node in nodes if node.last_jobs}
    for node in nodes:
        for user, job in node.user_jobs:
            if user:
                job_ids[user].add(job.id)
                node_names[user].add(node.name)
    names, cursor = page_of(sorted(job_ids), query, str)
    users = [
        UserSummary(
            name=name,
            jobs=len(job_ids[name]),
            nodes=len(node_names[name]),
            silent_nodes=sorted(node_names[name] & silent),
        )
        for name in names
    ]
    return UserList(users, cursor)


@routes.get("/api/v1/users/<path:name>")
def get_user(cluster: Cluster, name: str) -> UserDetail:
    """One user's running jobs, which may be none."""
    return UserDetail(name, _running(cluster, lambda user, _: user == name))
