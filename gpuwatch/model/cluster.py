"""The cluster at one moment, as the hub knows it. Cluster detectors take it as their input."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpuwatch.model.attributed import Moment
from gpuwatch.model.finding import Alert
from gpuwatch.model.report import NodeReport

# The `node` of an alert about the hub itself.
HUB_NODE = "hub"
# A node counts as silent only after this many pushes are missed, however short `hub.node_down_after` is.
_MIN_MISSED_PUSHES = 3


class ClusterNode(Struct, kw_only=True, gc=False):
    """What the hub has received from one node. Times are on the scale of `Moment.now`."""

    name: str
    push_interval: float
    last_push_at: float  # or when the hub started, if the node has not pushed since
    last_sample_at: float  # likewise, for the last push that held a fresh sample
    address: str = ""
    report: NodeReport | None = None  # the latest, however old; None if none has come since the hub started
    firing: Sequence[Alert] = ()  # the alerts that its agent raised
    clock_skews: tuple[float, ...] = ()  # how far its clock was ahead in the last two pushes, the latest last
    # Another agent that was refused because it reports under the same name.
    duplicate_address: str | None = None
    duplicate_push_at: float = 0

    def max_silence(self, node_down_after: float) -> float:
        return max(node_down_after, _MIN_MISSED_PUSHES * self.push_interval)

    def is_fresh(self, now: float, node_down_after: float) -> bool:
        """Whether `report` and `firing` describe the present."""
        return self.report is not None and now - self.last_sample_at <= self.max_silence(node_down_after)


class ClusterSnapshot(Struct, frozen=True, kw_only=True):
    moment: Moment
    nodes: Sequence[ClusterNode]
    # Before this, the hub was stopped or paused, so a node's silence says nothing about the node.
    listening_since: float
    firing: Sequence[Alert]  # the alerts that the hub has raised and not yet resolved
    # By address: when the hub last refused a push for lack of room. A push that is refused is not read for its node.
    refused_at: Mapping[str, float] = {}
