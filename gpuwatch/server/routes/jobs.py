"""Jobs and users, with the GPUs that they are on now."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

from msgspec import Meta, Struct
from werkzeug.exceptions import NotFound

from gpuwatch.model.job import Job
from gpuwatch.model.report import NodeReport
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.routing import PageQuery, Routes, page_of

routes = Routes()
JobFilter = Callable[[str | None, Job], bool]


class Placement(Struct, kw_only=True):
    """A job on one GPU. With no pids, the GPU was granted and is not used."""

    node: str
    gpu: int
    gpu_uuid: str
    gpu_name: str | None
    memory_total: int | None
    granted: bool | None = None  # null when nothing says which GPUs the job was given
    pids: list[int]
    memory_used: int | None = None
    sm_utilization: float | None = None


class RunningJob(Struct, kw_only=True):
    job: Job
    user: str | None
    command: str | None = None
    started_at: float | None = None
    placements: list[Placement]


class JobQuery(PageQuery, kw_only=True):
    id: Annotated[str, Meta(description="Only the job with this id or array id.")] = ""
    user: Annotated[str, Meta(description="Only this user's.")] = ""
    node: Annotated[str, Meta(description="Only those on this node.")] = ""
    q: Annotated[str, Meta(description="Part of an id, name, account or user.")] = ""


class JobList(Struct):
    jobs: list[RunningJob]
    next: str | None


class UserSummary(Struct, kw_only=True):
    name: str
    jobs: int
    nodes: int


class UserList(Struct):
    users: list[UserSummary]
    next: str | None


class UserDetail(Struct):
    name: str
    jobs: list[RunningJob]


def _jobs_on(report: NodeReport, wanted: JobFilter) -> Iterator[RunningJob]:
    members = defaultdict(list)
    granted: dict[tuple[str | None, Job], set[str]] = defaultdict(set)
    for process in report.processes:
        members[process.user, process.job].append(process)
        if process.grant:
            granted[process.user, process.job].update(process.grant.gpu_uuids)
    for reservation in report.reservations:
        granted[reservation.user, reservation.job].update(reservation.gpu_uuids)
    for user, job in members.keys() | granted.keys():
        if wanted(user, job):
            first = min(members[user, job], key=lambda process: process.start_time or 0, default=None)
            pids = {process.pid for process in members[user, job]}
            yield RunningJob(
                job=job,
                user=user,
                command=first.command if first else None,
                started_at=first.start_time if first else None,
                placements=list(_placements(report, pids, granted.get((user, job)))),
            )


def _placements(report: NodeReport, pids: set[int], granted: set[str] | None) -> Iterator[Placement]:
    for gpu in report.gpus:
        own = [allocation for allocation in gpu.allocations or () if allocation.pid in pids]
        uuids = {gpu.uuid, *(instance.uuid for instance in gpu.mig_instances)}
        is_granted = None if granted is None else bool(granted & uuids)
        memory = [allocation.memory_used for allocation in own if allocation.memory_used is not None]
        utilizations = [allocation.sm_utilization for allocation in own if allocation.sm_utilization is not None]
        if own or is_granted:
            yield Placement(
                node=report.node,
                gpu=gpu.index,
                gpu_uuid=gpu.uuid,
                gpu_name=gpu.name,
                memory_total=gpu.memory_total,
                granted=is_granted,
                pids=[allocation.pid for allocation in own],
                memory_used=sum(memory) if memory else None,
                sm_utilization=min(sum(utilizations), 100) if utilizations else None,
            )


def _running(cluster: Cluster, wanted: JobFilter) -> list[RunningJob]:
    """Returns the wanted jobs sorted by id, each with its placements on every node."""
    jobs: dict[str, RunningJob] = {}
    for node in cluster.nodes():
        if node.report and any(wanted(user, job) for user, job in node.user_jobs):
            for part in _jobs_on(node.report, wanted):
                whole = jobs.setdefault(part.job.id, part)
                if whole is not part:
                    whole.placements += part.placements
    return [jobs[job_id] for job_id in sorted(jobs)]


def _has_text(text: str, names: Iterable[str | None]) -> bool:
    return any(text.lower() in name.lower() for name in names if name)


@routes.get("/api/v1/jobs")
def list_jobs(cluster: Cluster, query: JobQuery) -> JobList:
    """Jobs that are on a GPU, or were granted one."""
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
    for node in cluster.nodes():
        for user, job in node.user_jobs:
            if user:
                job_ids[user].add(job.id)
                node_names[user].add(node.name)
    names, cursor = page_of(sorted(job_ids), query, str)
    users = [UserSummary(name=name, jobs=len(job_ids[name]), nodes=len(node_names[name])) for name in names]
    return UserList(users, cursor)


@routes.get("/api/v1/users/<path:name>")
def get_user(cluster: Cluster, name: str) -> UserDetail:
    """One user's running jobs, which may be none."""
    return UserDetail(name, _running(cluster, lambda user, _: user == name))
