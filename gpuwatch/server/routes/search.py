"""One search over users, nodes and jobs, running or ended."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gpuwatch.model.job import Job
from gpuwatch.server.cluster import Cluster, LiveNode
from gpuwatch.server.relevance import MATCHES, Match, Relevance, relevance
from gpuwatch.server.routing import Limit, Routes
from gpuwatch.store import past_jobs
from gpuwatch.store.history import History
from gpuwatch.store.user_jobs import job_of_step
from gpuwatch.text import natural_order

routes = Routes()

# A year of a large cluster has a million jobs, and one letter matches most of them.
_MAX_PAST_JOBS_RANKED = 1000
# People paste "job 382110" from an alert. No name has these words, so they would leave no result.
_LABEL_WORDS = {"job", "pod", "user", "node"}
_KIND_ORDER = ("user", "node", "job")


class SearchQuery(Struct, kw_only=True):
    q: Annotated[str, Meta(max_length=200, description="Words, each of which must be part of a name, id or owner.")]
    limit: Limit = 20


class SearchResult(Struct, kw_only=True):
    kind: Literal["user", "node", "job"]
    name: str  # a job's id
    match: Match = "exact"  # of the word that matches least well
    related: bool = False  # a word matched only a job's owner, account, node or program, or a node's GPU model
    job: Job | None = None
    user: str | None = None  # a job's owner
    nodes: list[str] = []  # a job's; for a user, those of their jobs that have not ended
    # A job is `unknown` while none of its nodes reports. A user has none.
    state: Literal["running", "ended", "unknown", "up", "down"] | None = None
    last_seen: float | None = None  # of a job that has ended


class SearchResults(Struct):
    results: list[SearchResult]
    total: int  # before `limit`
    complete: bool  # false if so many ended jobs match that the older ones were not counted


RankedResult = tuple[SearchResult, Relevance | None]


@routes.get("/api/v1/search")
def search(cluster: Cluster, history: History, query: SearchQuery) -> SearchResults:
    """Users, nodes, and running and ended jobs: exact matches first, then prefixes, then substrings."""
    words = query.q.lower().split()
    found, complete = _find(cluster, history, words)
    plain = [job_of_step(word) or word for word in words if word not in _LABEL_WORDS]
    if not found and plain != words:
        found, complete = _find(cluster, history, plain)
    return SearchResults(found[: query.limit], len(found), complete)


def _find(cluster: Cluster, history: History, words: Sequence[str]) -> tuple[list[SearchResult], bool]:
    if not words:
        return [], True
    nodes = cluster.nodes()
    with history.database.reading() as db:
        past, complete = past_jobs.with_words(db, words, _MAX_PAST_JOBS_RANKED)
    jobs = list(_jobs(nodes, past, words))
    users = _users([result for result, _ in jobs], words)
    ranked = [(result, rank) for result, rank in (*users, *_nodes(nodes, words), *jobs) if rank]
    for result, rank in ranked:
        result.match, result.related = MATCHES[rank.worst], rank.indirect_words > 0
        result.nodes.sort(key=natural_order)
    return [result for result, _ in sorted(ranked, key=_order)], complete


def _order(ranked: tuple[SearchResult, Relevance]) -> tuple[object, ...]:
    """Among equal matches, running jobs come before ended ones, and the latest to end comes first."""
    result, rank = ranked
    ended = result.state == "ended"
    return rank, _KIND_ORDER.index(result.kind), ended, -(result.last_seen or 0), natural_order(result.name)


def _jobs(nodes: Sequence[LiveNode], past: Sequence[past_jobs.PastJob], words: Sequence[str]) -> Iterator[RankedResult]:
    jobs: dict[tuple[str | None, str], SearchResult] = {}
    programs = defaultdict(set)
    for node in nodes:
        for user, job in node.user_jobs:
            new = SearchResult(kind="job", name=job.id, job=job, user=user, state="unknown")
            result = jobs.setdefault((user, job.id), new)
            if node.name not in result.nodes[-1:]:
                result.nodes.append(node.name)
            if node.report:
                result.state = "running"
        for process in node.report.processes if node.report else ():
            programs[process.user, process.job.id].add(process.name)
    current_ids = {job_id for _, job_id in jobs}
    for each in past:
        if each.job.id not in current_ids:
            jobs[each.user, each.job.id] = SearchResult(
                kind="job",
                name=each.job.id,
                job=each.job,
                user=each.user,
                nodes=list(each.last_seen_by_node),
                state="ended",
                last_seen=each.last_seen,
            )
    for key, result in jobs.items():
        assert result.job
        related = result.user, result.job.payer, *result.nodes, *programs.get(key, ())
        yield result, relevance(words, [*result.job.names, result.job.container], related)


def _users(jobs: Sequence[SearchResult], words: Sequence[str]) -> Iterator[RankedResult]:
    nodes: dict[str, set[str]] = defaultdict(set)
    for job in jobs:
        if job.user:
            nodes[job.user].update(() if job.state == "ended" else job.nodes)
    for user, names in nodes.items():
        yield SearchResult(kind="user", name=user, nodes=list(names)), relevance(words, [user])


def _nodes(nodes: Sequence[LiveNode], words: Sequence[str]) -> Iterator[RankedResult]:
    for node in nodes:
        # A model is matched word by word, so that L4 is an exact match for an NVIDIA L4 and a prefix of an L40S.
        models = {word for model in {gpu.name for gpu in node.summary.gpus} for word in (model or "").split()}
        result = SearchResult(kind="node", name=node.name, state="up" if node.summary.up else "down")
        yield result, relevance(words, [node.name], models)
