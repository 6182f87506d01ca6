"""The weekly digest: what was held, used and wasted, and by whom."""

from datetime import date, datetime, time, timedelta
from functools import lru_cache
from typing import NamedTuple

from gpuwatch.config.settings import Settings
from gpuwatch.errors import StorageError
from gpuwatch.model.usage import Usage, UsageReport
from gpuwatch.store.history import History
from gpuwatch.text import shortened
from gpuwatch.usage.periods import WEEKDAYS
from gpuwatch.usage.report import SortedReport

_SENT_AT = time(9)
_MAX_NAMED_USERS = 5
_MAX_USERS = 10_000
# The whole team reads the digest, so a user who wasted less than this in the week is not named for it.
_MIN_NAMED_WASTE_GPU_HOURS = 1
_MIN_MENTIONED_MISSING_FRACTION = 0.01


class Digest(NamedTuple):
    key: str  # the same all day, so that it is sent once however often it is built
    title: str
    lines: list[str]


def weekly_digest(history: History, settings: Settings, now: float) -> Digest | None:
    """The seven days before today, from 09:00 on the chosen day. None at other times, and after an empty week."""
    moment = datetime.fromtimestamp(now)
    if settings.history.weekly_digest != WEEKDAYS[moment.weekday()] or moment.time() < _SENT_AT:
        return None
    try:
        return _digest_before(history, moment.date())
    except StorageError:
        return None


@lru_cache(maxsize=1)
def _digest_before(history: History, day: date) -> Digest | None:
    first, last = day - timedelta(7), day - timedelta(1)
    since, until = (datetime.combine(each, time()).timestamp() for each in (first, day))
    report = SortedReport(history.database, "user", (since, until), history.clock()).page(range(_MAX_USERS))
    if not report.total.held_hours:
        return None
    title = f"GPU usage, {first.day} {first:%b} to {last.day} {last:%b}"
    return Digest(f"weekly-usage-{day}", title, _lines(report, f"--since {first} --until {day}"))


def _lines(report: UsageReport, period: str) -> list[str]:
    total = report.total
    lines = [
        f"{_hours(total.held_hours)} of {_hours(report.observed_hours)} GPU-hours were held:"
        f" {_hours(total.used_hours)} used, {_hours(total.wasted_hours)} wasted{_kinds_of_waste(total)}."
    ]
    if total.energy_kwh:
        lines.append(f"Held GPUs drew {_hours(total.energy_kwh)} kWh.")
    holders = [f"{_name(row.name)} {_hours(row.held_hours)}" for row in report.rows[:_MAX_NAMED_USERS]]
    lines.append(f"Most held: {', '.join(holders)}.")
    for row in sorted(report.rows, key=lambda row: -row.wasted_hours)[:_MAX_NAMED_USERS]:
        if row.wasted_hours >= _MIN_NAMED_WASTE_GPU_HOURS:
            lines.append(
                f"{_name(row.name)} wasted {_hours(row.wasted_hours)} of {_hours(row.held_hours)} GPU-hours"
                f"{_kinds_of_waste(row)}."
            )
    if report.no_data_hours > report.observed_hours * _MIN_MENTIONED_MISSING_FRACTION:
        lines.append(f"There is no data for a further {_hours(report.no_data_hours)} GPU-hours.")
    return [*lines, f"By job: gpuwatch report --by job {period}"]


def _kinds_of_waste(usage: Usage) -> str:
    parts = {"idle": usage.idle_hours, "stalled": usage.stalled_hours, "stray": usage.stray_hours}
    named = [f"{_hours(hours)} {kind}" for kind, hours in parts.items() if round(hours, 1)]
    return f" ({', '.join(named)})" if named else ""


def _name(user: str | None) -> str:
    return shortened(user, 40) if user else "unknown owners"


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.1f}".removesuffix(".0")
