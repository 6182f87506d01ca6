"""Which receivers an alert goes to, and whether at once or in the daily digest."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuwatch.alerts.record import Pace
from gpuwatch.config.alerting import AlertRoute, NotifySettings
from gpuwatch.model.finding import Alert
from gpuwatch.patterns import node_matches

_DEFAULT_ROUTE = AlertRoute()


class RouteTarget(NamedTuple):
    """A receiver, as far as routing needs to know it."""

    name: str
    routed_as: str  # Alertmanager's replicas share one name in routes
    takes_digest: bool


def route(alert: Alert, settings: NotifySettings, targets: Iterable[RouteTarget]) -> dict[str, Pace]:
    if alert.severity == "info":
        return {}
    chosen = next((route for route in settings.routes if _matches(route, alert)), _DEFAULT_ROUTE)
    digest = chosen.digest
    if digest is None:
        digest = alert.kind in settings.digest_kinds and alert.severity != "critical"
    return {
        target.name: "digest" if digest and target.takes_digest else "at_once"
        for target in targets
        if target.routed_as in chosen.to
    }


def _matches(route: AlertRoute, alert: Alert) -> bool:
    accounts = (alert.job.account, alert.job.namespace) if alert.job else ()
    return (
        (not route.severities or alert.severity in route.severities)
        and (not route.kinds or alert.kind in route.kinds)
        and (not route.users or any(user in route.users for user in alert.users))
        and (not route.accounts or any(account in route.accounts for account in accounts))
        and (not route.nodes or any(node_matches(alert.node, pattern) for pattern in route.nodes))
    )
