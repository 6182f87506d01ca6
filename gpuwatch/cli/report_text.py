"""Reports as plain text, which reads the same in a terminal, a mail and a job's output file."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from gpuwatch.model.finding import Alert
from gpuwatch.model.kinds import title_of, traits_of
from gpuwatch.model.postmortem import PostMortem
from gpuwatch.model.usage import CALENDAR_GROUPINGS, JobReport, Usage, UsageReport, UsageRow
from gpuwatch.text import counted, format_amount, format_duration, format_size, listed, printable, shortened
from gpuwatch.usage.job_verdict import facts, fix_of, is_own

_UNKNOWN = "-"
_MAX_CELL_WIDTH = 48
# The columns of a longer table are as wide as these first rows and the total need.
_MAX_ROWS_MEASURED = 10_000
_MAX_GPUS = 16
_MAX_FINDINGS = 10
_MAX_POSTMORTEMS = 3
# The last seconds of a period are not stored yet, so a gap of less than this on every GPU is not an outage.
_MIN_MISSING_SECONDS = 60
# Each process's first sample has no utilization, so a little unknown time is usual.
_MIN_MENTIONED_UNKNOWN_FRACTION = 0.005


def usage_lines(pages: Iterator[UsageReport]) -> Iterator[str]:
    report = next(pages)
    by = f"UTC {report.by}" if report.by in CALENDAR_GROUPINGS else report.by
    filters = "".join(f", {name} {printable(value)}" for name, value in report.filters.items())
    yield f"GPU-hours by {by}{filters}, {_when(report.since)} to {_when(report.until, zone=True)}"
    yield ""
    if report.rows:
        yield from _usage_table(report, pages)
    else:
        nothing = "Nothing that matches held a GPU." if report.filters else "No GPU was held."
        yield nothing if report.observed_hours else "Nothing was recorded in this period."
    total, capacity = report.total, report.observed_hours + report.no_data_hours
    if report.observed_hours:
        yield ""
        held, observed = format_amount(total.held_hours), format_amount(report.observed_hours)
        yield f"{held} of {observed} observed GPU-hours were held."
    if total.unknown_hours > total.held_hours * _MIN_MENTIONED_UNKNOWN_FRACTION:
        yield f"For {format_amount(total.unknown_hours)} of those, no reading tells whether they were used."
    if report.peak_gpus_held:
        yield f"GPUs held: {report.mean_gpus_held:,.1f} on average, and {report.peak_gpus_held:,.1f} at the peak."
    if total.unpriced_hours:
        yield f"The cost leaves out {format_amount(total.unpriced_hours)} GPU-hours on models that have no price."
    if report.unheld_energy_kwh and round(report.unheld_energy_kwh, 2):
        yield f"GPUs that nobody held drew another {format_amount(report.unheld_energy_kwh)} kWh."
    length = report.until - max(report.since, report.recorded_since or 0)
    if report.no_data_hours * length > capacity * _MIN_MISSING_SECONDS:
        share = min(report.no_data_hours / capacity, 0.99 if report.observed_hours else 1)
        part = f"{share:.0%}" if share >= 0.01 else "under 1%"
        yield f"No data for {format_amount(report.no_data_hours)} GPU-hours, {part} of the period."
    if report.recorded_since and report.recorded_since > report.since:
        yield f"Records begin at {_when(report.recorded_since)}."


def _usage_table(report: UsageReport, later_pages: Iterator[UsageReport]) -> Iterator[str]:
    names = [report.by, "name", "user"] if report.by == "job" else [report.by]
    # These columns' titles, and the field that both a row and the whole report have for each.
    extra: dict[str, str] = {}
    if report.by in ("model", *CALENDAR_GROUPINGS):
        extra |= {"mean GPUs": "mean_gpus_held", "peak GPUs": "peak_gpus_held"}
    if report.by in ("node", *CALENDAR_GROUPINGS):
        extra["no data"] = "no_data_hours"

    def cells(usage: Usage, whole: UsageRow | UsageReport) -> list[str]:
        hours = usage.held_hours, usage.used_hours, usage.weighted_hours, usage.wasted_hours
        waste = usage.idle_hours, usage.stalled_hours, usage.stray_hours
        rest = [usage.energy_kwh, *[usage.cost] * len(cost), *(getattr(whole, field) for field in extra.values())]
        return [*map(format_amount, (*hours, *waste)), _percent(usage.mean_utilization), *map(format_amount, rest)]

    cost = [report.currency] if report.currency is not None else []

    def row_cells(row: UsageRow) -> list[str]:
        label = row.name or ("(unknown)" if report.by in ("user", "job", "model") else "(none)")
        texts = [row.job.array_id or label, row.job.name, row.user] if row.job else [label, None, row.user]
        return [*(text or _UNKNOWN for text in texts[: len(names)]), *cells(row, row)]

    head = [*names, "held", "used", "weighted", "wasted", "idle", "stalled", "stray", "util", "kWh", *cost, *extra]
    total = ["total", *[""] * (len(names) - 1), *cells(report.total, report)]
    rows = map(row_cells, chain(report.rows, (row for page in later_pages for row in page.rows)))
    first_rows = [head, *islice(rows, _MAX_ROWS_MEASURED)]
    return _aligned(chain(first_rows, rows, [total]), texts=len(names), measured=[*first_rows, total])


def job_lines(report: JobReport) -> Iterator[str]:
    return map(printable, _job_lines(report))


def _job_lines(report: JobReport) -> Iterator[str]:
    job = report.jobs[-1]
    about = [None if job.pod else job.name, listed(report.users), job.account and f"account {job.account}"]
    about += [f"{job.workload_kind} {job.workload_id}"] if job.workload else []
    about += [counted(len(report.jobs), "job")] if len(report.jobs) > 1 else []
    yield f"Job {report.id}" + (f" ({', '.join(filter(None, about))})" if any(about) else "")
    yield report.verdict
    yield ""
    nodes = listed(sorted({gpu.node for gpu in report.gpus}), 4)
    first, last = report.first_seen, report.last_seen
    if report.running:
        held = "Running", f"on {nodes} since {_when(first, zone=True)}"
    else:
        held = "Held", f"on {nodes} from {_when(first)} to {_when(last, zone=True)}"
    yield from (f"{label + ':':<13}{text}" for label, text in [*facts(report), held])
    if report.advice:
        yield ""
        yield "Advice"
        yield from (f"  {line}" for line in report.advice)
    for postmortem in report.postmortems[:_MAX_POSTMORTEMS]:
        yield from _postmortem_lines(postmortem)
    yield from _more(len(report.postmortems) - _MAX_POSTMORTEMS, "post-mortem")
    for alert in report.findings[:_MAX_FINDINGS]:
        yield from _finding_lines(alert, report)
    yield from _more(len(report.findings) - _MAX_FINDINGS, "finding")
    if report.ended and not report.postmortems:
        yield ""
        yield "If it failed, `gpuwatch explain LOG` reads its log."
    if len(report.gpus) > 1:
        yield ""
        yield from _gpu_table(report)


def _gpu_table(report: JobReport) -> Iterator[str]:
    rows = [["node", "GPU", "peak memory", "util", "held"]]
    for gpu in report.gpus[:_MAX_GPUS]:
        peak = _UNKNOWN if gpu.peak_memory is None else format_size(gpu.peak_memory)
        rows.append([gpu.node, str(gpu.gpu), peak, _percent(gpu.mean_utilization), format_amount(gpu.held_hours)])
    yield from _aligned(rows, texts=1, measured=rows)
    yield from _more(len(report.gpus) - _MAX_GPUS, "GPU")


def _postmortem_lines(postmortem: PostMortem) -> Iterator[str]:
    yield ""
    rank = "" if postmortem.rank is None else f", rank {postmortem.rank}"
    status = "confirmed" if postmortem.confirmed else "unconfirmed"
    yield f"Post-mortem ({status}), {postmortem.node} GPU {postmortem.gpu}{rank}, {_when(postmortem.time)}"
    yield f"  {postmortem.summary}"
    for finding in postmortem.findings:
        yield f"  {title_of(finding.kind)}" + ("" if postmortem.log_withheld else f": {finding.summary}")
        yield from (f"    {line}" for line in finding.evidence if line not in postmortem.evidence)
        yield from [f"    Fix: {finding.fix}"] if finding.fix else []
    if postmortem.log_withheld:
        yield "  Only the job's owner and admins see the details. `gpuwatch explain LOG` gives them from its log."
    yield from (f"  {line}" for line in postmortem.evidence)
    for holder in postmortem.holders[:_MAX_GPUS]:
        size = _UNKNOWN if holder.memory_used is None else format_size(holder.memory_used)
        yield f"  {size:>10}  {holder.name} (pid {holder.pid}, {holder.user or 'unknown user'})"
    yield f"  Recording: /api/v1/postmortems/{postmortem.id}/recording"


def _finding_lines(alert: Alert, report: JobReport) -> Iterator[str]:
    if alert.state == "resolved":
        end = f"for {format_duration(max(0, alert.time - alert.started_at))}"
    else:
        end = "until the job ended" if report.ended else "still firing"
    yield ""
    yield f"{title_of(alert.kind)} ({alert.severity}), {alert.node}, from {_when(alert.started_at)}, {end}"
    yield f"  {alert.summary}" if end == "still firing" else f'  The alert said: "{alert.summary}"'
    if not is_own(alert, report):
        whose = "the machine's" if traits_of(alert.kind).about_machine else "another job's"
        yield f"  This was {whose}, and put this job at risk."
    elif (fix := fix_of(alert, report)) and fix not in report.advice and (report.ended or alert.state == "firing"):
        yield f"  Fix: {fix}"


def _more(count: int, noun: str) -> list[str]:
    return [f"And {counted(count, f'more {noun}')}: --json has all."] if count > 0 else []


def _aligned(rows: Iterable[Sequence[str]], texts: int, measured: Iterable[Sequence[str]]) -> Iterator[str]:
    """Aligns the first `texts` columns left and the numbers right. The first column is an id, and is never cut."""

    def shown(row: Sequence[str]) -> list[str]:
        return [printable(row[0]), *(shortened(printable(cell), _MAX_CELL_WIDTH) for cell in row[1:])]

    widths = [min(_MAX_CELL_WIDTH, max(map(len, column))) for column in zip(*map(shown, measured), strict=True)]
    for row in map(shown, rows):
        padded = ((cell.ljust if at < texts else cell.rjust)(widths[at]) for at, cell in enumerate(row))
        yield "  ".join(padded).rstrip()


def _percent(value: float | None) -> str:
    return _UNKNOWN if value is None else f"{value:.0f}%"


def _when(moment: float, zone: bool = False) -> str:
    return time.strftime("%Y-%m-%d %H:%M" + " %Z" * zone, time.localtime(moment))
