"""Mails the owner of a large job its report, once it has ended."""

from contextlib import suppress

from gpuwatch.alerts.owners import is_person, submission_of
from gpuwatch.config.settings import Settings
from gpuwatch.errors import StorageError
from gpuwatch.model.notice import Notice
from gpuwatch.model.usage import JobReport
from gpuwatch.notify.manager import AlertManager
from gpuwatch.notify.notices import program_and_job, report_command
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.routes.usage import job_report
from gpuwatch.server.routing import Caller
from gpuwatch.store.history import History
from gpuwatch.usage.ended_jobs import Run, large_runs_last_seen
from gpuwatch.usage.job_verdict import facts

# By now every node has pushed the job's last rollup and post-mortem, and a pause between two stages is mostly over.
_MIN_ENDED_SECONDS = 300
# This covers a restart or an upgrade. It must stay under a day, for which a mailbox remembers what it was offered.
_MAX_ENDED_SECONDS = 2 * 3600
_READER = Caller(can_read=True)  # who is shown no text from a job's log


def mail_summaries(alerts: AlertManager, history: History, cluster: Cluster, settings: Settings, now: float) -> None:
    if not (settings.email.has_addresses and settings.email.summary_gpu_hours):
        return
    with suppress(StorageError):  # history reports its own failures, and the next call tries again
        with history.database.reading() as db:
            period = now - _MAX_ENDED_SECONDS, now - _MIN_ENDED_SECONDS
            runs = large_runs_last_seen(db, *period, settings.email.summary_gpu_hours)
        for run in runs:
            if is_person(run.user, run.job) and alerts.awaits_notice(run.user, _key(run)):
                report = job_report(alerts, history, cluster, settings, _READER, run.job.run, only=run.job_ids)
                if report.ended and now - report.last_seen >= _MIN_ENDED_SECONDS:
                    alerts.queue_notice(run.user, _notice(run, report))


def _key(run: Run) -> str:
    return f"summary|{min(run.job_ids)}"


def _notice(run: Run, report: JobReport) -> Notice:
    job = run.job
    figures = [f"• {label}: {text}" for label, text in facts(report)]
    return Notice(
        key=_key(run),
        event="summary",
        topic=f"summary|{submission_of(job)}",
        title=f"{program_and_job(job, job.name or 'Your job')} has ended",
        lines=(report.verdict, *figures, *report.advice, f"The full report: `{report_command(job)}`"),
        job_id=job.run,
    )
