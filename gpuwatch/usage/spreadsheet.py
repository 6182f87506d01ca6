"""A usage report as CSV."""

import csv
import io
from datetime import UTC, datetime

from gpuwatch.model.usage import Usage, UsageReport, UsageRow
from gpuwatch.text import printable

_USAGE_COLUMNS = Usage.__struct_fields__
_DETAILS = {"job": ("job_kind", "job_name", "array_id", "user", "account")}
# What spreadsheets take for the start of a formula, with the full-width forms that some convert.
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
NO_DATA = "(no data)"


def usage_csv(report: UsageReport) -> bytes:
    """One row for each group. Time without data is a column when the groups are nodes, and otherwise a last row."""
    details = _DETAILS.get(report.by, ())
    period = [f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%M:%SZ}" for moment in (report.since, report.until)]
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow([report.by, *details, *_USAGE_COLUMNS, "no_data_hours", "since", "until"])
    for row in report.rows:
        texts = [row.name, *(_job_details(row) if details else ())]
        values = [getattr(row, column) for column in (*_USAGE_COLUMNS, "no_data_hours")]
        writer.writerow([*map(text_cell, texts), *map(_number_cell, values), *period])
    if report.by != "node" and report.no_data_hours:
        writer.writerow(
            [NO_DATA, *[""] * (len(details) + len(_USAGE_COLUMNS)), _number_cell(report.no_data_hours), *period]
        )
    return out.getvalue().encode()


def _job_details(row: UsageRow) -> list[str | None]:
    job = row.job
    if job is None:
        return [None, None, None, row.user, None]
    return [job.kind, job.name, job.array_id, row.user, job.payer]


def text_cell(text: str | None) -> str:
    """Anyone can name a job, and a spreadsheet must not run that name."""
    # Where the list separator is a semicolon, one starts a new cell, quoted or not.
    parts = printable(text or "").split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part for part in parts)


def _number_cell(number: float | None) -> str:
    return "" if number is None else f"{number:.6f}".rstrip("0").rstrip(".")
