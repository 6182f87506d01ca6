"""Works out one receiver's next notification, and backs off when it fails. It only reads the alert store."""

import logging
import math
import random
import secrets
from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from typing import NamedTuple

from gpuwatch.alerts.grouping import Entry, Plan
from gpuwatch.alerts.mailbox import SentMail
from gpuwatch.alerts.messages import Announcement, Message, MessageStatus
from gpuwatch.alerts.record import AlertRecord, Now
from gpuwatch.alerts.store import AlertStore
from gpuwatch.model.finding import Alert
from gpuwatch.model.notice import Notice
from gpuwatch.notify.notification import Notification, compose, note
from gpuwatch.notify.receivers.base import Outcome, Receiver, SendResult
from gpuwatch.notify.views import DestinationHealth, Failure
from gpuwatch.text import shortened

log = logging.getLogger(__name__)

# Each delay doubles with every further failure of its sort, up to the receiver's `max_retry_seconds`.
_FIRST_RETRY_SECONDS = 1
_MAX_RETRY_AFTER_FAULT_SECONDS = 60  # the longest that an alert waits once its receiver is back
# A refusal can pass by itself, as when a proxy in front of the receiver answers 404 while it is redeployed.
_FIRST_RETRY_AFTER_REFUSAL_SECONDS = 30
# Every retry of an unanswered notification may post another copy. This makes 2 minutes with the default timeout.
_FIRST_RETRY_AFTER_NO_ANSWER_TIMEOUTS = 12
# A new alert is tried at once on a receiver that refuses, since it may be mended, but no more often than this.
_MIN_GAP_WHILE_REFUSED_SECONDS = 2
_MAX_LOGGED_CHARACTERS, _MAX_LOGGED_IDS = 4000, 100


class Attempt(NamedTuple):
    """A notification that is due, with what it was made from."""

    receiver: Receiver
    notification: Notification
    tick: float
    records: list[AlertRecord]
    announcement: Announcement | None = None
    notices: Sequence[Notice] = ()
    mail: SentMail | None = None  # what it counts as against its recipient's daily limit

    def send(self) -> SendResult:
        try:
            return self.receiver.send(self.notification)
        except Exception as error:
            log.exception("delivery to %s failed unexpectedly", self.receiver.name)
            return SendResult("failed", f"Sending failed unexpectedly ({type(error).__name__}); the log has more")

    def as_message(self, result: SendResult | None) -> Message:
        """Its entry in the message log. `result` is None for a preview."""
        notification = self.notification
        status: MessageStatus = "preview"
        if result:
            status = "refused" if result.outcome == "rejected" else result.outcome
        return Message(
            id=secrets.token_hex(8),
            time=notification.time,
            destination=self.receiver.name,
            recipient=notification.recipient,
            event=notification.event,
            status=status,
            error=result.error if result else None,
            text=shortened(notification.as_text(), _MAX_LOGGED_CHARACTERS),
            alert_count=len(notification.alerts),
            alert_ids=tuple(alert.id for alert in notification.alerts[:_MAX_LOGGED_IDS]),
        )


def _subject(item: Alert | Announcement) -> Hashable:
    """What a failure is remembered by. An alert that resolves or changes its severity is tried afresh."""
    return item.key if isinstance(item, Announcement) else (item.id, item.state, item.severity)


class Notifier:
    """Not thread-safe: the alert manager calls it under its lock."""

    def __init__(self, receiver: Receiver, store: AlertStore, now: Now) -> None:
        self.receiver = receiver
        self._store = store
        self._scheduler = receiver.new_scheduler(now)
        self._gap_ends = -math.inf
        self._outage: Failure | None = None  # delays every notification
        self._held: dict[Hashable, Failure] = {}  # delay only the alert, announcement or user that they are about
        self._health = DestinationHealth(name=receiver.name, type=receiver.type)
        if (last := store.last_message(receiver.name)) and last.error and not last.cleared:
            self._health.last_error, self._health.last_error_at = last.error, last.time
        self._hold_unanswered(now)

    @property
    def is_failing(self) -> bool:
        return self._health.last_error is not None

    def replace_receiver(self, receiver: Receiver) -> None:
        """After a reload, which is how an admin says that a refusal is mended."""
        if receiver.endpoint != self.receiver.endpoint:
            self._outage, self._health.last_error, self._health.refused = None, None, False
        if self._outage and self._outage.outcome == "refused":
            self._outage = None
        self.receiver = receiver
        self._held = {subject: failure for subject, failure in self._held.items() if failure.outcome == "unanswered"}

    def retry_now(self, now: Now) -> None:
        """With nothing left to try, no success would ever end the last error, so this takes the admin's word."""
        self._outage, self._held = None, {}
        attempt = self.next_attempt(now._replace(tick=max(now.tick, self._gap_ends)))
        if not isinstance(attempt, Attempt):
            self._health.last_error, self._health.refused = None, False

    def next_attempt(self, now: Now) -> Attempt | float:
        """The notification that is due, or else the seconds until one may be."""
        if (wait := self._blocked_until(now) - now.tick) > 0:
            return wait
        plan = min(self._plans(self._unheld_entries(now), now), key=lambda plan: plan.wait, default=None)
        if plan and plan.wait <= 0:
            records = plan.records[: self.receiver.max_alerts]
            alerts = [record.alert for record in records]
            previous = [record.deliveries[self.receiver.name].notified for record in records]
            notification = compose(plan.event, alerts, self.receiver.settings.server.external_url, now.wall)
            return Attempt(self.receiver, notification._replace(last_notified=previous), now.tick, records)
        for item in self._store.announcements.values() if self.receiver.takes_announcements else ():
            if not item.done and not self._is_held(_subject(item), now):
                return Attempt(self.receiver, note(item.title, item.lines, now.wall), now.tick, [], item)
        return min(plan.wait if plan else math.inf, self._first_release(now) - now.tick)

    def note_delivered(self, attempt: Attempt, now: Now) -> None:
        """Also for a preview, which is paced as the real notification would be."""
        self._scheduler.note_sent(attempt.notification.alerts, self._store.settings, now)

    def note_result(self, attempt: Attempt, result: SendResult, now: Now) -> None:
        if result.error and attempt.receiver.endpoint != self.receiver.endpoint:
            return  # a reload replaced the endpoint meanwhile, and the new one has not failed
        health = self._health
        if result.error and result.error != health.last_error:
            log.warning("%s: %s; trying again", self.receiver.name, result.error)
        health.last_error, health.refused = result.error, result.outcome in ("refused", "rejected")
        self._gap_ends = now.tick + self.receiver.min_gap_seconds
        subjects = self._subjects(attempt)
        earlier = [self._held.pop(subject, None) for subject in subjects]
        outage, self._outage = self._outage, None
        if result.outcome == "sent":
            health.sent += 1
            return
        health.failed, health.last_error_at = health.failed + 1, attempt.notification.time
        if result.outcome in ("rejected", "unanswered"):
            cutoff = now.tick - self.receiver.max_retry_seconds
            self._held = {subject: failure for subject, failure in self._held.items() if failure.retry_tick > cutoff}
            self._held |= dict.fromkeys(subjects, self._failure(attempt, result, earlier, now))
        else:
            # A new alert starts the back-off after a refusal again, so that its first retry comes as soon as any.
            has_new = result.outcome == "refused" and outage and self._queued_since(outage.tick)
            self._outage = self._failure(attempt, result, [None if has_new else outage], now)

    def failure_of(self, alert: Alert, user: str | None) -> Failure | None:
        """The failed attempt that this alert is waiting out."""
        return self._held.get(_subject(alert)) or self._outage

    def plan_of(self, record: AlertRecord, user: str | None, now: Now) -> Plan | None:
        plans = self._plans(self._unheld_entries(now), now)
        return next((plan for plan in plans if record in plan.records), None)

    def health(self, now: Now) -> DestinationHealth:
        health = copy(self._health)
        health.queued = sum(bool(delivery.pending and not delivery.awaits_digest) for _, delivery in self._entries())
        health.last_sent_at = self._store.last_sent_at.get(self.receiver.name)
        retry_tick = self._outage.retry_tick if self._outage else self._first_release(now)
        if now.tick < retry_tick < math.inf:
            health.next_attempt_at = now.wall + retry_tick - now.tick
        return health

    def _hold_unanswered(self, now: Now) -> None:
        """After a restart, what may have arrived waits out the first back-off before it is sent again."""
        for message in self._store.messages:
            if (message.destination, message.status) != (self.receiver.name, "unanswered"):
                continue
            tick = now.tick_of(message.time)
            if (retry_tick := tick + self._retry_delay("unanswered", 1)) > now.tick:
                unchanged = [_subject(item) for item in self._unsent_parts(message) if item.time <= message.time]
                failure = Failure("unanswered", message.error or "", message.time, tick, 1, retry_tick)
                self._held |= dict.fromkeys([message.recipient] if message.recipient else unchanged, failure)

    def _unsent_parts(self, message: Message) -> Sequence[Alert | Announcement]:
        """A large message does not list all its alerts, so any that had been queued by its time counts as in it."""
        if message.event == "announcement":
            return [item for item in self._store.announcements.values() if not item.done]
        lists_all = len(message.alert_ids) == message.alert_count
        return [
            record.alert
            for record, delivery in self._entries()
            if delivery.pending
            and (record.alert.id in message.alert_ids if lists_all else delivery.queued_at <= message.time)
        ]

    def _subjects(self, attempt: Attempt) -> list[Hashable]:
        """What waits if the receiver rejects this attempt."""
        return [_subject(item) for item in (attempt.announcement, *attempt.notification.alerts) if item]

    def _failure(self, attempt: Attempt, result: SendResult, earlier: Iterable[Failure | None], now: Now) -> Failure:
        counts = (failure.in_a_row if failure and failure.outcome == result.outcome else 0 for failure in earlier)
        count = min(counts, default=0) + 1
        retry_tick = now.tick + max(self._retry_delay(result.outcome, count), result.retry_after or 0)
        return Failure(result.outcome, result.error or "", attempt.notification.time, attempt.tick, count, retry_tick)

    def _retry_delay(self, outcome: Outcome, failures: int) -> float:
        first: float = _FIRST_RETRY_AFTER_REFUSAL_SECONDS
        limit = self.receiver.max_retry_seconds
        if outcome == "failed":
            first, limit = _FIRST_RETRY_SECONDS, _MAX_RETRY_AFTER_FAULT_SECONDS
        elif outcome == "unanswered":
            first = _FIRST_RETRY_AFTER_NO_ANSWER_TIMEOUTS * self._store.settings.timeout
        # The jitter keeps a cluster's agents from all coming back at once.
        jitter = random.uniform(1, 1.25)
        return min(first * 2.0 ** min(failures - 1, 20) * jitter, limit / jitter)

    def _blocked_until(self, now: Now) -> float:
        if not (outage := self._outage):
            return self._gap_ends
        retry_tick = outage.retry_tick
        if outage.outcome == "refused":
            new_due = min((plan.wait for plan in self._plans(self._queued_since(outage.tick), now)), default=math.inf)
            retry_tick = min(retry_tick, max(now.tick + new_due, outage.tick + _MIN_GAP_WHILE_REFUSED_SECONDS))
        return max(self._gap_ends, retry_tick)

    def _plans(self, entries: list[Entry], now: Now) -> list[Plan]:
        return self._scheduler.plans(entries, self._store.stale, self._store.settings, now)

    def _entries(self) -> list[Entry]:
        name = self.receiver.name
        return [(record, record.deliveries[name]) for record in self._store.open.values() if name in record.deliveries]

    def _unheld_entries(self, now: Now) -> list[Entry]:
        entries = self._entries()
        return [e for e in entries if not self._is_held(_subject(e[0].alert), now)] if self._held else entries

    def _queued_since(self, tick: float) -> list[Entry]:
        return [
            (record, delivery)
            for record, delivery in self._entries()
            if delivery.pending and delivery.queued_tick > tick
        ]

    def _is_held(self, subject: Hashable, now: Now) -> bool:
        failure = self._held.get(subject)
        return failure is not None and failure.retry_tick > now.tick

    def _first_release(self, now: Now) -> float:
        return min((held.retry_tick for held in self._held.values() if held.retry_tick > now.tick), default=math.inf)
