"""What the API, the page and /metrics are shown of alerts and their delivery."""

from functools import partial
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from gpuwatch.alerts.grouping import Plan, WaitReason
from gpuwatch.alerts.record import (
    AlertRecord,
    Change,
    Now,
    SendReason,
    SkipReason,
    decide,
    send_reason,
    split_delivery_name,
)
from gpuwatch.alerts.silences import Silence
from gpuwatch.model.finding import Alert
from gpuwatch.model.kinds import title_of
from gpuwatch.notify.receivers.base import Outcome
from gpuwatch.text import named

DeliveryStatus = Literal[
    "delivered", "waiting", "silenced", "inhibited", "digest", "info", "preview", "no_destination", "refused", "skipped"
]
DeliveryReason = Literal[SendReason, SkipReason, WaitReason, "backoff", "no_receiver"]

_SENT: dict[SendReason, str] = {
    "first_notification": "Notified that it is firing.",
    "severity_raised": "Notified that its severity has risen.",
    "resolved": "Notified that it has resolved.",
    "fired_and_resolved": "Notified that it fired and has resolved.",
    "repeat_interval": "Reminded that it is still firing.",
    "daily_digest": "It was in the daily digest.",
}
_WAITING: dict[WaitReason, str] = {
    "group_wait": "Waiting for related alerts to share the message.",
    "group_interval": "This problem was just reported, so its further alerts are gathered into one message.",
    "flapping": "This problem keeps coming and going, so it is reported less often.",
    "storm": "Many messages were just sent, so the next ones are summed up.",
    "repeat_interval": "It will be in the next reminder.",
    "daily_digest": "It will be in the next daily digest.",
    "daily_limit": "This user has had the day's mails of this importance, so it goes with the next one.",
    "queued": "It is about to be sent.",
}
_NOT_SENT: dict[DeliveryReason, tuple[DeliveryStatus, str]] = {
    "inhibited": ("inhibited", "Not sent: it is a symptom of another alert."),
    "silenced": ("silenced", "Not sent: a silence covers it."),
    "abandoned": ("skipped", "Not sent: its node was retired, or the receiver stayed out of reach for too long."),
    "info": ("info", "Info is shown and never sent."),
    "no_route": ("no_destination", "No route sends it to a receiver that is set up."),
    "no_receiver": ("no_destination", "No receiver is set up."),
    "too_brief": ("skipped", "Not sent: it resolved before its message was due."),
}


class Failure(NamedTuple):
    """A failed attempt, and when the next may be made."""

    outcome: Outcome
    error: str
    time: float
    tick: float
    in_a_row: int  # failures with this outcome
    retry_tick: float


class AlertView(Alert, frozen=True, kw_only=True, omit_defaults=True):
    """An alert in the contract's shape, with how it stands here."""

    title: str
    stale: bool  # its node is down, so this is the last that was known
    silenced: bool
    silenced_by: str | None  # a silence's id
    inhibited: bool
    inhibited_by: str | None  # an alert's id


class DeliveryView(Struct, frozen=True, kw_only=True):
    """Whether one receiver has been notified of an alert's latest state, and why or why not."""

    destination: str | None  # the receiver's name; null if the reason holds for all
    recipient: str | None = None  # the user, for a mail
    status: DeliveryStatus
    reason: DeliveryReason  # why it was sent, is waiting, or is not sent
    detail: str  # a sentence for people
    sent_at: float | None = None  # when the receiver was last sent anything about this alert
    error_at: float | None = None  # when the attempt that `detail` speaks of failed
    next_attempt_at: float | None = None  # if nothing changes until then


class AlertDetail(AlertView, frozen=True, kw_only=True, omit_defaults=True):
    changes: list[Change]
    deliveries: list[DeliveryView]
    # What `silenced_by` and `inhibited_by` refer to, for as long as those are kept.
    silence: Silence | None = None
    inhibitor: Alert | None = None


class DestinationHealth(Struct, kw_only=True):
    """How one receiver is doing."""

    name: str
    type: str  # slack, alertmanager, webhook or email
    queued: int = 0  # alerts that are pending for it, leaving out those kept for the digest
    sent: int = 0  # messages since the daemon started
    failed: int = 0  # attempts since the daemon started
    last_sent_at: float | None = None
    last_error: str | None = None  # null once a message gets through
    last_error_at: float | None = None
    next_attempt_at: float | None = None  # while it is backing off
    refused: bool = False  # its last answer was a refusal, which someone probably has to mend


class ManagerHealth(Struct, frozen=True, kw_only=True):
    storage_ok: bool
    storage_error: str | None
    preview: bool
    destinations: list[DestinationHealth]


def alert_view(record: AlertRecord, stale: frozenset[str]) -> AlertView:
    alert, silenced_by, inhibited_by = record.alert, record.silenced_by, record.inhibited_by
    return AlertView(
        **structs.asdict(alert),
        title=title_of(alert.kind),
        stale=alert.state == "firing" and record.is_stale(stale),
        silenced=silenced_by is not None,
        silenced_by=silenced_by,
        inhibited=inhibited_by is not None,
        inhibited_by=inhibited_by,
    )


def alert_detail(
    record: AlertRecord, stale: frozenset[str], deliveries: list[DeliveryView], has_receivers: bool
) -> AlertDetail:
    if not deliveries:
        reason: DeliveryReason = "no_route" if has_receivers else "no_receiver"
        deliveries = [_not_sent(None, "info" if record.alert.severity == "info" else reason)]
    return AlertDetail(**structs.asdict(alert_view(record, stale)), changes=list(record.changes), deliveries=deliveries)


def with_causes(detail: AlertDetail, silence: Silence | None, inhibitor: Alert | None) -> AlertDetail:
    """Adds the alert's silence and its inhibitor, and names them in the deliveries that they hold back."""
    sentences = {}
    if silence:
        action = "put its node in maintenance" if silence.maintenance else "silenced it"
        sentences["silenced"] = f"Not sent: {silence.author} {action}: {silence.reason}"
    if inhibitor:
        inhibitor = Alert(**{name: getattr(inhibitor, name) for name in Alert.__struct_fields__})  # without its details
        place = f"{inhibitor.node}, {named('GPU', inhibitor.gpus)}" if inhibitor.gpus else inhibitor.node
        sentences["inhibited"] = f"Not sent: it is a symptom of {title_of(inhibitor.kind)} on {place}."
    deliveries = [structs.replace(one, detail=sentences.get(one.status, one.detail)) for one in detail.deliveries]
    return structs.replace(detail, silence=silence, inhibitor=inhibitor, deliveries=deliveries)


def delivery_view(
    record: AlertRecord, name: str, failure: Failure | None, plan: Plan | None, group_wait: float, now: Now
) -> DeliveryView:
    """`failure` and `plan` are what the receiver's notifier has for a pending alert."""
    delivery, (receiver, user) = record.deliveries[name], split_delivery_name(name)
    sent_at = delivery.notified_at if delivery.notified and not delivery.previewed else None
    view = partial(DeliveryView, destination=receiver, recipient=user, sent_at=sent_at)
    wait = max(0, plan.wait if plan else 0)
    # An earlier failure is beside the point for an alert that is waiting for the digest anyway.
    if failure and not (delivery.awaits_digest and wait > 0):
        refused = failure.outcome in ("refused", "rejected")
        # A new alert does not sit out a refusal, except in a mail.
        is_new = failure.outcome == "refused" and delivery.queued_tick > failure.tick and not user
        return view(
            status="refused" if refused else "waiting",
            reason="backoff",
            detail=f"{failure.error}." if refused else f"{failure.error}; trying again.",
            error_at=failure.time,
            next_attempt_at=now.wall + (wait if is_new else max(wait, failure.retry_tick - now.tick)),
        )
    if delivery.pending:
        waiting = plan.reason if plan and wait else "queued"
        status: DeliveryStatus = "digest" if delivery.awaits_digest else "waiting"
        return view(status=status, reason=waiting, detail=_WAITING[waiting], next_attempt_at=now.wall + wait)
    decision = decide(record, delivery, group_wait)
    if not delivery.notified or decision != "unchanged":
        # A closed record is not decided again, though `group_wait` may have been shortened since.
        not_sent = _not_sent(receiver, decision if decision in _NOT_SENT else "too_brief")
        return structs.replace(not_sent, recipient=user, sent_at=sent_at)
    # Release 0.1.0 stored no reason.
    sent = delivery.notified_reason or send_reason(delivery.notified, None, delivery.notified_in_digest)
    if delivery.previewed:
        return view(status="preview", reason=sent, detail="Preview mode is on: the message was logged and not sent.")
    return view(status="delivered", reason=sent, detail=_SENT[sent])


def _not_sent(receiver: str | None, reason: DeliveryReason) -> DeliveryView:
    status, detail = _NOT_SENT[reason]
    return DeliveryView(destination=receiver, status=status, reason=reason, detail=detail)
