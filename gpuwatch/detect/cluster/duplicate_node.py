"""`duplicate_node`: two agents that report under one name."""

from gpuwatch.detect.base import ClusterDetector, Stateless
from gpuwatch.model.cluster import ClusterNode, ClusterSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Finding, node_finding

# The second agent counts as gone once the first has pushed for this many intervals without it.
_DUPLICATE_GONE_AFTER_PUSHES = 6


class DuplicateNode(ClusterDetector[Stateless]):
    name = "duplicate_node"
    kinds = ("duplicate_node",)
    state_type = Stateless

    def observe(self, cluster: ClusterSnapshot) -> Evaluation:
        evaluation = Evaluation()
        for node in cluster.nodes:
            gone_after = _DUPLICATE_GONE_AFTER_PUSHES * node.push_interval
            if node.duplicate_address is None:
                # A hub that has just started has not yet heard from the second agent, if there is one.
                if node.last_push_at - cluster.listening_since < gone_after:
                    evaluation.unknown.add((self.name, node.name))
                continue
            pushed_after_duplicate = node.last_push_at - node.duplicate_push_at
            if pushed_after_duplicate <= 0:
                # Until the first agent pushes again, the second may just be its replacement.
                evaluation.unknown.add((self.name, node.name))
            elif pushed_after_duplicate < gone_after:
                evaluation.conditions.append(Condition(_finding(node), clear_after=0, nodes=(node.name,)))
        return evaluation


def _finding(node: ClusterNode) -> Finding:
    return node_finding(
        "duplicate_node",
        "warning",
        f"Two agents report as {node.name}, from {node.address} and {node.duplicate_address}.",
        [f"The hub keeps the one from {node.address}, which came first, and does not see the other's GPUs."],
        "Give each agent its own name with `--node` or GPUWATCH_NODE, or stop the extra one.",
    )
