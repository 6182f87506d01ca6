"""Reports as plain text, which reads the same in a terminal, a mail and a job's output file."""

import time
from collections.abc import Iterator, Sequence

from gpuwatch.model.finding import Alert
from gpuwatch.model.kinds import title_of
from gpuwatch.model.postmortem import PostMortem
from gpuwatch.model.usage import JobReport, Usage, UsageReport
from gpuwatch.text import counted, format_duration, format_size, listed, printable, shortened

_UNKNOWN = "-"
_MAX_CELL_WIDTH = 48
_MAX_GPUS = 16
_MAX_FINDINGS = 10
_MAX_POSTMORTEMS = 3
# The last few seconds of any period are not stored yet, so a smaller gap than this is not mentioned.
_MIN_MENTIONED_MISSING_FRACTION = 0.005


def usage_lines(report: UsageReport) -> Iterator[str]:
    yield f"GPU-hours by {report.by}, {_when(report.since)} to {_when(report.until, zone=True)}"
    yield ""
    if report.rows:
        yield from _usage_table(report)
    else:
        yield "No GPU was held." if report.observed_hours else "Nothing was recorded in this period."
    total, capacity = report.total, report.observed_hours + report.no_data_hours
    if report.observed_hours:
        yield ""
        yield f"{_hours(total.held_hours)} of {_hours(report.observed_hours)} observed GPU-hours were held."
    if total.unknown_hours > total.held_hours * _MIN_MENTIONED_MISSING_FRACTION:
        yield f"For {_hours(total.unknown_hours)} of those, no reading tells whether they were used."
    if report.unheld_energy_kwh and round(report.unheld_energy_kwh, 2):
        yield f"GPUs that nobody held drew another {_hours(report.unheld_energy_kwh)} kWh."
    if report.no_data_hours > capacity * _MIN_MENTIONED_MISSING_FRACTION:
        share = min(report.no_data_hours / capacity, 0.99 if report.observed_hours else 1)
        yield f"No data for {_hours(report.no_data_hours)} GPU-hours, {share:.0%} of the period."
    if report.recorded_since and report.recorded_since > report.since:
        yield f"Records begin at {_when(report.recorded_since)}."


def _usage_table(report: UsageReport) -> Iterator[str]:
    names = [report.by, "name", "user"] if report.by == "job" else [report.by]
    extra = ["no data"] if report.by == "node" else []
    rows = [[*names, "held", "used", "wasted", "idle", "stalled", "stray", "util", "kWh", *extra]]
    for row in report.rows:
        label = row.name or ("(none)" if report.by in ("account", "namespace", "workload") else "(unknown)")
        texts = [row.job.array_id or label, row.job.name, row.user] if row.job else [label, None, row.user]
        missing = [_hours(row.no_data_hours)] if extra else []
        rows.append([*(text or _UNKNOWN for text in texts[: len(names)]), *_usage_cells(row), *missing])
    missing = [_hours(report.no_data_hours)] if extra else []
    rows.append(["total", *[""] * (len(names) - 1), *_usage_cells(report.total), *missing])
    return _aligned(rows, texts=len(names))


def _usage_cells(usage: Usage) -> list[str]:
    hours = usage.held_hours, usage.used_hours, usage.wasted_hours, usage.idle_hours, usage.stalled_hours
    return [*map(_hours, (*hours, usage.stray_hours)), _percent(usage.mean_utilization), _hours(usage.energy_kwh)]


def job_lines(report: JobReport) -> Iterator[str]:
    return map(printable, _job_lines(report))


def _job_lines(report: JobReport) -> Iterator[str]:
    job, usage = report.jobs[-1], report.usage
    about = [None if job.pod else job.name, listed(report.users), job.account and f"account {job.account}"]
    about += [f"{job.workload_kind} {job.workload_id}"] if job.workload else []
    about += [counted(len(report.jobs), "job")] if len(report.jobs) > 1 else []
    yield f"Job {report.id}" + (f" ({', '.join(filter(None, about))})" if any(about) else "")
    place = f"{counted(len(report.gpus), 'GPU')} of {listed(sorted({gpu.node for gpu in report.gpus}), 4)}"
    length = format_duration(report.last_seen - report.first_seen)
    if report.running:
        yield f"Running on {place} since {_when(report.first_seen, zone=True)} ({length})."
    else:
        yield f"Held {place} from {_when(report.first_seen)} to {_when(report.last_seen, zone=True)} ({length})."
    fullest = max(report.gpus, key=lambda gpu: gpu.peak_memory or 0)
    if fullest.peak_memory is not None:
        capacity = f" of {format_size(fullest.memory_total)}" if fullest.memory_total else ""
        yield f"Peak memory: {format_size(fullest.peak_memory)}{capacity}, on {fullest.node} GPU {fullest.gpu}."
    energy = f"; {_hours(usage.energy_kwh)} kWh" if usage.energy_kwh else ""
    unknown = f", {_hours(usage.unknown_hours)} unknown" if usage.unknown_hours else ""
    yield (
        f"GPU-hours: {_hours(usage.held_hours)} held, {_hours(usage.used_hours)} used,"
        f" {_hours(usage.wasted_hours)} wasted{unknown}{energy}."
    )
    for postmortem in report.postmortems[:_MAX_POSTMORTEMS]:
        yield from _postmortem_lines(postmortem)
    yield from _more(len(report.postmortems) - _MAX_POSTMORTEMS, "post-mortem")
    for alert in report.findings[:_MAX_FINDINGS]:
        yield from _finding_lines(alert, report)
    yield from _more(len(report.findings) - _MAX_FINDINGS, "finding")
    if not report.postmortems and not report.findings:
        yield "No findings. If it failed, `gpuwatch explain LOG` reads its log."
    if len(report.gpus) > 1:
        yield ""
        yield from _gpu_table(report)


def _gpu_table(report: JobReport) -> Iterator[str]:
    rows = [["node", "GPU", "peak memory", "util", "held"]]
    for gpu in report.gpus[:_MAX_GPUS]:
        peak = _UNKNOWN if gpu.peak_memory is None else format_size(gpu.peak_memory)
        rows.append([gpu.node, str(gpu.gpu), peak, _percent(gpu.mean_utilization), _hours(gpu.held_hours)])
    yield from _aligned(rows, texts=1)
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
    own = alert.job is not None and any(alert.job.id == job.id for job in report.jobs)
    end = "still firing" if alert.state == "firing" else f"for {format_duration(max(0, alert.time - alert.started_at))}"
    yield ""
    yield f"{title_of(alert.kind)} ({alert.severity}), {alert.node}, from {_when(alert.started_at)}, {end}"
    yield f"  {alert.summary}"
    yield f"  Fix: {alert.fix}" if own else "  This was another job's, and put this one at risk."


def _more(count: int, noun: str) -> list[str]:
    return [f"And {counted(count, f'more {noun}')}: --json has all."] if count > 0 else []


def _aligned(rows: Sequence[Sequence[str]], texts: int) -> Iterator[str]:
    """Aligns the first `texts` columns left and the numbers right. The first column is an id, and is never cut."""
    cells = [[printable(row[0]), *(shortened(printable(cell), _MAX_CELL_WIDTH) for cell in row[1:])] for row in rows]
    widths = [min(_MAX_CELL_WIDTH, max(map(len, column))) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = ((cell.ljust if at < texts else cell.rjust)(widths[at]) for at, cell in enumerate(row))
        yield "  ".join(padded).rstrip()


def _hours(hours: float | None) -> str:
    if hours is None:
        return _UNKNOWN
    if 0 < hours < 0.005:
        return "<0.01"
    return f"{hours:,.2f}" if hours else "0"


def _percent(value: float | None) -> str:
    return _UNKNOWN if value is None else f"{value:.0f}%"


def _when(moment: float, zone: bool = False) -> str:
    return time.strftime("%Y-%m-%d %H:%M" + " %Z" * zone, time.localtime(moment))
