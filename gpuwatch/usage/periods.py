"""Parses the times that people type, such as 12h, monday or 2026-03-01."""

import re
from contextlib import suppress
from datetime import datetime, time, timedelta

from gpuwatch.config.values import Duration
from gpuwatch.errors import UserError
from gpuwatch.text import shortened

WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
# From 1973 to the year 2286. A smaller number is a duration without its unit, and a larger one milliseconds.
_UNIX_SECONDS = re.compile(r"0(\.0)?|[0-9]{9,10}(\.[0-9]+)?")
_AGO = re.compile(r"(?:now ?- ?|-|last )?([0-9.].*?[a-z])(?: ago)?")
_MAX_UNIX_SECONDS = 1e10


def parse_period(since: str, until: str, now: float) -> tuple[float, float]:
    start, end = parse_time("since", since, now), parse_time("until", until, now)
    if start >= end:
        raise UserError("since must be before until; a date stands for the start of that day")
    return start, end


def parse_time(name: str, text: str, now: float) -> float:
    """Dates and times are local unless they name a zone."""
    words = " ".join(text.lower().split())
    if words == "now":
        return now
    if _UNIX_SECONDS.fullmatch(words):
        return float(words)
    with suppress(ValueError):
        if ago := _AGO.fullmatch(words):
            return max(0, now - Duration.parse(ago[1]))
    with suppress(ValueError, OverflowError, OSError):
        moment = _calendar_time(words, datetime.fromtimestamp(now)).timestamp()
        if 0 <= moment < _MAX_UNIX_SECONDS:
            return moment
    raise UserError(
        f"{name}: {shortened(text, 40)!r} is not a time; write it like 12h, 7d, yesterday or 2026-03-01T14:00"
    )


def _calendar_time(words: str, now: datetime) -> datetime:
    day, _, clock = words.removeprefix("last ").partition(" ")
    days_ago = {"today": 0, "yesterday": 1}
    for number, weekday in enumerate(WEEKDAYS):
        ago = (now.weekday() - number) % 7
        days_ago[weekday] = days_ago[weekday[:3]] = ago or (7 if words.startswith("last ") else 0)
    if day in days_ago:
        return datetime.combine(now.date() - timedelta(days_ago[day]), _clock_time(clock or "00:00"))
    if re.match(r"[0-9]{1,2}:", words):
        moment = datetime.combine(now.date(), _clock_time(words))
        return moment if moment.timestamp() <= now.timestamp() else moment - timedelta(1)
    if re.fullmatch(r"[0-9]{4}-[0-9]{2}", words):
        words += "-01"
    words = re.sub(r"^([0-9]{4})/([0-9]{2})/", r"\1-\2-", words)
    return datetime.fromisoformat(re.sub(r" ?utc$", "z", words).upper())


def _clock_time(text: str) -> time:
    return time.fromisoformat(re.sub(r"^(?=[0-9]:)", "0", text).upper())
