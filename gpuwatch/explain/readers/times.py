"""Reads the times that dmesg, syslog and the journal put before a line."""

import re
from datetime import datetime

_UPTIME = re.compile(r"\[ *(\d{1,9}\.\d+)\]")
_ISO = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)")
_CALENDAR = re.compile(r"([A-Z][a-z]{2}) +(\d\d?) (\d\d:\d\d:\d\d)(?: (\d{4}))?")
_LEAP_YEAR = 2000  # for syslog, which prints no year


def seconds_between(earlier: str, later: str) -> float:
    """From one line's prefix to another's; 0 if they share no clock.

    A prefix may have several. Uptime starts again at a reboot, and a collector stamps a whole dmesg with one time,
    so the longest span counts.
    """
    spans = [0.0]
    for read in (_uptime, _iso, _calendar):
        try:
            spans += [end - start for start, end in zip(read(earlier), read(later), strict=False)]
        except ValueError:  # no such date
            continue
    return max(spans)


def _uptime(prefix: str) -> list[float]:
    return [float(seconds) for seconds in _UPTIME.findall(prefix)]


def _iso(prefix: str) -> list[float]:
    return [_seconds(f"{day} {clock}", "%Y-%m-%d %H:%M:%S") for day, clock in _ISO.findall(prefix)]


def _calendar(prefix: str) -> list[float]:
    dates = (f"{year or _LEAP_YEAR} {month} {day} {clock}" for month, day, clock, year in _CALENDAR.findall(prefix))
    return [_seconds(date, "%Y %b %d %H:%M:%S") for date in dates]


def _seconds(written: str, form: str) -> float:
    return (datetime.strptime(written, form) - datetime.min).total_seconds()
