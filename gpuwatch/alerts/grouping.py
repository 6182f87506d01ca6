"""Decides what one destination is sent next, and when, so that a storm is one message."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from gpuwatch.alerts.case import Case, Delivery, Event, Now
from gpuwatch.config.alerting import NotifySettings
from gpuwatch.model.finding import SEVERITY_RANK, Alert

# These count in group_waits. A group that keeps growing, as when a rack goes dark over one push interval, is
# waited for up to three of them.
_MAX_GATHERING = 3
# After a burst of messages, the rest of a storm is summed up once a minute, or every 15 s if it is critical.
_BURST, _STORM_GAP, _CRITICAL_STORM_GAP = 6, 6, 1.5
# What ended while the daemon was away has two minutes to resolve, before anyone is told that it still fires.
_SETTLING = 12

_MAX_CRITICAL_INTERVAL = 60
_FLAP_WINDOW = 3600
# Prometheus's resend delay. Alertmanager forgets an alert that is not repeated.
RESEND_INTERVAL = 60

Entry = tuple[Case, Delivery]
GroupKey = tuple[str, ...]


class Plan(NamedTuple):
    """The cases to send as one message, once `wait` seconds have passed and if nothing changes."""

    wait: float
    event: Event
    cases: list[Case]


NOTHING = Plan(math.inf, "firing", [])


def group_key(alert: Alert) -> GroupKey:
    """One finding of one job, on however many nodes. Findings with no job, such as node_down, group by kind."""
    return (alert.kind, alert.job.run) if alert.job else (alert.kind,)


def next_digest(after: float, digest_at: str) -> float:
    hour, minute = map(int, digest_at.split(":"))
    slot = datetime.fromtimestamp(after).replace(hour=hour, minute=minute, second=0, microsecond=0, fold=0)
    return slot.timestamp() if slot.timestamp() > after else (slot + timedelta(days=1)).timestamp()


class Grouper:
    """For destinations that take each message as an event: Slack and the webhook."""

    def __init__(self, now: Now) -> None:
        self._started = now.tick
        self._last_sent = -math.inf
        self._calm_at = -math.inf  # when the recent messages will have been paid off, at one per storm gap
        self._endings: dict[tuple[str, str], list[float]] = {}  # the last two that were sent, by node and key

    def note_sent(self, alerts: Iterable[Alert], settings: NotifySettings, now: Now) -> None:
        self._endings = {key: ticks for key, ticks in self._endings.items() if now.tick - ticks[-1] < _FLAP_WINDOW}
        for key in {(alert.node, alert.key) for alert in alerts if alert.state == "resolved"}:
            self._endings[key] = [*self._endings.get(key, [])[-1:], now.tick]
        gap = _STORM_GAP * settings.group_wait
        self._last_sent = now.tick
        self._calm_at = min(max(self._calm_at, now.tick) + gap, now.tick + _BURST * gap)

    def plan(self, entries: Iterable[Entry], stale: frozenset[str], settings: NotifySettings, now: Now) -> Plan:
        owed: dict[Event, list[Entry]] = defaultdict(list)
        heard, digest = [], []
        for entry in entries:
            case, delivery = entry
            if delivery.pace == "digest" and delivery.owed != "resolved":
                digest.append(entry)
            elif delivery.owed:
                owed[delivery.owed].append(entry)
            elif delivery.told and case.alert.state == "firing":
                heard.append(entry)
        plans = [self._news(event, waiting, heard, settings, now) for event, waiting in owed.items()]
        reminder = _reminder([entry for entry in heard if _is_current(*entry, stale)], settings, now)
        if any(delivery.told_tick < self._started for _, delivery in heard):
            settled = self._started + _SETTLING * settings.group_wait
            reminder = reminder._replace(wait=max(reminder.wait, settled - now.tick))
        plans.append(reminder)
        plans.append(_digest([e for e in digest if e[1].owed or _is_current(*e, stale)], settings, now))
        return min(plans, key=lambda plan: plan.wait)

    def _news(self, event: Event, waiting: list[Entry], heard: list[Entry], settings: NotifySettings, now: Now) -> Plan:
        wait = settings.group_wait
        groups, reported = _grouped(waiting), _grouped(heard if event == "firing" else [])
        ready = {key: _ready_at(group, reported.get(key, []), settings) for key, group in groups.items()}
        if event != "resolved":
            ready = {key: max(ready[key], self._flapping_until(group, settings)) for key, group in groups.items()}
        calm = self._calm_at - (_BURST - 1) * _STORM_GAP * wait
        # Unrelated groups that are about to be ready share the message. What is critical waits only for its like.
        due = max(_gathered(ready.values(), (_MAX_GATHERING - 1) * wait), calm)
        critical = [ready[key] for key, group in groups.items() if event == "firing" and _severity(group) == "critical"]
        if critical:
            due = min(due, max(_gathered(critical, wait), min(calm, self._last_sent + _CRITICAL_STORM_GAP * wait)))
        cases = [case for key, group in groups.items() if ready[key] <= max(due, now.tick) for case, _ in group]
        return Plan(due - now.tick, event, cases)

    def _flapping_until(self, group: list[Entry], settings: NotifySettings) -> float:
        """A problem that has come and gone twice is not news each further time."""
        endings = [self._endings.get((case.alert.node, case.alert.key), []) for case, _ in group]
        if any(len(ticks) < 2 for ticks in endings):
            return -math.inf
        return min(ticks[-1] for ticks in endings) + _interval(group, settings)


def plan_mirror(entries: Iterable[Entry], now: Now) -> Plan:
    """For Alertmanager, which does its own grouping: every change at once, and all that fires every minute."""
    changed, alive, resend_at = [], [], math.inf
    for case, delivery in entries:
        if delivery.owed:
            changed.append(case)
        elif delivery.told and delivery.pace and case.alert.state == "firing" and not case.silenced_by:
            alive.append(case)
            resend_at = min(resend_at, delivery.told_tick + RESEND_INTERVAL)
    if changed and resend_at > now.tick:
        # There, an alert that has ended takes its successor with it, unless that is repeated.
        ended = {(case.alert.node, case.alert.key) for case in changed if case.alert.state == "resolved"}
        return Plan(0, "firing", changed + [c for c in alive if ended and (c.alert.node, c.alert.key) in ended])
    return Plan(resend_at - now.tick, "reminder", changed + alive)


def _grouped(entries: Iterable[Entry]) -> dict[GroupKey, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[group_key(entry[0].alert)].append(entry)
    return groups


def _gathered(ticks: Collection[float], within: float) -> float:
    """The last of those that closely follow the first."""
    limit = min(ticks) + within
    return max(tick for tick in ticks if tick <= limit)


def _severity(group: list[Entry]) -> str:
    return max((case.alert.severity for case, _ in group), key=SEVERITY_RANK.__getitem__)


def _ready_at(group: list[Entry], reported: list[Entry], settings: NotifySettings) -> float:
    joined = [delivery.queued_tick for _, delivery in group]
    ready = min(max(joined) + settings.group_wait, min(joined) + _MAX_GATHERING * settings.group_wait)
    if not reported or SEVERITY_RANK[_severity(group)] > SEVERITY_RANK[_severity(reported)]:
        return ready
    return max(ready, max(delivery.told_tick for _, delivery in reported) + _interval(group, settings))


def _interval(group: list[Entry], settings: NotifySettings) -> float:
    return min(settings.group_interval, _MAX_CRITICAL_INTERVAL if _severity(group) == "critical" else math.inf)


def _is_current(case: Case, delivery: Delivery, stale: frozenset[str]) -> bool:
    """Whether it is worth repeating: still wanted here, and known to be still true."""
    alert = case.alert
    known = alert.node not in stale or alert.source == "hub"
    return alert.state == "firing" and delivery.pace is not None and not case.muted and known


def _reminder(entries: list[Entry], settings: NotifySettings, now: Now) -> Plan:
    if not entries or not settings.repeat_interval:
        return NOTHING
    due = min(delivery.told_tick for _, delivery in entries) + settings.repeat_interval
    # Those past half their interval come along, so that reminders fall into step instead of trickling.
    old = max(due, now.tick) - settings.repeat_interval / 2
    return Plan(due - now.tick, "reminder", [case for case, delivery in entries if delivery.told_tick <= old])


def _digest(entries: list[Entry], settings: NotifySettings, now: Now) -> Plan:
    if not entries:
        return NOTHING
    since = min(delivery.queued_at if delivery.owed else delivery.told_at for _, delivery in entries)
    # One that sat out some digests, silenced or stale, waits for the next like the others.
    since = max([since, *(delivery.told_at for _, delivery in entries if delivery.told_in_digest)])
    return Plan(next_digest(since, settings.digest_at) - now.wall, "digest", [case for case, _ in entries])
