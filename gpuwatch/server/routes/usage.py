"""Reports: GPU-hours by owner, and what became of one job."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct
from werkzeug.exceptions import NotFound

from gpuwatch.alerts.search import Search
from gpuwatch.errors import BadCursor, UserError
from gpuwatch.model.finding import Alert
from gpuwatch.model.job import Job
from gpuwatch.model.report import NodeReport
from gpuwatch.model.usage import Grouping, JobReport, UsageReport
from gpuwatch.notify.manager import AlertManager
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.routes.history import Name, Since, Until
from gpuwatch.server.routes.postmortems import shown_to
from gpuwatch.server.routing import Caller, Clock, Download, PageQuery, Routes
from gpuwatch.store import postmortems, user_jobs
from gpuwatch.store.history import History
from gpuwatch.text import shortened
from gpuwatch.usage.periods import parse_period
from gpuwatch.usage.report import Filters, job_usage, usage_report
from gpuwatch.usage.spreadsheet import usage_csv

routes = Routes()

_MAX_CSV_ROWS = 50_000
# Each job costs one search of the alerts, so a Slurm array with more tasks shows the findings of its latest ones.
_MAX_JOBS_SEARCHED = 50
_MAX_FINDINGS = 200
_MAX_POSTMORTEMS = 100


class UsageQuery(PageQuery, kw_only=True):
    by: Grouping = "user"
    since: Since = "7d"
    until: Until = "now"
    user: Name | None = None
    account: Name | None = None
    namespace: Name | None = None
    workload: Name | None = None
    node: Name | None = None
    format: Annotated[Literal["json", "csv"], Meta(description="CSV has all rows, up to 50,000.")] = "json"


class JobReportQuery(Struct, kw_only=True):
    id: Annotated[Name, Meta(description="A job's id, a Slurm array's or array task's, or a group's or workload's.")]


@routes.get("/api/v1/usage", media_types=("text/csv",))
def get_usage(history: History, cluster: Cluster, clock: Clock, query: UsageQuery) -> UsageReport | Download:
    """GPU-hours held, used and wasted, and energy, by user, job, account, namespace, workload or node."""
    now, cursor = clock(), query.cursor or "0"
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
        raise BadCursor()
    period = parse_period(query.since, query.until, now)
    if period[0] > now:
        raise UserError("since is in the future")
    with history.database.reading() as db:
        report = usage_report(
            db,
            query.by,
            period,
            now,
            filters=Filters(query.user, query.account, query.node, query.namespace, query.workload),
            expected_nodes={node.name for node in cluster.nodes()},
            page=range(_MAX_CSV_ROWS) if query.format == "csv" else range(int(cursor), int(cursor) + query.limit),
        )
    if query.format == "json":
        return report
    if report.next:
        raise UserError(f"that is more than {_MAX_CSV_ROWS:,} rows; choose a shorter period, or one user or account")
    filename = f"gpu-usage-by-{query.by}-{datetime.fromtimestamp(report.since):%Y-%m-%d}.csv"
    return Download(usage_csv(report), "text/csv; charset=utf-8", filename)


@routes.get("/api/v1/usage/job")
def get_job_report(
    alerts: AlertManager, history: History, cluster: Cluster, caller: Caller, query: JobReportQuery
) -> JobReport:
    """A past or present job: where and when it ran, its peak memory, its findings and its post-mortems."""
    with history.database.reading() as db:
        rows = user_jobs.find_job(db, query.id.strip())
        total, gpus = job_usage(db, [row.id for row in rows])
        jobs = list({(job.kind, job.id): job for _, _, job in rows}.values())
        job_postmortems = postmortems.of_jobs(db, [job.id for job in jobs])
    if not gpus:
        raise NotFound(f"No job {shortened(query.id, 80)!r} has been seen on a GPU here.")
    reports = [node.report for node in map(cluster.get, {gpu.node for gpu in gpus}) if node and node.report]
    return JobReport(
        id=query.id,
        jobs=jobs,
        users=sorted({row.user for row in rows if row.user}),
        running=_is_running(reports, jobs),
        first_seen=min(gpu.first_seen for gpu in gpus),
        last_seen=max(gpu.last_seen for gpu in gpus),
        peak_memory=max((gpu.peak_memory for gpu in gpus if gpu.peak_memory is not None), default=None),
        usage=total,
        gpus=gpus,
        findings=_findings(alerts, jobs),
        postmortems=[shown_to(caller, each) for each in job_postmortems[:_MAX_POSTMORTEMS]],
        awaiting_log=any(job.id in report.awaited_jobs for report in reports for job in jobs),
    )


def _is_running(reports: Sequence[NodeReport], jobs: Sequence[Job]) -> bool:
    ids = {job.id for job in jobs}
    return any(process.job.id in ids for report in reports for process in report.processes)


def _findings(alerts: AlertManager, jobs: Sequence[Job]) -> list[Alert]:
    found: dict[str, Alert] = {}
    for job in jobs[-_MAX_JOBS_SEARCHED:]:
        for alert in alerts.search(Search(job=job.id, or_at_risk=True), "all", _MAX_FINDINGS).alerts:
            # The search also matches names, and one job may be named like another's id.
            if any(other and other.id == job.id for other in (alert.job, *(each.job for each in alert.at_risk))):
                found[alert.id] = alert
    return sorted(found.values(), key=lambda alert: -alert.started_at)[:_MAX_FINDINGS]
