"""Whether a node may take jobs."""

from typing import Annotated

from msgspec import Meta, Struct, structs
from werkzeug.exceptions import NotFound

from gpuwatch.errors import UserError
from gpuwatch.model.check import NodeCheck, cannot_tell, check_of
from gpuwatch.model.verdict import Verdict
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.routing import Routes
from gpuwatch.server.status import DaemonStatus

routes = Routes()


class CheckQuery(Struct, kw_only=True):
    node: Annotated[str | None, Meta(description="Required on a hub.")] = None
    ignore_maintenance: Annotated[bool, Meta(description="Answer from the node's health alone.")] = False


@routes.get("/api/v1/check")
def check_node(cluster: Cluster, status: DaemonStatus, query: CheckQuery) -> NodeCheck:
    """Whether a node may take jobs, with the verdict on it and on each of its GPUs."""
    is_agent = status.role == "agent"
    if query.node is None and not is_agent:
        raise UserError("a hub needs the node's name")
    node = next(iter(cluster.nodes()), None) if query.node is None else cluster.get(query.node)
    not_ready = status.not_ready() if is_agent else None
    if node is None and not_ready:
        return cannot_tell(not_ready, query.node, status.role)
    if node is None:
        raise NotFound(f"No node is called {query.node!r}.")
    summary = node.summary
    if not_ready and summary.verdict.health != "drain":  # an old sample must not pass for a healthy node
        summary = structs.replace(summary, verdict=Verdict(health="unknown", reason=not_ready))
    return check_of(summary, status.role, status.mode, ignore_maintenance=query.ignore_maintenance)
