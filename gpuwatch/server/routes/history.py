"""Charts: a GPU, a node, a job or a user over time."""

from typing import Annotated

from msgspec import Meta, Struct

from gpuwatch.charts import queries
from gpuwatch.model.charts import GpuHistory, NodeHistory, OwnerHistory
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.routing import Clock, Name, Routes, Since, Until
from gpuwatch.store.history import History
from gpuwatch.usage.periods import parse_period

routes = Routes()


class ChartQuery(Struct, kw_only=True):
    since: Since = "1h"
    until: Until = "now"
    points: Annotated[int, Meta(ge=10, le=1000, description="The most steps to return.")] = 400

    def window(self, clock: Clock) -> queries.Window:
        return queries.Window(*parse_period(self.since, self.until, clock()), self.points)


class NodeChartQuery(ChartQuery, kw_only=True):
    node: Name


class GpuChartQuery(NodeChartQuery, kw_only=True):
    gpu: Annotated[Name, Meta(description="Its UUID or its index.")]


class JobChartQuery(ChartQuery, kw_only=True):
    id: Annotated[Name, Meta(description="A job's id, a Slurm array's or array task's, or a group's.")]


class UserChartQuery(ChartQuery, kw_only=True):
    name: Name


@routes.get("/api/v1/history/gpu")
def get_gpu_history(history: History, clock: Clock, query: GpuChartQuery) -> GpuHistory:
    """One GPU's readings and its memory by process, over at most 31 days."""
    return queries.gpu_history(history, query.node, query.gpu, query.window(clock))


@routes.get("/api/v1/history/node")
def get_node_history(history: History, clock: Clock, query: NodeChartQuery) -> NodeHistory:
    """The readings of each of a node's GPUs, over at most 31 days."""
    return queries.node_history(history, query.node, query.window(clock))


@routes.get("/api/v1/history/job")
def get_job_history(history: History, cluster: Cluster, clock: Clock, query: JobChartQuery) -> OwnerHistory:
    """A job's memory and utilization on all nodes, over at most 31 days and 25,000 node-hours."""
    return queries.job_history(history, query.id, query.window(clock), cluster.is_retired)


@routes.get("/api/v1/history/user")
def get_user_history(history: History, cluster: Cluster, clock: Clock, query: UserChartQuery) -> OwnerHistory:
    """A user's memory and utilization on all nodes, over at most 31 days and 25,000 node-hours."""
    return queries.user_history(history, query.name, query.window(clock), cluster.is_retired)
