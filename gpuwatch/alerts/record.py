"""An alert record: the alert, its changes, and what is pending for each receiver and was last sent to it."""

from itertools import groupby
from typing import Literal, NamedTuple

from msgspec import Struct, field, structs

from gpuwatch.model.finding import SEVERITY_RANK, Alert, Severity

# A `missed` alert fired and resolved before the receiver was notified. `reminder` and `digest` fall due by time alone.
Event = Literal["firing", "resolved", "missed", "reminder", "digest"]
Pace = Literal["at_once", "digest"]

SendReason = Literal[
    "first_notification", "severity_raised", "resolved", "fired_and_resolved", "repeat_interval", "daily_digest"
]
SkipReason = Literal["unchanged", "abandoned", "inhibited", "silenced", "info", "no_route", "too_brief"]

_MAX_CHANGES = 50  # a job whose helpers come and go changes its pids without end

_PENDING_EVENTS: dict[SendReason | SkipReason, Event] = {
    "first_notification": "firing",
    "severity_raised": "firing",
    "resolved": "resolved",
    "fired_and_resolved": "missed",
}


class Now(NamedTuple):
    """`tick` is monotonic time, which waits are counted in. `wall` is Unix time, which is shown and stored."""

    wall: float
    tick: float

    def tick_of(self, wall: float) -> float:
        """Converts a stored time after a restart. A time in the future counts as now."""
        return self.tick - max(0.0, self.wall - wall)


class Change(Struct, frozen=True):
    """One step in an alert's life."""

    time: float
    state: Literal["firing", "resolved"]
    severity: Severity
    pids: tuple[int, ...]


class Delivery(Struct, kw_only=True, omit_defaults=True):
    """The state of one alert at one receiver. `name=` gives the key that release 0.1.0 stored."""

    pace: Pace | None = None  # None once no route leads to this receiver any more
    pending: Event | None = field(default=None, name="owed")
    queued_at: float = 0
    queued_tick: float = 0
    notified: Alert | None = field(default=None, name="told")  # the alert as it was last sent
    notified_at: float = field(default=0, name="told_at")
    notified_tick: float = field(default=0, name="told_tick")
    notified_in_digest: bool = field(default=False, name="told_in_digest")
    notified_reason: SendReason | None = None
    previewed: bool = False  # `notified` was only logged, in preview mode
    to_owner: bool = False  # it is for one person, whose few mails a day are not spent on resolutions
    to_chat: bool = False  # people read it as news, whereas a program must be told of every resolution
    # When a silenced problem comes back as another alert, a chat is sent the later alert's resolution and not the
    # earlier one's. The first of these marks the earlier delivery, and the second the later.
    recurred: bool = False
    is_recurrence: bool = False

    @property
    def awaits_digest(self) -> bool:
        """A resolution is sent at once even on a digest route, since it follows a notification of its own."""
        return self.pace == "digest" and self.pending != "resolved"


class AlertRecord(Struct, kw_only=True, omit_defaults=True, eq=False):
    """Stored as one row, so that a transition and its pending notifications are committed together."""

    alert: Alert
    changes: list[Change] = []
    deliveries: dict[str, Delivery] = {}  # by `delivery_name`
    silenced_by: str | None = None  # a silence's id
    inhibited_by: str | None = None  # another alert's id
    # The alert manager resolved it because its source stopped listing it. The source may yet report it as firing.
    presumed: bool = False
    # Nothing more is to be sent, because its node was retired or it could not be delivered for too long.
    abandoned: bool = False

    @property
    def may_recur(self) -> bool:
        """Whether it is a job's alert that resolved under a silence, as when its program is being restarted."""
        return bool(self.silenced_by and self.alert.job) and self.alert.state == "resolved"

    @property
    def muted(self) -> bool:
        return bool(self.silenced_by or self.inhibited_by)

    @property
    def is_open(self) -> bool:
        return self.alert.state == "firing" or any(delivery.pending for delivery in self.deliveries.values())

    def add_step(self, alert: Alert, is_late: bool = False) -> bool:
        """Adds a revision to the timeline, and returns whether that changed. A late one comes from an agent's spool."""
        step, before = Change(alert.time, alert.state, alert.severity, alert.pids), self.changes
        steps = [*before, step]
        if is_late and before:
            steps = [*sorted([*before[:-1], step], key=lambda each: each.time), before[-1]]
        # A fault that gains a symptom or hits another job has a new revision, which is no step of its timeline.
        self.changes = [next(alike) for _, alike in groupby(steps, lambda each: structs.replace(each, time=0))]
        if len(self.changes) > _MAX_CHANGES:
            del self.changes[1]
        return self.changes != before

    def is_stale(self, down_nodes: frozenset[str]) -> bool:
        """An agent's alert is not updated while its node is down. The hub's alerts about that node still are."""
        return self.alert.source == "agent" and self.alert.node in down_nodes


def delivery_name(receiver: str, user: str | None) -> str:
    """A receiver that writes to owners has a delivery for each, so that one's failure is not another's."""
    return f"{receiver}:{user}" if user else receiver


def split_delivery_name(name: str) -> tuple[str, str | None]:
    receiver, _, user = name.partition(":")
    return receiver, user or None


def decide(record: AlertRecord, delivery: Delivery, group_wait: float) -> SendReason | SkipReason:
    """Compares the alert with the receiver's last notification, as Alertmanager's dedup stage does.

    This says whether there is anything to send. When it is sent is up to the receiver's scheduler.
    """
    alert, last = record.alert, delivery.notified
    if last and not _has_changed(alert, last, delivery.notified_in_digest):
        return "unchanged"
    if last and delivery.to_owner and alert.state == "resolved":
        return "unchanged"
    if record.abandoned:
        return "abandoned"
    if (last or delivery.is_recurrence) and alert.state == "resolved":
        # A resolution is sent even if it is muted, so that nobody is left believing that it still fires.
        return "silenced" if delivery.recurred else "resolved"
    if record.muted:
        return "inhibited" if record.inhibited_by else "silenced"
    if delivery.pace is None:
        return "info" if alert.severity == "info" else "no_route"
    if alert.state == "firing":
        return "severity_raised" if last and last.state == "firing" else "first_notification"
    return "too_brief" if 0 <= alert.time - alert.started_at < group_wait else "fired_and_resolved"


def pending_event(record: AlertRecord, delivery: Delivery, group_wait: float) -> Event | None:
    return _PENDING_EVENTS.get(decide(record, delivery, group_wait))


def send_reason(alert: Alert, last: Alert | None, in_digest: bool) -> SendReason:
    """Why `alert` was sent, when `last` had been sent before it."""
    if in_digest:
        return "daily_digest"
    was_firing = last is not None and last.state == "firing"
    if alert.state == "resolved":
        return "resolved" if was_firing else "fired_and_resolved"
    if last and was_firing:
        return "severity_raised" if _has_changed(alert, last, in_digest=False) else "repeat_interval"
    return "first_notification"


def _has_changed(alert: Alert, last: Alert, in_digest: bool) -> bool:
    if alert.state == "resolved":
        return last.state == "firing" and not in_digest  # the next digest just leaves it out
    return last.state == "resolved" or SEVERITY_RANK[alert.severity] > SEVERITY_RANK[last.severity]
