"""`clock_skew`: a node whose clock differs from the hub's."""

from gpuwatch.detect.base import ClusterDetector, Stateless
from gpuwatch.model.cluster import ClusterSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Finding, node_finding
from gpuwatch.text import format_duration

# A wrong clock is off by the same amount in each push, while pushes that were delayed are each late by another amount.
_MAX_CHANGE_BETWEEN_PUSHES_SECONDS = 5
# The alert resolves well inside the limit, so that a clock right at the limit does not make it flap.
_RESOLVE_BELOW_LIMIT_FRACTION = 0.5


class ClockSkew(ClusterDetector[Stateless]):
    name = "clock_skew"
    kinds = ("clock_skew",)
    state_type = Stateless

    def observe(self, cluster: ClusterSnapshot) -> Evaluation:
        evaluation, limit = Evaluation(), self.settings.hub.max_clock_skew
        for node in cluster.nodes:
            if not node.clock_skews:
                evaluation.unknown.add((self.name, node.name))
                continue
            *earlier, skew = node.clock_skews
            if abs(skew) <= _RESOLVE_BELOW_LIMIT_FRACTION * limit:
                continue
            is_steady = bool(earlier) and abs(skew - earlier[-1]) < _MAX_CHANGE_BETWEEN_PUSHES_SECONDS
            if is_steady and abs(skew) > limit:
                evaluation.conditions.append(Condition(_finding(node.name, skew), clear_after=0, nodes=(node.name,)))
            else:
                evaluation.unknown.add((self.name, node.name))
        return evaluation


def _finding(node: str, ahead: float) -> Finding:
    return node_finding(
        "clock_skew",
        "warning",
        f"The clock of {node} is {format_duration(abs(ahead))} {'ahead of' if ahead > 0 else 'behind'} the hub's.",
        ["Its history and alerts carry its own times, so they are shown that far off."],
        "Check time synchronisation on the node and on the hub with `timedatectl` or `chronyc tracking`.",
    )
