"""`hub_overloaded`: the hub refuses pushes for lack of room, and so has not heard from some of its nodes."""

import math

from gpuwatch.detect.base import ClusterDetector, Stateless
from gpuwatch.model.cluster import HUB_NODE, ClusterSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Finding, node_finding
from gpuwatch.text import counted, listed, natural_order

# Agents that all catch up after an outage may be refused a few times, which mends itself.
_PENDING_SECONDS = 30
_CLEAR_AFTER_SECONDS = 60


class HubOverloaded(ClusterDetector[Stateless]):
    name = "hub_overloaded"
    kinds = ("hub_overloaded",)
    state_type = Stateless

    def observe(self, cluster: ClusterSnapshot) -> Evaluation:
        if not cluster.refused_at:
            return Evaluation()
        now, after = cluster.moment.now, self.settings.hub.node_down_after
        unheard = [
            node.name
            for node in cluster.nodes
            if node.last_push_at < now - node.max_silence(after) < cluster.refused_at.get(node.address, -math.inf)
        ]
        # A node that was down already may only share its address with one that was refused, so it starts no alert.
        is_firing = any(alert.kind == self.name for alert in cluster.firing)
        down = set() if is_firing else {alert.node for alert in cluster.firing if alert.kind == "node_down"}
        if down.issuperset(unheard):
            return Evaluation()
        return Evaluation([Condition(_finding(unheard), _PENDING_SECONDS, _CLEAR_AFTER_SECONDS, (HUB_NODE,))])


def _finding(unheard: list[str]) -> Finding:
    return node_finding(
        "hub_overloaded",
        "critical",
        f"The hub is overloaded, and cannot hear {counted(len(unheard), 'node')}.",
        [
            f"It refuses the pushes of {listed(sorted(unheard, key=natural_order), limit=5)} for lack of room.",
            "Their new alerts are not sent and their pages are out of date. Their agents keep what is refused.",
        ],
        "Check the hub's CPU and disk. If it has too many nodes, raise `agent.push_interval` or add a second hub.",
    )
