"""Which alerts are only symptoms of another that concerns their node, and so are not sent."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from gpuwatch.alerts.lifecycle import open_alert
from gpuwatch.model.finding import SEVERITY_RANK, Alert, Finding

AnyFinding = TypeVar("AnyFinding", bound=Finding)

# Symptoms clear up to 90 s after their cause, and must not be sent in between.
INHIBITS_AFTER_RESOLVING_SECONDS = 120


def _same_gpu(cause: Alert, symptom: Alert) -> bool:
    return not set(cause.gpu_uuids).isdisjoint(symptom.gpu_uuids)


def _same_job(cause: Alert, symptom: Alert) -> bool:
    """Two alerts without a job have nothing in common. A group may come from variables, so it needs a common user."""
    if not cause.job or not symptom.job or cause.job.run != symptom.job.run:
        return False
    are_strangers = cause.users and symptom.users and set(cause.users).isdisjoint(symptom.users)
    return cause.job.id == symptom.job.id or not are_strangers


def _same_gpu_and_job(cause: Alert, symptom: Alert) -> bool:
    return _same_gpu(cause, symptom) and _same_job(cause, symptom)


def _broken_gpu(cause: Alert, symptom: Alert) -> bool:
    """A card that only shows wear explains nothing. A dead one also stalls its jobs' ranks on other cards."""
    whole_driver = not cause.gpu_uuids
    hit = symptom.job is not None and any(other.job and other.job.id == symptom.job.id for other in cause.at_risk)
    return cause.severity == "critical" and (whole_driver or _same_gpu(cause, symptom) or hit)


def _same_link(cause: Alert, symptom: Alert) -> bool:
    """The alert about a node's network ports names no GPU."""
    if symptom.reason == "network_link":
        return not cause.gpu_uuids
    return symptom.reason in ("pcie_link", "nvlink") and _same_gpu(cause, symptom)


def _out_of_date(cause: Alert, symptom: Alert) -> bool:
    """Nothing current is known of a node that is down.

    A hardware fault may be why it is down, and what has resolved came from the node's spool, so both are still news.
    """
    return cause.state == symptom.state == "firing" and symptom.kind not in (cause.kind, "hardware_fault")


class _Rule(NamedTuple):
    symptoms: tuple[str, ...] | None  # None stands for every kind
    related: Callable[[Alert, Alert], bool]


_IDLE = ("idle_holder", "idle_allocation", "low_utilization")
_SLOW = (*_IDLE, "straggler")
_RULES = {
    "node_down": _Rule(None, _out_of_date),
    "hardware_fault": _Rule(
        ("monitor_blind", "stalled_job", "kernel_fault", "throttled", "link_degraded", "orphan_memory", *_SLOW),
        _broken_gpu,
    ),
    "fabric_fault": _Rule(("link_degraded", "stalled_job", *_SLOW), _broken_gpu),
    "throttled": _Rule(
        ("straggler",), lambda cause, symptom: symptom.reason == "slow_clock" and _same_gpu(cause, symptom)
    ),
    "link_degraded": _Rule(("straggler",), _same_link),
    "driver_mismatch": _Rule(("monitor_blind",), lambda cause, symptom: True),
    "oom_risk": _Rule(("memory_leak",), _same_gpu_and_job),
    "unassigned_gpu": _Rule(("stray_context",), _same_gpu_and_job),
    "stalled_job": _Rule(("stalled_job", *_SLOW), _same_job),
}


def can_inhibit(alert: Alert) -> bool:
    return alert.severity != "info" and alert.kind in _RULES


def inhibitor(alert: Alert, causes: Iterable[Alert]) -> Alert | None:
    """The alert among `causes`, which all concern its node, that explains this one."""
    return next((cause for cause in causes if _explains(cause, alert)), None)


def without_symptoms(findings: Sequence[AnyFinding]) -> list[AnyFinding]:
    """Leaves out those of one node's findings that would be inhibited if they were alerts."""
    alerts = [one if isinstance(one, Alert) else open_alert(one, node="", time=0) for one in findings]
    causes = list(filter(can_inhibit, alerts))
    return [finding for finding, alert in zip(findings, alerts, strict=True) if not inhibitor(alert, causes)]


def _explains(cause: Alert, alert: Alert) -> bool:
    if cause.kind == alert.kind and (cause.source, alert.source) != ("hub", "agent"):
        return False  # only the hub's view of a whole job replaces what each of its nodes found
    rule = _RULES.get(cause.kind)
    return (
        rule is not None
        and (rule.symptoms is None or alert.kind in rule.symptoms)
        and SEVERITY_RANK[cause.severity] >= SEVERITY_RANK[alert.severity]
        and rule.related(cause, alert)
    )
