"""Keeps long reports while they are being read, so that each is summed and sorted once and its pages agree."""

import secrets
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from gpuwatch.model.usage import UsageReport
from gpuwatch.usage.report import SortedReport

# A report of a million jobs takes 250 MB of temporary files.
MAX_CACHED_REPORTS = 4
# Somebody who reads a report in a pager may stop for this long.
_MAX_IDLE_SECONDS = 600
# A program asks for its next page within this time, so a report that has been idle for longer may give way.
_MAX_SECONDS_BETWEEN_PAGES = 10


@dataclass
class _CachedReport:
    report: SortedReport
    query: Hashable
    read_at: float
    is_finished: bool = False  # its last page has been read


class ReportCache:
    """Safe to use from any thread."""

    def __init__(self, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._monotonic = monotonic
        self._lock = threading.Lock()
        self._kept: dict[str, _CachedReport] = {}

    def keep(self, report: SortedReport, query: Hashable) -> str | None:
        """Returns the report's id, or None if there is no room because all the others are being read."""
        with self._lock:
            now = self._monotonic()
            if len(self._kept) >= MAX_CACHED_REPORTS:
                name, oldest = min(self._kept.items(), key=lambda item: (not item[1].is_finished, item[1].read_at))
                if not oldest.is_finished and now - oldest.read_at < _MAX_SECONDS_BETWEEN_PAGES:
                    return None
                del self._kept[name]
            name = secrets.token_hex(8)
            self._kept[name] = _CachedReport(report, query, now)
            return name

    def read(self, name: str, query: Hashable, rows: range) -> UsageReport | None:
        """None if that report is gone, or answers another query."""
        with self._lock:
            cached = self._kept.get(name)
            if not cached or cached.query != query:
                return None
            cached.read_at, cached.is_finished = self._monotonic(), rows.stop >= cached.report.row_count
        return cached.report.page(rows)

    def expire(self) -> None:
        """Call it about once a minute."""
        with self._lock:
            since = self._monotonic() - _MAX_IDLE_SECONDS
            self._kept = {name: cached for name, cached in self._kept.items() if cached.read_at > since}
