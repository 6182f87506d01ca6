"""What a notification says, apart from how any one receiver lays it out."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple
from urllib.parse import quote

from gpuwatch.alerts.grouping import group_key
from gpuwatch.alerts.lifecycle import open_alert
from gpuwatch.alerts.record import Event
from gpuwatch.alerts.search import harm
from gpuwatch.model.finding import Alert, node_finding
from gpuwatch.model.job import Job
from gpuwatch.model.kinds import title_of, traits_of
from gpuwatch.text import counted, format_duration, format_size, listed, named, printable, shortened

# What fits a phone's screen or two. The dashboard has the rest.
_MAX_SECTIONS = 5
_MAX_BRIEF_SECTIONS = 12
_MAX_EVIDENCE = 4
_MAX_SUMMARIES = 3
# A notification that is later than this says how old its news is.
_MAX_PROMPT_SECONDS = 120

_PREFIXES: dict[Event, str] = {
    "firing": "",
    "resolved": "Resolved: ",
    "missed": "Fired and resolved: ",
    "reminder": "Still firing: ",
    "digest": "Daily digest: ",
}


class MessageSection(NamedTuple):
    """One group of alerts, described by the worst of them. All text is plain; `fix` has backticks around code."""

    heading: str | None
    lines: list[str]
    fix: str | None = None
    facts: Sequence[str] = ()
    users: Sequence[str] = ()  # to be mentioned
    link: str | None = None
    style: str = "note"  # of the heading


class Notification(NamedTuple):
    event: Event | Literal["announcement", "test", "failure", "summary", "run"]
    time: float
    style: str  # a severity, resolved or note
    title: str
    sections: list[MessageSection]
    footer: str | None = None
    link: str | None = None  # for the footer
    alerts: Sequence[Alert] = ()
    last_notified: Sequence[Alert | None] = ()  # each of them as it was last sent to this receiver
    recipient: str | None = None  # the user whom it is for, at a receiver that writes to each owner

    def as_text(self) -> str:
        lines = [self.title]
        for section in self.sections:
            fix = section.fix and f"Fix: {section.fix}"
            lines += filter(None, [section.heading, *section.lines, fix, " · ".join(section.facts), section.link])
        return "\n".join(map(printable, filter(None, [*lines, self.footer])))


def page_link(base_url: str | None, path: str) -> str | None:
    return f"{base_url.rstrip('/')}/{path}" if base_url else None


def alert_link(base_url: str | None, alert: Alert) -> str | None:
    return page_link(base_url, f"alerts/{quote(alert.id, safe='')}")


def compose(
    event: Event, alerts: Sequence[Alert], base_url: str | None, now: float, max_sections: int | None = None
) -> Notification:
    ranked = sorted(alerts, key=_wasted_first if event == "digest" else harm)
    by_key = defaultdict(list)
    for alert in ranked:
        by_key[group_key(alert)].append(alert)
    groups = [_hub_first(group) for group in by_key.values()]
    limit = max_sections or (_MAX_SECTIONS if event == "firing" else _MAX_BRIEF_SECTIONS)
    alone = len(groups) == 1
    left_out = [alert for group in groups[limit:] for alert in group]
    sections = [_section(event, group, alone, base_url, now) for group in groups[:limit]]
    if event == "digest":
        # No other message is about these, so the worst of each kind comes with its fix.
        worst_of_kind = {group[0].kind: group[0] for group in reversed(groups)}.values()
        sections = [
            section._replace(fix=group[0].fix) if group[0] in worst_of_kind and group[0].state == "firing" else section
            for section, group in zip(sections, groups, strict=False)
        ]
    return Notification(
        event=event,
        time=now,
        style={"resolved": "resolved", "missed": "resolved", "digest": "note"}.get(event, ranked[0].severity),
        title=_PREFIXES[event] + (_heading(ranked) if alone else f"{len(ranked)} alerts on {_place(ranked)}"),
        sections=sections,
        footer=f"And {len(left_out)} more: {_tally(left_out)}." if left_out else None,
        link=page_link(base_url, "alerts"),
        alerts=alerts,
    )


def note(title: str, lines: Sequence[str], now: float) -> Notification:
    return Notification("announcement", now, "note", title, [MessageSection(None, list(lines))] if lines else [])


def trial_notification(node: str, now: float) -> Notification:
    """For `gpuwatch notify test`. Alertmanager and the webhook need an alert, so it carries one of a made-up kind."""
    summary = f"This is a test, sent by gpuwatch notify test on {node}. Nothing is wrong."
    alert = open_alert(node_finding("gpuwatch_test", "info", summary, evidence=(), fix=""), node, now)
    return note("Test message from gpuwatch", [summary], now)._replace(
        event="test", alerts=[alert], last_notified=[None]
    )


def _hub_first(group: list[Alert]) -> list[Alert]:
    """Among equals, the hub's alert about a whole job leads, since it names the rank that the others wait for."""
    worst = group[0]
    return sorted(
        group, key=lambda alert: (alert.source, alert.state, alert.severity) != ("hub", worst.state, worst.severity)
    )


def _wasted_first(alert: Alert) -> tuple[float, ...]:
    return (alert.state == "resolved", -len(alert.gpus), -(alert.wasted_bytes or 0), alert.started_at)


def _section(event: Event, group: list[Alert], alone: bool, base_url: str | None, now: float) -> MessageSection:
    worst = group[0]
    active = worst.state == "firing"
    nodes = _nodes(group)
    # One job's alerts have one cause. Those with no job may be as unlike as a lost GPU and a hot one.
    described = group[: 1 if worst.job or traits_of(worst.kind).makes_node_stale else _MAX_SUMMARIES]
    lines = [_summary(alert, name_node=len(nodes) > 1) for alert in described]
    if event == "firing" and alone:
        lines[1:1] = [f"• {line}" for line in worst.evidence[:_MAX_EVIDENCE]]
    if len(group) > len(described):
        lines.append(f"{len(group)} alerts like this, on {listed(nodes, limit=20)}.")
    hits_jobs = traits_of(worst.kind).hits_jobs  # such a job may have died, which still matters once the fault is over
    if (active or hits_jobs) and (at_risk := _at_risk(group)):
        lines.append(f"{'Jobs hit' if hits_jobs else 'At risk'}: {at_risk}.")
    users = sorted({user for alert in group for user in alert.users})
    return MessageSection(
        heading=None if alone else _heading(group),
        lines=lines,
        fix=worst.fix if active and (alone or event == "firing") else None,
        facts=_facts(event, worst, users, now),
        users=users if active else (),
        link=alert_link(base_url, worst),
        style=worst.severity if active else "resolved",
    )


def _summary(alert: Alert, name_node: bool) -> str:
    """A summary speaks of "GPU 3" and of pids, which mean nothing without their node. The hub's own name it."""
    node = f"On {shortened(alert.node, 64)}: " if name_node and alert.source == "agent" else ""
    return f"{'Was: ' if alert.state == 'resolved' else ''}{node}{alert.summary}"


def _facts(event: Event, alert: Alert, users: list[str], now: float) -> list[str]:
    facts: list[str] = [alert.severity] if alert.state == "firing" else []
    if users:
        facts.append(listed(users, limit=4))
    if job := scheduled_job(alert.job):
        facts.append(job)
    if len(alert.nodes) > 1:
        facts.append(f"across {listed((shortened(node, 64) for node in alert.nodes), limit=6)}")
    if alert.pids:
        facts.append(f"pid {listed(alert.pids, limit=3)}")
    if alert.state == "resolved":
        facts.append(f"lasted {format_duration(max(0, alert.time - alert.started_at))}")
        if event != "resolved" or now - alert.time > _MAX_PROMPT_SECONDS:
            facts.append(f"ended {format_duration(max(0, now - alert.time))} ago")
    elif event != "firing" or now - alert.started_at > _MAX_PROMPT_SECONDS:
        facts.append(f"for {format_duration(max(0, now - alert.started_at))}")
    return facts


def scheduled_job(job: Job | None) -> str | None:
    """Names a job whose id means something to people."""
    if job and job.kind in ("slurm", "kubernetes", "docker", "podman"):
        return f"{job.kind} job {shortened(job.array_id or job.id, 60)}"
    return None


def _at_risk(group: list[Alert]) -> str:
    names = {}
    for bystander in (bystander for alert in group for bystander in alert.at_risk):
        details = [f"pid {listed(bystander.pids, limit=2)}" if bystander.pids else None]
        details.append(format_size(bystander.memory_used) if bystander.memory_used else None)
        job = scheduled_job(bystander.job)
        name = f"{bystander.user}'s {job or 'job'}" if bystander.user else job or "a job"
        names[bystander.user, bystander.job] = f"{name} ({', '.join(filter(None, details))})" if any(details) else name
    return listed(names.values(), limit=4)


def _heading(group: list[Alert]) -> str:
    kind, place = traits_of(group[0].kind), _place(group)
    return kind.heading.format(place=place) if kind.heading else f"{kind.title} on {place}"


def _nodes(alerts: list[Alert]) -> list[str]:
    return sorted({alert.node for alert in alerts})


def _place(alerts: list[Alert]) -> str:
    nodes = _nodes(alerts)
    if len(nodes) > 1:
        return counted(len(nodes), "node")
    gpus = sorted({gpu for alert in alerts for gpu in alert.gpus})
    return shortened(nodes[0], 64) + (f", {named('GPU', gpus)}" if gpus else "")


def _tally(alerts: list[Alert]) -> str:
    kinds = Counter(alert.kind for alert in alerts).most_common()
    return listed(f"{title_of(kind)} ({count})" for kind, count in kinds)
