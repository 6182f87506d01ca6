"""The answer of `gpuwatch check`: whether a node may take jobs."""

from msgspec import Struct

from gpuwatch.model.finding import Finding, NextAction
from gpuwatch.model.maintenance import Maintenance, SchedulerDrain
from gpuwatch.model.summary import NodeSummary
from gpuwatch.model.verdict import Health, Verdict
from gpuwatch.text import counted, printable

MAY_TAKE_JOBS, SHOULD_DRAIN, CANNOT_TELL = 0, 1, 2


class GpuCheck(Struct, frozen=True, kw_only=True):
    index: int
    uuid: str
    health: Health
    reason: str | None
    next_action: NextAction | None


class NodeCheck(Struct, frozen=True, kw_only=True):
    node: str | None
    source: str | None  # agent, hub, or local for a one-shot check
    mode: str = "live"  # or demo or replay
    # The chart's plugin for node-problem-detector finds the next two in the JSON by their order.
    exit_code: int  # 0 if the node may take jobs, 1 if it should be drained, and 2 if that cannot be told
    line: str  # it starts with `healthy:`, `degraded:`, `drain:` or `unknown:`
    health: Health
    reason: str | None = None
    next_action: NextAction | None = None
    alert_id: str | None = None
    gpus: tuple[GpuCheck, ...] = ()
    maintenance: Maintenance | None = None
    scheduler_drain: SchedulerDrain | None = None


class AgentKnowledge(Struct, frozen=True):
    """What only the node's agent knows, such as an Xid from before a command started."""

    faults: list[Finding] = []
    maintenance: Maintenance | None = None
    scheduler_drain: SchedulerDrain | None = None


def check_of(node: NodeSummary, source: str, mode: str = "live", *, ignore_maintenance: bool = False) -> NodeCheck:
    """A scheduler's drain does not count, or a node that was drained on this answer could never be resumed."""
    verdict, window = node.verdict, node.maintenance
    exit_code = {"drain": SHOULD_DRAIN, "unknown": CANNOT_TELL}.get(verdict.health, MAY_TAKE_JOBS)
    line = f"{verdict.health}: {verdict.reason or counted(len(node.gpus), 'GPU') + ', and no fault found.'}"
    if verdict.next_action:
        line += f" Next: {verdict.next_action}."
    if window and window.state == "active" and exit_code != SHOULD_DRAIN and not ignore_maintenance:
        exit_code, line = SHOULD_DRAIN, f"drain: in maintenance: {window.reason}"
    gpus = ((gpu, gpu.verdict or Verdict(health="unknown")) for gpu in node.gpus)
    return NodeCheck(
        node=node.name,
        source=source,
        mode=mode,
        exit_code=exit_code,
        line=printable(line),
        health=verdict.health,
        reason=verdict.reason,
        next_action=verdict.next_action,
        alert_id=verdict.alert_id,
        gpus=tuple(
            GpuCheck(index=gpu.index, uuid=gpu.uuid, health=its.health, reason=its.reason, next_action=its.next_action)
            for gpu, its in gpus
        ),
        maintenance=window,
        scheduler_drain=node.scheduler_drain,
    )


def cannot_tell(why: str, node: str | None = None, source: str | None = None) -> NodeCheck:
    line = printable(f"unknown: {why}")
    return NodeCheck(node=node, source=source, exit_code=CANNOT_TELL, line=line, health="unknown", reason=why)
