"""Schedulers, which decide what one receiver is sent next and when, so that a storm is one notification."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from typing import Literal, NamedTuple, Protocol

from gpuwatch.alerts.record import AlertRecord, Delivery, Event, Now
from gpuwatch.config.alerting import NotifySettings
from gpuwatch.model.finding import SEVERITY_RANK, Alert

# A name that ends in _WAITS counts multiples of `group_wait`. The times in these comments are for its default, 10 s.
# A group keeps growing when a rack goes dark over one push interval. It is waited for up to 30 s.
_MAX_GROWTH_WAITS = 3
# After a burst of six notifications, the rest of a storm is summed up once a minute, or every 15 s if it is critical.
_MAX_BURST = 6
_STORM_GAP_WAITS = 6
_CRITICAL_STORM_GAP_WAITS = 1.5
# No reminder is sent in the two minutes after a restart, so that a problem which ended meanwhile resolves first.
_RESTART_GRACE_WAITS = 12
# People silence a job's alert to restart the job. A chat hears of the resolution only if the problem stays away for
# two minutes, which covers the program's start and the 30 s for which most findings are pending.
_RECURRENCE_WAITS = 12

_MAX_CRITICAL_GROUP_INTERVAL_SECONDS = 60
# A problem counts as flapping once it has resolved twice, until it stays away for this long.
_FLAP_WINDOW_SECONDS = 3600
# This is Prometheus's resend delay. Alertmanager forgets an alert that is not repeated.
RESEND_INTERVAL_SECONDS = 60

Entry = tuple[AlertRecord, Delivery]
GroupKey = tuple[str, ...]
WaitReason = Literal[
    "group_wait", "group_interval", "flapping", "storm", "repeat_interval", "daily_digest", "daily_limit", "queued"
]


class Plan(NamedTuple):
    """The records to send as one notification, after `wait` seconds and if nothing changes until then."""

    wait: float
    event: Event
    records: list[AlertRecord]
    reason: WaitReason  # why it is not sent sooner


class Scheduler(Protocol):
    def plans(self, entries: list[Entry], stale: frozenset[str], settings: NotifySettings, now: Now) -> list[Plan]:
        """Every notification to come, in any order. `entries` are the receiver's open records."""

    def note_sent(self, alerts: Iterable[Alert], settings: NotifySettings, now: Now) -> None: ...


class _Ready(NamedTuple):
    """When a group may be sent, and what holds it until then."""

    tick: float
    reason: WaitReason


def group_key(alert: Alert) -> GroupKey:
    """One finding of one job, on however many nodes. Findings with no job, such as node_down, group by kind."""
    return (alert.kind, alert.job.run) if alert.job else (alert.kind,)


def next_digest(after: float, digest_at: str) -> float:
    hour, minute = map(int, digest_at.split(":"))
    slot = datetime.fromtimestamp(after).replace(hour=hour, minute=minute, second=0, microsecond=0, fold=0)
    return slot.timestamp() if slot.timestamp() > after else (slot + timedelta(days=1)).timestamp()


class GroupingScheduler:
    """For receivers where each notification interrupts someone, such as Slack."""

    def __init__(self, now: Now) -> None:
        self._started = now.tick
        self._last_sent = -math.inf
        # A leaky bucket: each notification moves this tick on by one storm gap, up to a burst ahead of now.
        self._bucket_empty_at = -math.inf
        self._resolutions: dict[tuple[str, str], list[float]] = {}  # when the last two were sent, by node and key

    def note_sent(self, alerts: Iterable[Alert], settings: NotifySettings, now: Now) -> None:
        cutoff = now.tick - _FLAP_WINDOW_SECONDS
        self._resolutions = {key: ticks for key, ticks in self._resolutions.items() if ticks[-1] > cutoff}
        for key in {(alert.node, alert.key) for alert in alerts if alert.state == "resolved"}:
            self._resolutions[key] = [*self._resolutions.get(key, [])[-1:], now.tick]
        gap = _STORM_GAP_WAITS * settings.group_wait
        self._last_sent = now.tick
        self._bucket_empty_at = min(max(self._bucket_empty_at, now.tick) + gap, now.tick + _MAX_BURST * gap)

    def plans(self, entries: list[Entry], stale: frozenset[str], settings: NotifySettings, now: Now) -> list[Plan]:
        pending: dict[Event, list[Entry]] = defaultdict(list)
        notified, digest = [], []
        for entry in entries:
            record, delivery = entry
            if delivery.awaits_digest:
                if delivery.pending or _is_worth_repeating(entry, stale):
                    digest.append(entry)
            elif delivery.pending:
                pending[delivery.pending].append(entry)
            elif delivery.notified and record.alert.state == "firing":
                notified.append(entry)
        plans = []
        for event, waiting in pending.items():
            plans += self._plan_changes(event, waiting, notified if event == "firing" else [], settings, now)
        if settings.repeat_interval and (repeated := [e for e in notified if _is_worth_repeating(e, stale)]):
            plans.append(self._plan_reminder(repeated, settings, now))
        return [*plans, _plan_digest(digest, settings, now)] if digest else plans

    def _plan_changes(
        self, event: Event, waiting: list[Entry], notified: list[Entry], settings: NotifySettings, now: Now
    ) -> list[Plan]:
        """The next notification of this event, and a plan of its own for each group that is too late for it."""
        groups, notified_groups = _grouped(waiting), _grouped(notified)
        ready = {
            key: self._ready(event, group, notified_groups.get(key, []), settings) for key, group in groups.items()
        }
        critical = [key for key, group in groups.items() if event == "firing" and _severity(group) == "critical"]
        due = self._due([tick for tick, _ in ready.values()], [ready[key].tick for key in critical], settings)

        records, reasons, later = [], set(), []
        for key, (tick, reason) in ready.items():
            members = [record for record, _ in groups[key]]
            if tick <= max(due.tick, now.tick):
                records += members
                reasons.add(reason)
            else:
                later.append(Plan(tick - now.tick, event, members, reason))
        shared_reason = reasons.pop() if len(reasons) == 1 and due.reason != "storm" else due.reason
        return [Plan(due.tick - now.tick, event, records, shared_reason), *later]

    def _due(self, ready: list[float], critical_ready: list[float], settings: NotifySettings) -> _Ready:
        """When the next notification goes, given when each group is ready."""
        wait = settings.group_wait
        # Unrelated groups that become ready close together share one notification.
        batched = _Ready(_end_of_batch(ready, within=(_MAX_GROWTH_WAITS - 1) * wait), "group_wait")
        bucket_has_room = _Ready(self._bucket_empty_at - (_MAX_BURST - 1) * _STORM_GAP_WAITS * wait, "storm")
        due = max(batched, bucket_has_room)
        if not critical_ready:
            return due
        # A critical group is batched only with other critical groups, so a warning never delays it.
        critical_batched = _Ready(_end_of_batch(critical_ready, within=wait), "group_wait")
        critical_gap_over = _Ready(self._last_sent + _CRITICAL_STORM_GAP_WAITS * wait, "storm")
        critical_due = max(critical_batched, min(bucket_has_room, critical_gap_over))
        return min(due, critical_due)

    def _ready(self, event: Event, group: list[Entry], notified: list[Entry], settings: NotifySettings) -> _Ready:
        """`notified` are the group's alerts that the receiver already knows to be firing."""
        joined = [delivery.queued_tick for _, delivery in group]
        stopped_growing = max(joined) + settings.group_wait
        growth_limit = min(joined) + _MAX_GROWTH_WAITS * settings.group_wait
        ready = _Ready(min(stopped_growing, growth_limit), "group_wait")

        severity, interval = _severity(group), float(settings.group_interval)
        if severity == "critical":
            interval = min(interval, _MAX_CRITICAL_GROUP_INTERVAL_SECONDS)
        # An alert that explains those already sent corrects their advice, so it is not gathered with later ones.
        if (
            notified
            and not _explains(group, notified)
            and SEVERITY_RANK[severity] <= SEVERITY_RANK[_severity(notified)]
        ):
            last_notified = max(delivery.notified_tick for _, delivery in notified)
            ready = max(ready, _Ready(last_notified + interval, "group_interval"))
        if event == "resolved" and all(delivery.to_chat and record.may_recur for record, delivery in group):
            ready = _Ready(max(joined) + _RECURRENCE_WAITS * settings.group_wait, "group_wait")
        if event != "resolved" and self._resolutions:
            resolutions = [self._resolutions.get((record.alert.node, record.alert.key), []) for record, _ in group]
            if all(len(ticks) >= 2 for ticks in resolutions):
                ready = max(ready, _Ready(min(ticks[-1] for ticks in resolutions) + interval, "flapping"))
        return ready

    def _plan_reminder(self, entries: list[Entry], settings: NotifySettings, now: Now) -> Plan:
        oldest = min(delivery.notified_tick for _, delivery in entries)
        due = oldest + settings.repeat_interval
        # Alerts past half their interval are included, so that reminders fall into step instead of trickling.
        cutoff = max(due, now.tick) - settings.repeat_interval / 2
        records = [record for record, delivery in entries if delivery.notified_tick <= cutoff]
        if oldest < self._started:
            due = max(due, self._started + _RESTART_GRACE_WAITS * settings.group_wait)
        return Plan(due - now.tick, "reminder", records, "repeat_interval")


class ResendScheduler:
    """For Alertmanager, which does its own grouping: every change at once, and all that fires every minute."""

    def note_sent(self, alerts: Iterable[Alert], settings: NotifySettings, now: Now) -> None:
        """Each delivery's own time is all that this scheduler needs."""

    def plans(self, entries: list[Entry], stale: frozenset[str], settings: NotifySettings, now: Now) -> list[Plan]:
        changed, firing, resend_at = [], [], math.inf
        for record, delivery in entries:
            if delivery.pending:
                changed.append(record)
            elif delivery.notified and delivery.pace and record.alert.state == "firing" and not record.silenced_by:
                firing.append(record)
                resend_at = min(resend_at, delivery.notified_tick + RESEND_INTERVAL_SECONDS)
        if changed and resend_at > now.tick:
            # Alertmanager identifies alerts by label, so resolving the old one also resolves a new one with the same
            # labels. Send the new one again.
            ended = {(record.alert.node, record.alert.key) for record in changed if record.alert.state == "resolved"}
            successors = [record for record in firing if ended and (record.alert.node, record.alert.key) in ended]
            return [Plan(0, "firing", changed + successors, "queued")]
        return [Plan(resend_at - now.tick, "reminder", changed + firing, "queued")] if firing else []


def _grouped(entries: Iterable[Entry]) -> dict[GroupKey, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[group_key(entry[0].alert)].append(entry)
    return groups


def _end_of_batch(ticks: Collection[float], within: float) -> float:
    """The last tick that is no more than `within` after the first."""
    limit = min(ticks) + within
    return max(tick for tick in ticks if tick <= limit)


def _explains(group: list[Entry], notified: list[Entry]) -> bool:
    ids = {record.alert.id for record, _ in group}
    return all(record.inhibited_by in ids for record, _ in notified)


def _severity(group: list[Entry]) -> str:
    return max((record.alert.severity for record, _ in group), key=SEVERITY_RANK.__getitem__)


def _is_worth_repeating(entry: Entry, stale: frozenset[str]) -> bool:
    """Whether the alert is still routed to this receiver, and is known to be still true."""
    record, delivery = entry
    # A recurring fault is one alert in place of many, which a week of reminders would undo.
    if record.alert.recurring and delivery.notified and delivery.notified.recurring:
        return False
    return delivery.pace is not None and record.alert.state == "firing" and not (record.muted or record.is_stale(stale))


def _plan_digest(entries: list[Entry], settings: NotifySettings, now: Now) -> Plan:
    oldest = min(delivery.queued_at if delivery.pending else delivery.notified_at for _, delivery in entries)
    # An alert that missed some digests while it was silenced or stale waits for the next one, like the others.
    since = max([oldest, *(delivery.notified_at for _, delivery in entries if delivery.notified_in_digest)])
    wait = next_digest(since, settings.digest_at) - now.wall
    return Plan(wait, "digest", [record for record, _ in entries], "daily_digest")
