"""A usage report as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from msgspec import structs

from gpuwatch.model.usage import CALENDAR_GROUPINGS, Usage, UsageReport, UsageRow
from gpuwatch.priority import priority
from gpuwatch.text import printable

# Programs may read release 0.1.0's columns by position, so those that were added since come after the period.
_LATER_USAGE_COLUMNS = ("weighted_hours", "cost", "unpriced_hours")
_FIRST_COLUMNS = (*(name for name in Usage.__struct_fields__ if name not in _LATER_USAGE_COLUMNS), "no_data_hours")
_LATER_COLUMNS = (*_LATER_USAGE_COLUMNS, "mean_gpus_held", "peak_gpus_held")
_DETAILS = {"job": ("job_kind", "job_name", "array_id", "user", "account")}
# What spreadsheets take for the start of a formula, with the full-width forms that some convert.
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_MAX_FILENAME_VALUE_CHARS = 40
NO_DATA = "(no data)"


def usage_csv(pages: Iterable[UsageReport]) -> Iterator[bytes]:
    """One row for each group. Time without data is a column for nodes and calendars, and otherwise a last row."""
    for number, page in enumerate(pages):
        out = io.StringIO()
        csv.writer(out).writerows(_rows(page, is_first=not number))
        yield out.getvalue().encode()


def _rows(page: UsageReport, is_first: bool) -> Iterator[list[str]]:
    details = _DETAILS.get(page.by, ())
    filters = " ".join(f"{name}={value}" for name, value in page.filters.items())
    about = text_cell(page.currency), text_cell(filters)

    def cells(texts: list[str | None], values: dict[str, Any]) -> list[str]:
        first, later = ([_number_cell(values.get(name)) for name in each] for each in (_FIRST_COLUMNS, _LATER_COLUMNS))
        moments = values.get("since") or page.since, values.get("until") or page.until
        return [*map(text_cell, texts), *first, *map(_time_cell, moments), *later, *about]

    if is_first:
        yield [page.by, *details, *_FIRST_COLUMNS, "since", "until", *_LATER_COLUMNS, "currency", "filter"]
    for row in page.rows:
        priority.give_way()
        yield cells([row.name, *(_job_details(row) if details else ())], structs.asdict(row))
    if not page.next and page.by not in ("node", *CALENDAR_GROUPINGS) and page.no_data_hours:
        yield cells([NO_DATA, *[None] * len(details)], {"no_data_hours": page.no_data_hours})


def csv_filename(report: UsageReport) -> str:
    """Users choose the filters' values, so only their letters and digits reach the header that carries the name."""
    filters = [f"{name}-{value[:_MAX_FILENAME_VALUE_CHARS]}" for name, value in report.filters.items()]
    words = "-".join([f"gpu-usage-by-{report.by}", *filters, f"{datetime.fromtimestamp(report.since):%Y-%m-%d}"])
    return re.sub(r"[^A-Za-z0-9]+", "-", words) + ".csv"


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


@lru_cache(maxsize=2)  # most reports have the same two times in every row
def _time_cell(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _number_cell(number: float | None) -> str:
    return "" if number is None else f"{number:.6f}".rstrip("0").rstrip(".")
