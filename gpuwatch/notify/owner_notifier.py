"""Works out the next mail to a job's owner. Each owner has a queue, a daily limit and a back-off of their own."""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from gpuwatch.alerts.grouping import Entry, Plan, WaitReason, next_digest
from gpuwatch.alerts.mailbox import DAY, Importance, SentMail, importance_of, limit_lifts_at
from gpuwatch.alerts.owners import as_shown_to, submission_of
from gpuwatch.alerts.record import AlertRecord, Now, split_delivery_name
from gpuwatch.model.finding import Alert
from gpuwatch.model.kinds import traits_of
from gpuwatch.model.notice import Notice
from gpuwatch.notify.notices import compose_for_owner
from gpuwatch.notify.notifier import Attempt, Notifier
from gpuwatch.notify.views import DestinationHealth, Failure

# A launcher's report can improve the account of a failure for 35 s. With the default `group_wait` this makes 40 s.
_FAILURE_SETTLE_WAITS = 4
# After this many mails in a day, the next waits for `group_interval`, so that one bad minute does not use them all.
_MAX_BURST = 2
_MAX_TOPICS_PER_MAIL = 100


class _Item(NamedTuple):
    """One alert or notice that waits for one user."""

    content: AlertRecord | Notice
    topic: str
    importance: Importance
    wait: float
    reason: WaitReason


class OwnerNotifier(Notifier):
    """A mail goes when the first of its user's items is due, and takes the others along."""

    def next_attempt(self, now: Now) -> Attempt | float:
        if (wait := max(self._gap_ends, self._outage.retry_tick if self._outage else -math.inf) - now.tick) > 0:
            return wait
        queues = {user: items for user, items in self._queues(now).items() if not self._is_held(user, now)}
        waits = {user: min(item.wait for item in items) for user, items in queues.items()}
        due = [user for user, wait in waits.items() if wait <= 0]
        if not due:
            return min([self._first_release(now) - now.tick, *waits.values()])
        # An address that was refused goes last, since a server may take its time over refusing it again.
        user = max(due, key=lambda user: (user not in self._held, _importance(queues[user]), -waits[user]))
        items = [item for item in queues[user] if not _is_unsettled(item)]
        items.sort(key=lambda item: -item.importance)
        records = [item.content for item in items if isinstance(item.content, AlertRecord)]
        notices = [item.content for item in items if isinstance(item.content, Notice)]
        notification = compose_for_owner(
            user,
            [as_shown_to(user, record.alert) for record in records],
            notices,
            self.receiver.settings.server.external_url,
            now.wall,
            alerts_first=isinstance(items[0].content, AlertRecord),
        )
        mail = SentMail(
            time=now.wall,
            address=self._address(user),
            importance=_importance(items),
            topics=tuple(dict.fromkeys(item.topic for item in items))[:_MAX_TOPICS_PER_MAIL],
            previewed=self._store.settings.preview,
        )
        return Attempt(self.receiver, notification, now.tick, records, notices=notices, mail=mail)

    def failure_of(self, alert: Alert, user: str | None) -> Failure | None:
        return self._held.get(user) or self._outage

    def plan_of(self, record: AlertRecord, user: str | None, now: Now) -> Plan | None:
        first = min(self._queues(now).get(user or "", ()), key=lambda item: item.wait, default=None)
        return Plan(first.wait, "firing", [record], first.reason) if first else None

    def health(self, now: Now) -> DestinationHealth:
        health = super().health(now)
        health.queued += sum(len(mailbox.notices) for mailbox in self._store.mailboxes.by_user.values())
        # Somebody else's mail getting through does not mend an address.
        held = [failure for failure in self._held.values() if failure.retry_tick > now.tick]
        if held and not health.last_error:
            latest = max(held, key=lambda failure: failure.tick)
            health.last_error, health.last_error_at = latest.error, latest.time
        return health

    def _subjects(self, attempt: Attempt) -> list[Hashable]:
        return [attempt.notification.recipient]

    def _entries(self) -> list[Entry]:
        return [entry for entries in self._entries_by_user().values() for entry in entries]

    def _entries_by_user(self) -> dict[str, list[Entry]]:
        entries = defaultdict(list)
        for record in self._store.open.values():
            for name, delivery in record.deliveries.items():
                if delivery.pending and (user := split_delivery_name(name)[1]):
                    entries[user].append((record, delivery))
        return entries

    def _address(self, user: str) -> str:
        return (self.receiver.settings.email.address_of(user) or "").lower()

    def _queues(self, now: Now) -> dict[str, list[_Item]]:
        mailboxes, settings = self._store.mailboxes.by_user, self._store.settings
        queues = {
            user: [self._alert_item(user, entry, now) for entry in entries]
            for user, entries in self._entries_by_user().items()
        }
        sent = defaultdict(list)  # by address, since one person may have several accounts
        for user, mailbox in mailboxes.items():
            if mailbox.notices and self._address(user):
                queues.setdefault(user, []).extend(self._notice_item(one, now) for one in mailbox.notices.values())
            for mail in mailbox.sent:
                if now.wall - mail.time < DAY and (settings.preview or not mail.previewed):
                    sent[mail.address].append(mail)
        return {user: self._limited(items, sent[self._address(user)], now) for user, items in queues.items()}

    def _alert_item(self, user: str, entry: Entry, now: Now) -> _Item:
        (record, delivery), settings = entry, self._store.settings
        alert, kind = record.alert, traits_of(record.alert.kind)
        jobs = [hit.job for hit in alert.at_risk if hit.user == user] if kind.about_machine else [alert.job]
        subject = ",".join(sorted({submission_of(job) if job else alert.node for job in jobs}))
        importance = Importance.ROUTINE if alert.kind in settings.digest_kinds else Importance.WARNING
        item = _Item(
            record,
            f"{alert.kind}|{alert.severity}|{subject}",
            Importance.CRITICAL if alert.severity == "critical" else importance,
            delivery.queued_tick + settings.group_wait - now.tick,
            "group_wait",
        )
        # A problem that is over needs nothing of its owner, unless it was a fault that may have killed the job.
        return self._postponed(item, now) if alert.state == "resolved" and not kind.hits_jobs else item

    def _notice_item(self, notice: Notice, now: Now) -> _Item:
        waits = {"failure": _FAILURE_SETTLE_WAITS, "summary": 1, "run": 0}[notice.event]
        wait = min(notice.queued_at - now.wall, 0) + waits * self._store.settings.group_wait
        return _Item(notice, notice.topic, importance_of(notice), wait, "group_wait")

    def _postponed(self, item: _Item, now: Now) -> _Item:
        """The item waits for the time of the daily digest, or for any earlier mail."""
        content = item.content
        since = content.queued_at if isinstance(content, Notice) else min(content.alert.time, now.wall)
        wait = next_digest(since, self._store.settings.digest_at) - now.wall
        return item._replace(importance=Importance.ROUTINE, wait=wait, reason="daily_digest")

    def _limited(self, items: list[_Item], sent: list[SentMail], now: Now) -> list[_Item]:
        notified_topics = {topic for mail in sent for topic in mail.topics}
        max_per_day = self.receiver.settings.email.max_per_day
        limits = {level: limit_lifts_at(level, sent, max_per_day) - now.wall for level in Importance}
        gap = -math.inf
        if len(sent) >= _MAX_BURST:
            gap = min(max(mail.time for mail in sent) - now.wall, 0) + self._store.settings.group_interval
        limited = []
        for item in (self._postponed(item, now) if item.topic in notified_topics else item for item in items):
            is_urgent = item.importance == Importance.CRITICAL or getattr(item.content, "event", None) == "run"
            waits: list[tuple[float, WaitReason]] = [(item.wait, item.reason), (limits[item.importance], "daily_limit")]
            wait, reason = max(waits if is_urgent else [*waits, (gap, "storm")])
            limited.append(item._replace(wait=wait, reason=reason))
        return limited


def _importance(items: list[_Item]) -> Importance:
    return max(item.importance for item in items)


def _is_unsettled(item: _Item) -> bool:
    """A better account of this failure may yet come, so it does not go along with an earlier mail."""
    is_failure = isinstance(item.content, Notice) and item.content.event == "failure"
    return is_failure and item.reason == "group_wait" and item.wait > 0
