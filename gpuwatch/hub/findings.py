"""What only the hub can see about a node."""

from gpuwatch.model.finding import Finding, node_finding
from gpuwatch.model.report import NodeReport
from gpuwatch.text import counted, format_duration, listed


def node_down(node: str, silence: float, last_report: NodeReport | None) -> Finding:
    evidence = [f"The hub had heard nothing from its agent for {format_duration(silence)}."]
    if last_report:
        tenants = [process for process in last_report.processes if not process.system]
        users = sorted({process.user for process in tenants if process.user})
        jobs = counted(len({process.job.id for process in tenants}), "job")
        evidence.append(
            f"It last had {jobs} on {counted(len(last_report.gpus), 'GPU')}{' for ' + listed(users) if users else ''}."
        )
    return node_finding(
        "node_down",
        "critical",
        f"{node} stopped reporting.",
        evidence,
        "Check that the node is up and reaches the hub, then `systemctl status gpuwatch-agent` on it. "
        "If it is gone for good, remove it with `gpuwatch retire`.",
    )


def node_not_sampling(node: str, silence: float) -> Finding:
    return node_finding(
        "node_down",
        "critical",
        f"{node} stopped reporting its GPUs.",
        [f"Its agent still reaches the hub, but had sent no fresh sample for {format_duration(silence)}."],
        "Look for a hung disk or an error with `journalctl -u gpuwatch-agent` on the node, then restart the agent.",
    )


def clock_skew(node: str, ahead: float) -> Finding:
    return node_finding(
        "clock_skew",
        "warning",
        f"The clock of {node} is {format_duration(abs(ahead))} {'ahead of' if ahead > 0 else 'behind'} the hub's.",
        ["Its history and alerts carry its own times, so they are shown that far off."],
        "Check time synchronisation on the node and on the hub with `timedatectl` or `chronyc tracking`.",
    )


def duplicate_node(node: str, kept: str, refused: str) -> Finding:
    return node_finding(
        "duplicate_node",
        "warning",
        f"Two agents report as {node}, from {kept} and {refused}.",
        [f"The hub keeps the one from {kept}, which came first, and does not see the other's GPUs."],
        "Give each agent its own name with `--node` or GPUWATCH_NODE, or stop the extra one.",
    )
