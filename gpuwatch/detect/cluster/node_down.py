"""`node_down`: a node whose agent has stopped pushing, or pushes without a fresh sample."""

import math
from collections.abc import Sequence

from msgspec import Struct

from gpuwatch.detect.base import ClusterDetector
from gpuwatch.model.cluster import ClusterNode, ClusterSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Finding, node_finding
from gpuwatch.text import counted, format_duration, listed

# An agent that pushes but has no sample gets this much longer, because its first sample may wait for a hung driver.
_SAMPLING_GRACE_SECONDS = 60
# Nodes that lose power together last pushed up to one interval apart. The first waits this long for the others.
_MAX_WAIT_FOR_OTHERS_INTERVALS = 1.1
# A refused push excuses the silence of the nodes at its address, but for no longer than this. Behind NAT all nodes have
# one address, and a dead one must still be found while the hub goes on refusing the others.
_MAX_EXCUSED_SECONDS = 300


class _State(Struct):
    # A hub that takes no push at all cannot tell a dead node from a live one at the same address.
    # So the time for which a refusal excuses a node starts only when the hub takes pushes again.
    took_no_push_at: float = -math.inf


class NodeDown(ClusterDetector[_State]):
    name = "node_down"
    kinds = ("node_down",)
    state_type = _State

    def observe(self, cluster: ClusterSnapshot) -> Evaluation:
        evaluation, now, after = Evaluation(), cluster.moment.now, self.settings.hub.node_down_after
        already_down = {alert.node for alert in cluster.firing if alert.kind == self.name}
        if cluster.refused_at and all(now - node.last_push_at > after for node in cluster.nodes):
            self.state.took_no_push_at = now
        overdue = []
        for node in cluster.nodes:
            if node.name not in already_down:
                alive_at = min(node.last_push_at, node.last_sample_at + _SAMPLING_GRACE_SECONDS)
                alive_at = max(alive_at, cluster.listening_since)
                if (refused_at := cluster.refused_at.get(node.address, alive_at)) > alive_at:
                    alive_at = min(refused_at, max(alive_at, self.state.took_no_push_at) + _MAX_EXCUSED_SECONDS)
                overdue.append((now - alive_at - node.max_silence(after), node))
            elif not node.is_fresh(now, after):
                # Only a fresh sample ends the alert. Until then it keeps the evidence from when the node fell silent.
                evaluation.unknown.add((self.name, node.name))
        for node in _going_down(overdue):
            was_refused = cluster.refused_at.get(node.address, node.last_push_at) > node.last_push_at
            evaluation.conditions.append(Condition(_finding(node, now, was_refused), clear_after=0, nodes=(node.name,)))
        return evaluation


def _going_down(overdue: Sequence[tuple[float, ClusterNode]]) -> list[ClusterNode]:
    """The nodes that are overdue by more than zero seconds, unless others are about to be and can join them."""
    late = [(seconds, node) for seconds, node in overdue if seconds > 0]
    if not late:
        return []
    longest, first = max(late, key=lambda pair: pair[0])
    wait_left = _MAX_WAIT_FOR_OTHERS_INTERVALS * first.push_interval - longest
    others_may_follow = any(-wait_left < seconds <= 0 for seconds, _ in overdue)
    return [] if others_may_follow else [node for _, node in late]


def _finding(node: ClusterNode, now: float, was_refused: bool) -> Finding:
    if node.last_push_at > node.last_sample_at + _SAMPLING_GRACE_SECONDS:
        silence = format_duration(now - node.last_sample_at)
        return node_finding(
            "node_down",
            "critical",
            f"{node.name} stopped reporting its GPUs.",
            [f"Its agent still reaches the hub, but had sent no fresh sample for {silence}."],
            "Look for a hung disk or an error with `journalctl -u gpuwatch-agent` on the node, then restart the agent.",
        )
    evidence = [f"The hub had heard nothing from its agent for {format_duration(now - node.last_push_at)}."]
    if was_refused:
        evidence.append(f"The hub was overloaded and refused pushes from {node.address}, so the node may well be up.")
    if report := node.report:
        processes = [process for process in report.processes if not process.system]
        users = sorted({process.user for process in processes if process.user})
        jobs, gpus = counted(len({process.job.id for process in processes}), "job"), counted(len(report.gpus), "GPU")
        evidence.append(f"It last had {jobs} on {gpus}{' for ' + listed(users) if users else ''}.")
    return node_finding(
        "node_down",
        "critical",
        f"{node.name} stopped reporting.",
        evidence,
        "Check that the node is up and reaches the hub, then `systemctl status gpuwatch-agent` on it. "
        "If it is gone for good, remove it with `gpuwatch retire`.",
    )
