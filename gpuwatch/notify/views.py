"""What the API, the page and /metrics are shown of alerts and their delivery."""

from typing import Literal

from msgspec import Struct, structs

from gpuwatch.alerts.case import Case, Change, Delivery
from gpuwatch.model.finding import Alert
from gpuwatch.model.kinds import title_of

DeliveryStatus = Literal[
    "delivered", "waiting", "silenced", "inhibited", "digest", "info", "preview", "no_destination", "refused", "skipped"
]


class AlertView(Alert, frozen=True, kw_only=True, omit_defaults=True):
    """An alert in the contract's shape, with how it stands here."""

    title: str
    stale: bool  # its node is down, so this is the last that was known
    silenced: bool
    silenced_by: str | None  # a silence's id
    inhibited: bool
    inhibited_by: str | None  # an alert's id


class DeliveryView(Struct, frozen=True, kw_only=True):
    """Whether one destination has heard the latest about an alert, or why not."""

    destination: str | None  # null if the reason holds for all
    status: DeliveryStatus
    detail: str  # a sentence for people
    sent_at: float | None = None  # when it was last told anything about this alert


class AlertDetail(AlertView, frozen=True, kw_only=True, omit_defaults=True):
    changes: list[Change]
    deliveries: list[DeliveryView]


class DestinationHealth(Struct, kw_only=True):
    name: str
    type: str  # slack, alertmanager or webhook
    queued: int = 0  # alerts that it has yet to hear of, leaving out those kept for the digest
    sent: int = 0  # messages since the daemon started
    failed: int = 0  # attempts since the daemon started
    last_sent_at: float | None = None
    last_error: str | None = None  # null once a message gets through
    last_error_at: float | None = None
    refused: bool = False  # its last answer was one that trying again does not mend


class ManagerHealth(Struct, frozen=True, kw_only=True):
    storage_ok: bool
    storage_error: str | None
    preview: bool
    destinations: list[DestinationHealth]


def alert_view(case: Case, stale: frozenset[str]) -> AlertView:
    alert = case.alert
    return AlertView(
        **structs.asdict(alert),
        title=title_of(alert.kind),
        stale=alert.state == "firing" and alert.node in stale and alert.source == "agent",
        silenced=case.silenced_by is not None,
        silenced_by=case.silenced_by,
        inhibited=case.inhibited_by is not None,
        inhibited_by=case.inhibited_by,
    )


def alert_detail(case: Case, stale: frozenset[str], destinations: list[DestinationHealth]) -> AlertDetail:
    errors = {destination.name: destination.last_error for destination in destinations}
    deliveries = []
    for name, delivery in sorted(case.deliveries.items()):
        status, detail = _standing(case, delivery, errors.get(name))
        sent_at = delivery.told_at if delivery.told and not delivery.previewed else None
        deliveries.append(DeliveryView(destination=name, status=status, detail=detail, sent_at=sent_at))
    if not deliveries and case.alert.severity == "info":
        deliveries.append(DeliveryView(destination=None, status="info", detail="Info is shown and never sent."))
    elif not deliveries:
        detail = "No route sends it to a destination that is set up." if destinations else "No destination is set up."
        deliveries.append(DeliveryView(destination=None, status="no_destination", detail=detail))
    return AlertDetail(**structs.asdict(alert_view(case, stale)), changes=list(case.changes), deliveries=deliveries)


def _standing(case: Case, delivery: Delivery, error: str | None) -> tuple[DeliveryStatus, str]:
    if delivery.refusal:
        return "refused", f"{delivery.refusal}."
    if delivery.owed and delivery.owed != "resolved" and delivery.pace == "digest":
        return "digest", "It will be in the next daily digest."
    if delivery.owed:
        return "waiting", f"{error}; trying again." if error else "Waiting for related alerts to share the message."
    if delivery.told and delivery.previewed:
        return "preview", "Preview mode is on: the message was logged and not sent."
    if delivery.told and delivery.told_in_digest:
        return "delivered", "It was in the daily digest."
    if delivery.told:
        return "delivered", f"Told that it {'is firing' if delivery.told.state == 'firing' else 'has resolved'}."
    return _why_untold(case, delivery)


def _why_untold(case: Case, delivery: Delivery) -> tuple[DeliveryStatus, str]:
    if case.inhibited_by:
        return "inhibited", f"Not sent: it is a symptom of alert {case.inhibited_by}."
    if case.silenced_by:
        return "silenced", f"Not sent: silence {case.silenced_by} covers it."
    if case.abandoned:
        return "skipped", "Not sent: its node was retired, or the destination stayed out of reach for too long."
    if case.alert.severity == "info":
        return "info", "Info is shown and never sent."
    if delivery.pace is None:
        return "no_destination", "No route sends it here any more."
    return "skipped", "Not sent: it resolved before its message was due."
