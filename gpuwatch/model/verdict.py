"""Whether a node or a GPU is fit for jobs, for `gpuwatch check`, `doctor`, the API and the pages."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from gpuwatch.model.finding import ACTION_RANK, SEVERITY_RANK, Alert, Finding, NextAction
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.kinds import traits_of
from gpuwatch.model.report import NodeReport

Health = Literal["healthy", "degraded", "drain", "unknown"]


class Verdict(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """It follows from the faults alone. Silences, maintenance and a scheduler's drain do not change it."""

    health: Health
    reason: str | None = None  # a sentence or two, unless it is healthy
    next_action: NextAction | None = None
    alert_id: str | None = None  # of the alert that `reason` comes from


HEALTHY = Verdict(health="healthy")
NOT_REPORTING = Verdict(health="unknown", reason="The node is not reporting.")


def health_of(finding: Finding) -> Health:
    """Only a fault of the machine counts, so nothing that a user's program does wrong can drain a node."""
    if finding.severity == "info" or not traits_of(finding.kind).affects_health:
        return "healthy"
    # A reset or a reboot needs an empty node, however mild the fault that asks for it.
    return "drain" if finding.severity == "critical" or finding.next_action in ("reset", "reboot") else "degraded"


def node_verdict(report: NodeReport | None, findings: Sequence[Finding]) -> Verdict:
    """A known reason to drain stands while the node cannot be read, but nothing milder does."""
    if report and report.driver_problem and report.is_released:  # a repair may be under way
        return Verdict(health="unknown", reason=report.driver_problem.message)
    verdict = _worst(findings)
    if verdict.health == "drain":
        return verdict
    if report is None:
        return NOT_REPORTING
    return Verdict(health="unknown", reason=report.blindness) if report.blindness else verdict


def gpu_verdict(report: NodeReport, findings: Sequence[Finding], gpu: Gpu) -> Verdict:
    """From the faults that name this GPU. A sound card on a node that must be drained is still healthy."""
    verdict = _worst(finding for finding in findings if gpu.uuid in finding.gpu_uuids)
    is_unread = report.is_released or gpu.fault or (gpu.allocations is None and gpu.memory_total is None)
    if is_unread and verdict.health != "drain":
        return Verdict(health="unknown", reason=f"GPU {gpu.index} cannot be read.")
    return verdict


def _worst(findings: Iterable[Finding]) -> Verdict:
    faults = [finding for finding in findings if health_of(finding) != "healthy"]
    if not faults:
        return HEALTHY
    # Ties go to the lowest GPU, so that the reason which a scheduler shows does not change from one check to the next.
    worst = min(
        faults,
        key=lambda f: (health_of(f) != "drain", -SEVERITY_RANK[f.severity], -ACTION_RANK[f.next_action], f.gpus, f.key),
    )
    return Verdict(
        health=health_of(worst),
        reason=worst.summary,
        next_action=worst.next_action or "inspect",  # an agent of release 0.1.0 names no action
        alert_id=worst.id if isinstance(worst, Alert) else None,
    )
