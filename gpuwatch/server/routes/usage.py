"""Reports: GPU-hours by owner, and what became of one job."""

import re
from collections.abc import Container, Hashable, Sequence
from contextlib import suppress
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs
from werkzeug.exceptions import NotFound, TooManyRequests

from gpuwatch.alerts.search import Search
from gpuwatch.charts.grid import MAX_RANGE_DAYS
from gpuwatch.charts.queries import Window, job_history
from gpuwatch.config.settings import Settings
from gpuwatch.errors import BadCursor, StorageError, UserError
from gpuwatch.model.finding import Alert
from gpuwatch.model.job import Job
from gpuwatch.model.usage import SORT_COLUMNS, Grouping, JobReport, UsageReport
from gpuwatch.notify.manager import AlertManager
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.routes.postmortems import shown_to
from gpuwatch.server.routing import Caller, Clock, Download, Name, PageQuery, Routes, Since, Until
from gpuwatch.store.history import History
from gpuwatch.text import shortened
from gpuwatch.usage.groups import Filters
from gpuwatch.usage.job_report import nodes_last_seen_with, stored_report
from gpuwatch.usage.job_verdict import with_verdict
from gpuwatch.usage.periods import parse_period
from gpuwatch.usage.report import SortedReport
from gpuwatch.usage.report_cache import MAX_CACHED_REPORTS, ReportCache
from gpuwatch.usage.spreadsheet import csv_filename, usage_csv

routes = Routes()

_CURSOR = re.compile(r"(?P<row>[0-9]{1,9})(-(?P<snapshot>[0-9a-f]{16}))?")
# Somebody who clicks through the first pages should not wait for a million rows to be sorted. A program that reads
# on gets a snapshot, or it would have the report summed again for every page.
_MAX_ROWS_WITHOUT_SNAPSHOT = 3000
_CSV_ROWS_PER_CHUNK = 500
# A longer file is streamed, which takes one of the few places in the report cache.
_MAX_BUFFERED_CSV_ROWS = 50_000
# Each job costs one search of the alerts, so a Slurm array with more tasks shows the findings of its latest ones.
_MAX_JOBS_SEARCHED = 50
_MAX_FINDINGS = 200
# The host's means weigh steps evenly, so the part-filled steps at a job's ends must be a small share of them.
_HOST_STEPS = 100
_SORT_HELP = f"One of {', '.join(SORT_COLUMNS)}. A leading - puts the largest first."


class UsageQuery(PageQuery, kw_only=True):
    by: Grouping = "user"
    since: Since = "7d"
    until: Until = "now"
    user: Name | None = None
    account: Name | None = None
    namespace: Name | None = None
    workload: Name | None = None
    node: Name | None = None
    partition: Name | None = None
    model: Annotated[Name, Meta(description="A GPU model's name, or words of it such as H100.")] | None = None
    sort: Annotated[Name, Meta(description=_SORT_HELP)] | None = None
    format: Annotated[Literal["json", "csv"], Meta(description="CSV has all rows.")] = "json"
    snapshot: Annotated[bool, Meta(description="Take all pages from the moment of the first, which is slower.")] = False


class JobReportQuery(Struct, kw_only=True):
    id: Annotated[Name, Meta(description="A job's id, a Slurm array's or array task's, or a group's or workload's.")]


@routes.get("/api/v1/usage", media_types=("text/csv",))
def get_usage(
    history: History, report_cache: ReportCache, cluster: Cluster, settings: Settings, clock: Clock, query: UsageQuery
) -> UsageReport | Download:
    """GPU-hours held, used and wasted, with energy and cost, by owner, place, GPU model or calendar."""
    now, cursor = clock(), _CURSOR.fullmatch(query.cursor or "0")
    if not cursor:
        raise BadCursor()
    if query.sort and query.sort.removeprefix("-") not in SORT_COLUMNS:
        raise UserError(f"sort: {shortened(query.sort, 40)!r} is not a column. {_SORT_HELP}")
    period = parse_period(query.since, query.until, now)
    if period[0] > now:
        raise UserError("since is in the future")
    filters = Filters(*(getattr(query, name) for name in Filters._fields))
    question = query.by, query.since, query.until, filters, query.sort
    rows, name = range(int(cursor["row"]), int(cursor["row"]) + query.limit), cursor["snapshot"]
    if query.format == "json" and name and (page := report_cache.read(name, question, rows)):
        return _continued_in(name, page)
    wants_all = query.format == "csv" or query.snapshot or rows.start >= _MAX_ROWS_WITHOUT_SNAPSHOT
    report = SortedReport(
        history.database,
        query.by,
        period,
        now,
        filters=filters,
        sort=query.sort,
        prices=settings.prices,
        expected_nodes={node.name for node in cluster.nodes()},
        max_rows=None if wants_all else rows.stop,
    )
    if query.format == "csv":
        return _as_csv(report, report_cache, question)
    page = report.page(rows)
    name = report_cache.keep(report, question) if wants_all and page.next else None
    return _continued_in(name, page) if name else page


def _continued_in(snapshot: str, page: UsageReport) -> UsageReport:
    return structs.replace(page, next=page.next and f"{page.next}-{snapshot}")


def _as_csv(report: SortedReport, report_cache: ReportCache, question: Hashable) -> Download:
    ranges = [range(at, at + _CSV_ROWS_PER_CHUNK) for at in range(0, report.row_count or 1, _CSV_ROWS_PER_CHUNK)]
    media_type, filename = "text/csv; charset=utf-8", csv_filename(report.page(range(0)))
    if report.row_count <= _MAX_BUFFERED_CSV_ROWS:
        return Download(b"".join(usage_csv(map(report.page, ranges))), media_type, filename)
    name = report_cache.keep(report, question)
    if not name:
        raise TooManyRequests(f"{MAX_CACHED_REPORTS} long reports are being read. Try again shortly.", retry_after=30)

    def read(rows: range) -> UsageReport:
        if page := report_cache.read(name, question, rows):
            return page
        raise StorageError("the download stalled, and its report has been dropped")

    return Download(usage_csv(map(read, ranges)), media_type, filename)


@routes.get("/api/v1/usage/job")
def get_job_report(
    alerts: AlertManager, history: History, cluster: Cluster, settings: Settings, caller: Caller, query: JobReportQuery
) -> JobReport:
    """A past or present job: a verdict, what it used and cost, how it ended, advice, findings and post-mortems."""
    return job_report(alerts, history, cluster, settings, caller, query.id)


def job_report(
    alerts: AlertManager,
    history: History,
    cluster: Cluster,
    settings: Settings,
    caller: Caller,
    job_id: str,
    only: Container[str] | None = None,
) -> JobReport:
    """`only` is as for `stored_report`."""
    with history.database.reading() as db:
        report = stored_report(db, job_id, settings, only)
        if report is None:
            raise NotFound(f"No job {shortened(job_id, 80)!r} has been seen on a GPU here.")
        last_seen_on = nodes_last_seen_with(db, report)
    ids = {job.id for job in report.jobs}
    nodes = list(filter(None, map(cluster.get, sorted({gpu.node for gpu in report.gpus}))))
    live = [node.report for node in nodes if node.report]
    running = any(process.job.id in ids for each in live for process in each.processes)
    reserved = any(held.job.id in ids for each in live for held in each.reservations)
    silent = [
        node.name
        for node in nodes
        if (not node.report and node.name in last_seen_on) or any(last.job.id in ids for last in node.last_jobs)
    ]
    report = structs.replace(
        _with_host_use(history, report),
        running=running,
        ended=not (running or reserved or silent),
        silent_nodes=silent,
        findings=_findings(alerts, report.jobs),
        postmortems=[shown_to(caller, each) for each in report.postmortems],
        awaiting_log=any(not ids.isdisjoint(each.awaited_jobs) for each in live),
    )
    return with_verdict(report)


def _with_host_use(history: History, report: JobReport) -> JobReport:
    until = report.last_seen + 1
    window = Window(max(report.first_seen, until - MAX_RANGE_DAYS * 86400), until, _HOST_STEPS)
    with suppress(UserError):  # a job of more node-hours than a chart may cover
        if host := job_history(history, report.id.strip(), window).host:
            return structs.replace(report, host_mean=host.overall_mean, host_peak=host.overall_max)
    return report


def _findings(alerts: AlertManager, jobs: Sequence[Job]) -> list[Alert]:
    found: dict[str, Alert] = {}
    for job in jobs[-_MAX_JOBS_SEARCHED:]:
        for alert in alerts.search(Search(job=job.id, or_at_risk=True), "all", _MAX_FINDINGS).alerts:
            # The search also matches names, and one job may be named like another's id.
            if any(other and other.id == job.id for other in (alert.job, *(each.job for each in alert.at_risk))):
                found[alert.id] = alert
    return sorted(found.values(), key=lambda alert: -alert.started_at)[:_MAX_FINDINGS]
