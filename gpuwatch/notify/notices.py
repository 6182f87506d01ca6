"""What an owner is told of a failure, and how alerts and notices make one notification."""

import math
import shlex
from collections.abc import Sequence
from urllib.parse import quote

from gpuwatch.alerts.mailbox import DAY
from gpuwatch.alerts.owners import is_person, submission_of
from gpuwatch.model.finding import Alert
from gpuwatch.model.job import Job
from gpuwatch.model.kinds import title_of
from gpuwatch.model.notice import Notice
from gpuwatch.model.postmortem import PostMortem
from gpuwatch.notify.notification import MessageSection, Notification, compose, page_link, scheduled_job
from gpuwatch.text import shortened

_MAX_SECTIONS = 12  # of alerts, and again of notices
_MAX_EVIDENCE = 4
# The ranks of one run fail within this time of each other, since a collective times out after 10 minutes.
_MAX_FAILURE_SPREAD_SECONDS = 900


def owner_to_notify(postmortem: PostMortem, now: float) -> str | None:
    """An owner is told only a cause that is confirmed, and not one that lay in a spool for over a day."""
    user, job = postmortem.victim.user, postmortem.victim.job
    is_news = postmortem.confirmed and postmortem.findings and now - postmortem.time < DAY
    return user if is_news and user and is_person(user, job) else None


def same_failure_since(postmortem: PostMortem) -> float:
    """A notice with this failure's key is about the same failure if it was first offered after this time."""
    # A group such as node1:29500 is also that of the user's next run, whose failure is news again.
    job = postmortem.victim.job
    may_be_rerun = job and job.group and not postmortem.secondary
    return postmortem.time - _MAX_FAILURE_SPREAD_SECONDS if may_be_rerun else -math.inf


def failure_notice(postmortem: PostMortem) -> Notice:
    """For a confirmed post-mortem. Every rank and node of one job gives the same key, and the first to fail is told."""
    postmortem = postmortem.without_log_text()
    victim, job, cause = postmortem.victim, postmortem.victim.job, postmortem.findings[0].kind
    lines = [postmortem.summary, *(f"• {line}" for line in postmortem.evidence[:_MAX_EVIDENCE])]
    # The report's command cannot show who runs it, so it withholds the log's text from the owner too.
    lines.append("Mail never quotes a job's log. For the error and its fix, run `gpuwatch explain LOG` on yours.")
    if job:
        lines.append(f"The job's report: `{report_command(job)}`")
    return Notice(
        key=f"failure|{job.run if job else postmortem.id}",
        event="failure",
        topic=f"{cause}|{submission_of(job) if job else postmortem.id}",
        title=f"{program_and_job(job, victim.name)} failed: {title_of(cause)}",
        lines=tuple(lines),
        facts=(f"pid {victim.pid} on {shortened(postmortem.node, 64)}",),
        job_id=job.run if job else None,
        failed=True,
        precedence=(*map(float, postmortem.precedence), -postmortem.revision),
    )


def run_notice(run_id: str, node: str, ending: str, lines: Sequence[str], failed: bool) -> Notice:
    """For `gpuwatch run --notify`."""
    key = f"run|{run_id}"
    return Notice(key=key, event="run", topic=key, title=f"{ending} on {node}", lines=tuple(lines), failed=failed)


def program_and_job(job: Job | None, program: str) -> str:
    """Such as `train.py (slurm job 41)`."""
    name, scheduled = shortened(program, 60), scheduled_job(job)
    return f"{name} ({scheduled})" if scheduled else name


def report_command(job: Job) -> str:
    return f"gpuwatch report --job {shlex.quote(job.run)}"


def compose_for_owner(
    user: str, alerts: Sequence[Alert], notices: Sequence[Notice], base_url: str | None, now: float, alerts_first: bool
) -> Notification:
    """`notices` come with the most important first, and `alerts_first` says that an alert matters more still."""
    parts = [notice_notification(notice, base_url, now) for notice in notices[:_MAX_SECTIONS]]
    footers = [f"And {len(notices) - len(parts)} more jobs that ended."] if len(notices) > len(parts) else []
    if alerts:
        is_firing = any(alert.state == "firing" for alert in alerts)
        of_alerts = compose("firing" if is_firing else "missed", alerts, base_url, now, _MAX_SECTIONS)
        parts.insert(0 if alerts_first else len(parts), of_alerts)
        footers += filter(None, [of_alerts.footer])
    first = parts[0]._replace(recipient=user, alerts=alerts, footer=" ".join(footers) or None)
    if len(parts) == 1:
        return first
    sections = [each._replace(heading=each.heading or part.title) for part in parts for each in part.sections]
    return first._replace(title=f"{first.title}, and {len(sections) - len(first.sections)} more", sections=sections)


def notice_notification(notice: Notice, base_url: str | None, now: float) -> Notification:
    link = page_link(base_url, f"jobs/{quote(notice.job_id, errors='replace')}") if notice.job_id else None
    style = "critical" if notice.failed else "note"
    section = MessageSection(None, list(notice.lines), facts=notice.facts, link=link, style=style)
    return Notification(notice.event, now, style, notice.title, [section])
