"""Which receivers an alert goes to, and whether at once or in the daily digest."""

from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from gpuwatch.alerts.owners import owners_of
from gpuwatch.alerts.record import Pace, delivery_name
from gpuwatch.config.alerting import DEFAULT_RECEIVERS, AlertRoute, NotifySettings
from gpuwatch.model.finding import Alert
from gpuwatch.model.job import Job
from gpuwatch.patterns import compile_pattern, node_matches

_DEFAULT_ROUTE = AlertRoute()
_NO_JOB = Job(kind="", id="")


class RouteTarget(NamedTuple):
    """A receiver, as far as routing needs to know it."""

    name: str
    routed_as: str  # Alertmanager's replicas share one name in routes
    is_chat: bool  # a channel that people read, which takes digests
    address_of: Callable[[str], str | None] | None = None  # given by a receiver that writes to each owner
    by_default: bool = True  # it gets the alerts for which no route names receivers


def route(
    alert: Alert, settings: NotifySettings, targets: Iterable[RouteTarget], opted_out: Container[str] = ()
) -> dict[str, Pace]:
    """By `delivery_name`. `opted_out` are the users who want no mail."""
    if alert.severity == "info":
        return {}
    chosen = next((route for route in settings.routes if _matches(route, alert)), _DEFAULT_ROUTE)
    digest = chosen.digest
    if digest is None:
        digest = alert.kind in settings.digest_kinds and alert.severity != "critical"
    return {
        delivery_name(target.name, user): "digest" if digest and target.is_chat else "at_once"
        for target in targets
        if target.routed_as in chosen.to and (target.by_default or chosen.to != DEFAULT_RECEIVERS)
        for user in _recipients(alert, target)
        if user not in opted_out
    }


def _recipients(alert: Alert, target: RouteTarget) -> Iterable[str | None]:
    return [user for user in owners_of(alert) if target.address_of(user)] if target.address_of else [None]


def _matches(route: AlertRoute, alert: Alert) -> bool:
    job = alert.job or _NO_JOB
    return (
        (not route.severities or alert.severity in route.severities)
        and (not route.kinds or alert.kind in route.kinds)
        and (not route.users or any(user in route.users for user in alert.users))
        and (not route.accounts or job.account in route.accounts or job.namespace in route.accounts)
        and (not route.namespaces or _any_matches(route.namespaces, job.namespace))
        and (not route.workloads or _any_matches(route.workloads, job.workload, job.workload_id))
        and route.labels.items() <= (job.labels or {}).items()
        and (not route.nodes or any(node_matches(alert.node, pattern) for pattern in route.nodes))
    )


def _any_matches(patterns: Iterable[str], *names: str | None) -> bool:
    return any(compile_pattern(pattern).matches(name.lower()) for name in names if name for pattern in patterns)
