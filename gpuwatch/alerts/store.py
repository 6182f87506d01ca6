"""The alert store: open alert records, silences and the message log, in memory, and how each input changes them."""

import math
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from msgspec import structs

from gpuwatch.alerts.coverage import SilenceCoverage
from gpuwatch.alerts.inhibition import INHIBITS_AFTER_RESOLVING_SECONDS, can_inhibit, inhibitor
from gpuwatch.alerts.mailbox import Mailbox, Mailboxes
from gpuwatch.alerts.messages import Announcement, Message
from gpuwatch.alerts.owners import owners_of
from gpuwatch.alerts.record import AlertRecord, Delivery, Now, pending_event, send_reason, split_delivery_name
from gpuwatch.alerts.routing import RouteTarget, route
from gpuwatch.alerts.silences import Silence
from gpuwatch.alerts.unsaved import MAX_BACKLOG, Unsaved
from gpuwatch.config.alerting import NotifySettings
from gpuwatch.model.finding import Alert
from gpuwatch.model.kinds import traits_of

MAX_MESSAGES = 200
_MAX_RECENTLY_CLOSED = 1000  # these stay in memory, so that a batch that is sent again needs no read from the disk


class Saved(NamedTuple):
    """What a daemon takes back into memory when it starts."""

    records: list[AlertRecord]
    silences: list[Silence]
    messages: list[Message]  # the oldest first
    announcements: list[Announcement]
    mailboxes: list[Mailbox]


def _is_from(agent: str | None, alert: Alert) -> bool:
    return alert.source == "hub" if agent is None else (alert.source, alert.node) == ("agent", agent)


def _has_same_owner(alert: Alert, other: Alert) -> bool:
    """A job's name or user can be learnt late, without a new revision, and silences and routes depend on them."""
    return alert.job == other.job and alert.users == other.users


def _is_recurrence(alert: Alert, earlier: Alert) -> bool:
    """A program that is restarted has a new pid or job id, and so a new alert."""
    is_alike = (alert.kind, alert.gpu_uuids, alert.users) == (earlier.kind, earlier.gpu_uuids, earlier.users)
    return is_alike and alert.started_at > earlier.started_at


def _is_same_version(alert: Alert, other: Alert) -> bool:
    return (alert.revision, alert.state, alert.severity) == (other.revision, other.state, other.severity)


class AlertStore:
    """Not thread-safe, and only the alert manager changes it. What has yet to reach the disk is in `unsaved`."""

    def __init__(self, settings: NotifySettings) -> None:
        self.settings = settings
        self.open: dict[str, AlertRecord] = {}  # firing, or with a notification pending
        self.silences: dict[str, Silence] = {}
        self.messages: deque[Message] = deque(maxlen=MAX_MESSAGES)
        self.last_sent_at: dict[str, float] = {}  # by receiver; failed attempts can push that message out of the log
        self.announcements: dict[str, Announcement] = {}
        self.unsaved = Unsaved()
        self.mailboxes = Mailboxes(self.unsaved.add)
        self.stale: frozenset[str] = frozenset()  # the nodes that are down
        self._targets: Sequence[RouteTarget] = ()
        self._chats: set[str] = set()
        self._closed: OrderedDict[str, AlertRecord] = OrderedDict()
        self._firing: dict[str, dict[str, AlertRecord]] = {}  # by node, then id
        self._hub_firing: dict[str, AlertRecord] = {}  # those of them that the hub raised, by id
        self._resolved_causes: dict[str, list[tuple[float, Alert]]] = {}  # by node, with the tick that they inhibit to
        self._may_recur: dict[str, AlertRecord] = {}  # the open records for which `may_recur` holds, by id
        self._coverage = SilenceCoverage()

    def find(self, alert_id: str) -> AlertRecord | None:
        return self.open.get(alert_id) or self._closed.get(alert_id) or self.unsaved.record(alert_id)

    def firing(self, node: str | None = None) -> Iterator[AlertRecord]:
        for records in self._firing.values() if node is None else [self._firing.get(node, {})]:
            yield from records.values()

    def restore(self, saved: Saved, now: Now) -> None:
        """If the disk failed at the start and is only now read, what has happened since takes precedence."""
        self.silences = {silence.id: silence for silence in saved.silences} | self.silences
        self.announcements = {item.key: item for item in saved.announcements} | self.announcements
        self.mailboxes.restore(saved.mailboxes)
        self.messages = deque([*saved.messages, *self.messages], maxlen=MAX_MESSAGES)
        sent = {message.destination: message.time for message in saved.messages if message.status == "sent"}
        self.last_sent_at = sent | self.last_sent_at
        for record in (record for record in saved.records if not self.find(record.alert.id)):
            for delivery in record.deliveries.values():
                delivery.queued_tick = now.tick_of(delivery.queued_at)
                delivery.notified_tick = now.tick_of(delivery.notified_at)
            self._index(record)
        self._coverage = SilenceCoverage()
        self._review_all(now)

    def configure(self, settings: NotifySettings, targets: Sequence[RouteTarget], now: Now) -> None:
        self.settings, self._targets = settings, targets
        self._chats = {target.name for target in targets if target.is_chat}
        self._review_all(now)

    def refresh(self, agent: str | None, firing: Sequence[Alert]) -> bool:
        """Takes the latest text of alerts that have not changed. Returns False if there is more for `apply` to do."""
        records = self._raised_by(agent)
        for alert in firing:
            record = records.pop(alert.id, None)
            if record is None or not _is_same_version(alert, record.alert) or not _has_same_owner(alert, record.alert):
                return False
            record.alert = alert
        return not records

    def apply(
        self,
        agent: str | None,
        changes: Sequence[Alert],
        firing: Sequence[Alert] | None,
        past: Mapping[str, AlertRecord],
        now: Now,
    ) -> None:
        """`past` has the stored records of the ids that `find` does not know."""
        touched = [self._take(alert, past, current=False) for alert in changes if _is_from(agent, alert)]
        if firing is not None:
            touched += [self._take(alert, past, current=True) for alert in firing if _is_from(agent, alert)]
            listed = {alert.id for alert in firing}
            gone = [record for alert_id, record in self._raised_by(agent).items() if alert_id not in listed]
            touched += [self._presume_resolved(record, now) for record in gone]
        changed: dict[str, list[AlertRecord]] = {}
        for record in dict.fromkeys(filter(None, touched)):
            alert = record.alert
            self._match_silences(record, now)
            changed.setdefault(alert.node, []).append(record)
            for node in alert.nodes:
                changed.setdefault(node, [])
                if alert.state == "resolved" and can_inhibit(alert):
                    self._resolved_causes.setdefault(node, []).append(
                        (now.tick + INHIBITS_AFTER_RESOLVING_SECONDS, alert)
                    )
        self._review_nodes(changed, now)

    def retire(self, node: str, now: Now) -> None:
        records = [record for record in self.open.values() if record.alert.node == node]
        for record in records:
            if record.alert.state == "firing":
                self._presume_resolved(record, now)
            self._abandon(record, now)
        self._review_nodes({other: () for record in records for other in record.alert.nodes}, now)

    def put_silence(self, silence: Silence, now: Now) -> None:
        self.silences[silence.id] = silence
        self.unsaved.add(silence)
        self._apply_silences(now)

    def put_announcement(self, announcement: Announcement) -> None:
        self.announcements[announcement.key] = announcement
        self.unsaved.add(announcement)

    def choose_mail(self, user: str, wants_mail: bool, chosen_at: float, now: Now) -> None:
        self.mailboxes.choose(user, wants_mail, chosen_at)
        for record in [record for record in self.open.values() if user in owners_of(record.alert)]:
            self._route(record, now)

    def log(self, message: Message) -> None:
        if len(self.messages) == MAX_MESSAGES:
            self.unsaved.discard(self.messages[0])
        self.messages.append(message)
        self.unsaved.add(message)

    def last_message(self, receiver: str) -> Message | None:
        return next((message for message in reversed(self.messages) if message.destination == receiver), None)

    def clear_last_error(self, receiver: str) -> None:
        if (last := self.last_message(receiver)) and last.error:
            cleared = self.messages[self.messages.index(last)] = structs.replace(last, cleared=True)
            self.unsaved.add(cleared)

    def record_notified(
        self, record: AlertRecord, receiver: str, sent: Alert, now: Now, *, in_digest: bool, previewed: bool
    ) -> None:
        """`sent` is the alert as it was sent. The record may have changed while the notification was under way."""
        delivery = record.deliveries.setdefault(receiver, Delivery())
        delivery.notified_reason = send_reason(sent, delivery.notified, in_digest)
        delivery.notified, delivery.notified_at, delivery.notified_tick = sent, now.wall, now.tick
        delivery.notified_in_digest, delivery.previewed = in_digest, previewed
        self.unsaved.add(record)
        self._route(record, now)

    def record_repeated(self, record: AlertRecord, receiver: str, sent: Alert, now: Now) -> bool:
        """If the receiver had this revision already, restarts its timer without a write to the disk, and says so."""
        delivery = record.deliveries.get(receiver)
        last = delivery and delivery.notified
        if not delivery or not last or (last.revision, last.state) != (sent.revision, sent.state):
            return False
        delivery.notified, delivery.notified_tick = sent, now.tick
        return True

    def expire(self, now: Now) -> float:
        """Lifts the silences and inhibitions that have run out. Returns the seconds until one ends or starts."""
        expired = [node for node, causes in self._resolved_causes.items() if causes[0][0] <= now.tick]
        for node in expired:
            if remaining := [cause for cause in self._resolved_causes.pop(node) if cause[0] > now.tick]:
                self._resolved_causes[node] = remaining
        self._review_nodes(dict.fromkeys(expired, ()), now)
        self._apply_silences(now)
        waits = [causes[0][0] - now.tick for causes in self._resolved_causes.values()]
        waits += [silence.expires_at - now.wall for silence in self._coverage.active.values()]
        waits += [s.starts_at - now.wall for s in self.silences.values() if s.starts_at and s.is_planned(now.wall)]
        return min(waits, default=math.inf)

    def prune(self, now: Now, retention_now: float, retention: float) -> None:
        """Drops old silences, and gives up on resolved alerts that have been pending too long or are too many.

        `retention_now` is the wall clock without its latest jumps.
        """
        cutoff = retention_now - retention
        self.silences = {key: s for key, s in self.silences.items() if (s.ended_at or s.expires_at) >= cutoff}
        self.mailboxes.prune(now.wall, retention_now)
        backlog = [record for record in self.open.values() if record.alert.state == "resolved"]
        for count, record in enumerate(reversed(backlog)):
            latest = max(record.deliveries.values(), key=lambda delivery: delivery.queued_tick)
            # Neither clock is enough alone, since the ticks are derived from the wall clock at a start.
            if count >= MAX_BACKLOG or (now.tick - latest.queued_tick > retention and latest.queued_at < cutoff):
                self._abandon(record, now)

    def mark_all_unsaved(self) -> None:
        for items in (self.open, self.silences, self.announcements, self.mailboxes.by_user):
            self.unsaved.add(*items.values())
        self.unsaved.add(*self.messages)

    def _raised_by(self, agent: str | None) -> dict[str, AlertRecord]:
        """The firing alerts of the agent on that node, or of the hub for None."""
        if agent is None:
            return dict(self._hub_firing)
        return {key: record for key, record in self._firing.get(agent, {}).items() if record.alert.source == "agent"}

    def _take(self, alert: Alert, past: Mapping[str, AlertRecord], *, current: bool) -> AlertRecord | None:
        """Returns the record if the alert changed it. `current` means that its source lists it as firing now."""
        record = self.find(alert.id) or past.get(alert.id)
        if record is None:
            return self._change(AlertRecord(alert=alert), alert)
        known = record.alert
        if (known.node, known.source) != (alert.node, alert.source):
            return None
        is_confirmed = current and alert.revision == known.revision
        is_newer = alert.revision > known.revision and (known.state == "firing" or record.presumed)
        # An agent that restarts after its disk was full goes on from an old revision, even of an ended alert.
        is_seen_later = current and alert.observed_at > known.observed_at and not _is_same_version(alert, known)
        if is_newer or is_seen_later or (is_confirmed and record.presumed):
            if alert.state == "firing":
                record.abandoned = False
                for delivery in record.deliveries.values():
                    delivery.recurred = False
            record.presumed = False
            return self._change(record, alert)
        if is_confirmed and alert.state == known.state == "firing":
            record.alert = alert
        elif alert.revision < known.revision and record.add_step(alert, is_late=True):
            self.unsaved.add(record)
        self._index(record)
        return None if _has_same_owner(record.alert, known) else record

    def _presume_resolved(self, record: AlertRecord, now: Now) -> AlertRecord:
        """The revision stays, since only the alert's source may give the next one."""
        record.presumed = True
        alert = record.alert
        return self._change(record, structs.replace(alert, state="resolved", time=max(now.wall, alert.time)))

    def _abandon(self, record: AlertRecord, now: Now) -> None:
        record.abandoned = True
        self.unsaved.add(record)
        self._route(record, now)

    def _change(self, record: AlertRecord, alert: Alert) -> AlertRecord:
        if record.changes and record.alert.state == alert.state == "resolved":
            record.changes.pop()  # the source's own resolution replaces the presumed one
        record.alert = alert
        record.add_step(alert)
        self.unsaved.add(record)
        self._index(record)
        return record

    def _match_silences(self, record: AlertRecord, now: Now) -> None:
        alert = record.alert
        if alert.state == "firing":
            self._coverage.match(alert)
            record.silenced_by = self._coverage.silence_of(alert)
        else:
            # It may come late from an agent's spool, after the silence that covered it has ended.
            silences = (s for s in self.silences.values() if s.is_active(now.wall) or s.spanned(alert))
            record.silenced_by = next((silence.id for silence in silences if silence.covers(alert)), None)

    def _apply_silences(self, now: Now) -> None:
        """Updates the firing alerts for the silences that have started, ended or been replaced since the last call."""
        active = {key: silence for key, silence in self.silences.items() if silence.is_active(now.wall)}
        if not self._coverage.set_active(active, (record.alert for record in self.firing())):
            return
        for record in self.firing():
            if (silenced_by := self._coverage.silence_of(record.alert)) != record.silenced_by:
                record.silenced_by = silenced_by
                # One silence may cover thousands of records. They are not written again, since a restart
                # derives the same state from the silences.
                self._update_pending(record, now)

    def _review_all(self, now: Now) -> None:
        names = {target.name for target in self._targets}
        for record in self.open.values():
            # An alert that was only previewed starts afresh once preview mode is off.
            record.deliveries = {
                name: delivery
                for name, delivery in record.deliveries.items()
                if split_delivery_name(name)[0] in names and (self.settings.preview or not delivery.previewed)
            }
        self._apply_silences(now)
        self._review_nodes(dict.fromkeys(self._firing, ()), now)
        for record in [record for record in self.open.values() if record.alert.state == "resolved"]:
            self._route(record, now)

    def _review_nodes(self, changed: Mapping[str, Collection[AlertRecord]], now: Now) -> None:
        """Applies inhibition and routes to each node's firing alerts, and to those of `changed` that just resolved."""
        hub_alerts: dict[str, list[Alert]] = {}  # by each of the nodes that they concern but do not blame
        for alert in (record.alert for record in self._hub_firing.values() if len(record.alert.nodes) > 1):
            for node in (changed.keys() & alert.nodes) - {alert.node}:
                hub_alerts.setdefault(node, []).append(alert)
        for node, records in changed.items():
            firing = list(self.firing(node))
            causes = list(filter(can_inhibit, [*(record.alert for record in firing), *hub_alerts.get(node, ())]))
            causes += [alert for _, alert in self._resolved_causes.get(node, ())]
            for record in firing:
                record.silenced_by = self._coverage.silence_of(record.alert)
            for record in [*firing, *(record for record in records if record.alert.state == "resolved")]:
                cause = inhibitor(record.alert, causes)
                record.inhibited_by = cause.id if cause else None
                self._route(record, now)
        for record in [record for record in self._may_recur.values() if record.alert.node in changed]:
            self._pass_on_resolution(record, now)

    def _pass_on_resolution(self, record: AlertRecord, now: Now) -> None:
        """If the problem is back as an alert that a chat does not know, the chat is told when that one ends instead."""
        recurrences = [other for other in self.firing(record.alert.node) if _is_recurrence(other.alert, record.alert)]
        for other, (name, delivery) in product(recurrences, record.deliveries.items()):
            later = other.deliveries.get(name)
            if delivery.to_chat and delivery.pending == "resolved" and later and later.pace and not later.notified:
                delivery.recurred = later.is_recurrence = True
                self.unsaved.add(other)
                self._route(record, now)

    def _route(self, record: AlertRecord, now: Now) -> None:
        paces = route(record.alert, self.settings, self._targets, self.mailboxes.opted_out)
        for name in paces.keys() - record.deliveries.keys():
            to_owner = split_delivery_name(name)[1] is not None
            record.deliveries[name] = Delivery(queued_at=now.wall, queued_tick=now.tick, to_owner=to_owner)
        for name, delivery in record.deliveries.items():
            delivery.pace, delivery.to_chat = paces.get(name), name in self._chats
        if self._update_pending(record, now):
            self.unsaved.add(record)
        self._index(record)

    def _update_pending(self, record: AlertRecord, now: Now) -> bool:
        """Returns whether anything changed."""
        changed = False
        for delivery in record.deliveries.values():
            pending = pending_event(record, delivery, self.settings.group_wait)
            if pending != delivery.pending:
                # An alert that resolves before it could be sent keeps its place in the queue.
                if (delivery.pending, pending) != ("firing", "missed"):
                    delivery.queued_at, delivery.queued_tick = now.wall, now.tick
                delivery.pending, changed = pending, True
        return changed

    def _index(self, record: AlertRecord) -> None:
        alert = record.alert
        if alert.state == "firing":
            self._firing.setdefault(alert.node, {})[alert.id] = record
            if alert.source == "hub":
                self._hub_firing[alert.id] = record
        elif self._firing.get(alert.node, {}).pop(alert.id, None):
            self._hub_firing.pop(alert.id, None)
            self._coverage.forget(alert)
            if not self._firing[alert.node]:
                del self._firing[alert.node]
        if alert.source == "hub" and traits_of(alert.kind).makes_node_stale:
            is_down = any(traits_of(other.alert.kind).makes_node_stale for other in self.firing(alert.node))
            if is_down != (alert.node in self.stale):
                self.stale ^= {alert.node}
        self._may_recur.pop(alert.id, None)
        if record.may_recur and record.is_open:
            self._may_recur[alert.id] = record
        if record.is_open:
            self.open[alert.id] = record
            self._closed.pop(alert.id, None)
        else:
            self.open.pop(alert.id, None)
            self._closed[alert.id] = record
            if len(self._closed) > _MAX_RECENTLY_CLOSED:
                self._closed.popitem(last=False)
