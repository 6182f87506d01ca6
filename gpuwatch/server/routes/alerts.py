"""Alerts, firing and past."""

import math
from typing import Annotated

from msgspec import Meta
from werkzeug.exceptions import NotFound

from gpuwatch.alerts.search import Search
from gpuwatch.errors import UserError
from gpuwatch.model.finding import Severity
from gpuwatch.notify.listing import AlertPage, StateFilter
from gpuwatch.notify.manager import AlertManager
from gpuwatch.notify.views import AlertDetail, with_causes
from gpuwatch.priority import priority
from gpuwatch.server.routing import PageQuery, Routes

routes = Routes()

_Filter = Annotated[str, Meta(max_length=300)]


class AlertQuery(PageQuery, kw_only=True):
    state: Annotated[StateFilter, Meta(description="Resolved alerts are kept for as long as history.")] = "firing"
    node: Annotated[
        _Filter | None, Meta(description="Any node that it concerns: names, wildcards or a Slurm host list.")
    ] = None
    user: Annotated[_Filter | None, Meta(description="One of the users that it is about.")] = None
    concerns: Annotated[_Filter | None, Meta(description="A user whom it is about, or puts at risk.")] = None
    job: Annotated[_Filter | None, Meta(description="A job's id, array id, group, pod or name.")] = None
    or_at_risk: Annotated[bool, Meta(description="With a job's id, also those that put that job at risk.")] = False
    gpu: Annotated[_Filter | None, Meta(description="A GPU's index or UUID.")] = None
    kind: Annotated[_Filter | None, Meta(description="A kind of finding, such as stray_context.")] = None
    severity: Annotated[Severity | None, Meta(description="Exactly this severity.")] = None
    since: Annotated[float | None, Meta(description="It was firing at or after this Unix time.")] = None
    until: Annotated[float | None, Meta(description="It was firing at or before this Unix time.")] = None
    q: Annotated[_Filter, Meta(description="Words in its names, pids or summary; a severity; or `GPU 7`.")] = ""


@routes.get("/api/v1/alerts")
def list_alerts(alerts: AlertManager, query: AlertQuery) -> AlertPage:
    """The alerts that are firing, the most harmful first. Resolved ones, if asked for, follow from the latest back."""
    since = -math.inf if query.since is None else query.since
    until = math.inf if query.until is None else query.until
    if not since <= until:
        raise UserError("since and until must be Unix times, in that order")
    search = Search(
        node=query.node,
        user=query.user,
        concerns=query.concerns,
        job=query.job,
        or_at_risk=query.or_at_risk,
        gpu=query.gpu,
        kind=query.kind,
        severity=query.severity,
        since=since,
        until=until,
        text=query.q,
    )
    with priority.urgent():
        return alerts.search(search, query.state, query.limit, query.cursor)


@routes.get("/api/v1/alerts/<alert_id>")
def show_alert(alerts: AlertManager, alert_id: str) -> AlertDetail:
    """One alert, with its changes, and whether each receiver was notified, and why or why not."""
    detail = find_alert(alerts, alert_id)
    silence = next((silence for silence in alerts.silences() if silence.id == detail.silenced_by), None)
    return with_causes(detail, silence, alerts.detail(detail.inhibited_by) if detail.inhibited_by else None)


def find_alert(alerts: AlertManager, alert_id: str) -> AlertDetail:
    detail = alerts.detail(alert_id)
    if detail is None:
        raise NotFound("There is no such alert. It may be older than the history that is kept.")
    return detail
