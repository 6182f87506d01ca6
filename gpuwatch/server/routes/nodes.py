"""Nodes and their GPUs, as they are now."""

from collections import Counter
from typing import Annotated, cast

from msgspec import Meta, Struct, structs
from werkzeug.exceptions import NotFound

from gpuwatch.config.values import Size
from gpuwatch.errors import user_input
from gpuwatch.knowledge.blind_spots import BlindSpot, blind_spots
from gpuwatch.model.finding import Alert
from gpuwatch.model.overview import FreeNode, Overview, add_up, find_free
from gpuwatch.model.report import NodeReport
from gpuwatch.model.summary import NodeSummary
from gpuwatch.notify.manager import AlertManager
from gpuwatch.priority import priority
from gpuwatch.server.cluster import Cluster, LiveNode
from gpuwatch.server.routing import Clock, Cursor, Download, Limit, PageQuery, Routes, page_of
from gpuwatch.text import natural_order

routes = Routes()

# Beyond this many GPUs the dashboard draws a heat map, which has no room for processes.
_MAX_GPUS_IN_DETAIL = 256
# An overview of this many takes some milliseconds. With more, the dashboards that are open share one.
_MIN_NODES_TO_SHARE_OVERVIEW = 100


class NodeFilter(Struct, kw_only=True):
    q: Annotated[str, Meta(max_length=200, description="Words to find among nodes, users, jobs and models.")] = ""
    node: Annotated[str, Meta(description="Part of a node's name.")] = ""
    user: Annotated[str, Meta(description="A user with a process or a grant there.")] = ""
    job: Annotated[str, Meta(description="A job's id, array id, group, pod or name.")] = ""
    model: Annotated[str, Meta(description="Part of a GPU model's name.")] = ""
    free_model: Annotated[str, Meta(description="The whole name of a model of which a GPU is free there.")] = ""
    alert: Annotated[str, Meta(description="A kind of alert that is firing there, or `any`.")] = ""
    up: Annotated[bool | None, Meta(description="Only nodes that are up, or down.")] = None


class NodeQuery(NodeFilter, kw_only=True):
    # A struct cannot also inherit these from PageQuery.
    limit: Limit = 100
    cursor: Cursor = None


class NodeList(Struct):
    nodes: list[NodeSummary]
    next: str | None


class NodeDetail(NodeSummary, frozen=True, kw_only=True):
    now: float
    report: NodeReport | None  # every reading and process; null while the node is down
    alerts: list[Alert]
    blind_spots: tuple[BlindSpot, ...] = ()  # what is hidden from its agent, unless a problem already says so


class FreeQuery(Struct, kw_only=True):
    count: Annotated[int, Meta(ge=1, description="How many are needed on one node.")] = 1
    memory: Annotated[str, Meta(description="The free memory that each needs, such as 40G.")] = "0"
    model: Annotated[str, Meta(description="Part of a GPU model's name.")] = ""


class FreeList(Struct):
    nodes: list[FreeNode]


def _matches(node: LiveNode, query: NodeFilter) -> bool:
    summary = node.summary
    has_alert = bool(summary.severity) if query.alert == "any" else query.alert in summary.alert_kinds
    return (
        query.up in (None, summary.up)
        and query.node.lower() in node.name.lower()
        and (not query.alert or has_alert)
        and (not query.model or any(query.model.lower() in (gpu.name or "").lower() for gpu in summary.gpus))
        and (not query.free_model or query.free_model in _free_models(node))
        and (not query.user or any(user == query.user for user, _ in node.user_jobs))
        and (not query.job or any(query.job in job.names for _, job in node.user_jobs))
        and all(word in node.search_text for word in query.q.lower().split())
    )


def _free_models(node: LiveNode) -> list[str]:
    """The model of each free GPU."""
    return [gpu.name for gpu in node.summary.gpus if gpu.state == "free" and gpu.name]


@routes.get("/api/v1/overview")
def get_overview(cluster: Cluster, clock: Clock, query: NodeFilter) -> Overview | Download:
    """Totals, and every matching node's GPUs, in one answer.

    With 100 nodes or more, its readings may be 4 s older than the hub's.
    """

    def shared() -> Overview | Download:
        overview = _overview(cluster, clock, query)
        # A compact one names no process, so it is the same for every reader and can be encoded once.
        return Download.shared_json(overview) if overview.compact else overview

    if len(cluster.nodes()) < _MIN_NODES_TO_SHARE_OVERVIEW:
        return _overview(cluster, clock, query)
    with priority.urgent():
        return cluster.overviews.get(structs.astuple(query), shared)


def _overview(cluster: Cluster, clock: Clock, query: NodeFilter) -> Overview:
    all_nodes = cluster.nodes()
    any_model = structs.replace(query, free_model="")
    candidates = [node for node in all_nodes if _matches(node, any_model)]
    nodes = [node for node in candidates if _matches(node, query)] if query.free_model else candidates
    totals = add_up([node.summary for node in nodes])
    compact = totals.gpus > _MAX_GPUS_IN_DETAIL
    return Overview(
        now=clock(),
        totals=totals,
        models=sorted({gpu.name for node in all_nodes for gpu in node.summary.gpus if gpu.name}),
        compact=compact,
        nodes=[cast(NodeSummary, node.compact_json) if compact else node.summary for node in nodes],
        free_by_model=Counter(model for node in candidates for model in _free_models(node)),
    )


@routes.get("/api/v1/nodes")
def list_nodes(cluster: Cluster, query: NodeQuery) -> NodeList:
    """Nodes by name, with their GPUs and who is on them."""
    nodes = [node.summary for node in cluster.nodes() if _matches(node, query)]
    paging = PageQuery(limit=query.limit, cursor=query.cursor)
    return NodeList(*page_of(nodes, paging, lambda node: natural_order(node.name)))


@routes.get("/api/v1/nodes/<name>")
def get_node(alerts: AlertManager, cluster: Cluster, clock: Clock, name: str) -> NodeDetail:
    """One node: every reading, process, grant and firing alert."""
    node = cluster.get(name)
    if node is None:
        raise NotFound(f"No node is called {name!r}.")
    firing = alerts.firing(name)
    spots = blind_spots(node.report.hidden_by).values() if node.report else ()
    not_in_alerts = tuple(
        spot for spot in spots if not any(spot.fix in alert.fix for alert in firing if alert.is_problem)
    )
    return NodeDetail(
        **structs.asdict(node.summary), now=clock(), report=node.report, alerts=firing, blind_spots=not_in_alerts
    )


@routes.get("/api/v1/free-gpus")
def list_free_gpus(cluster: Cluster, query: FreeQuery) -> FreeList:
    """Nodes that have enough free, healthy GPUs, the tightest fit first."""
    with user_input("memory"):
        memory = Size.parse(query.memory)
    return FreeList(find_free((node.summary for node in cluster.nodes()), query.count, memory, query.model))
