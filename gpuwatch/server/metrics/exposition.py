"""Renders /metrics at most once for each sample, and ahead of the scrape that will want it."""

import gzip
import threading
import time
from collections.abc import Callable, Iterable

from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

# Prometheus 3 fails a scrape whose type it does not know, and every version knows this one.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_OLDEST_SECONDS = 10  # so that the daemon's own health stays current when samples stop coming
_SCRAPE_JITTER_SECONDS = 0.25

MetricSource = Callable[[], Iterable[Metric]]


class Exposition:
    """A prometheus-client collector over `sources`. Series of dead processes vanish, as nothing is kept."""

    def __init__(self) -> None:
        self.sources: list[MetricSource] = []
        self._lock = threading.Lock()
        self._page: bytes | None = None
        self._compressed: bytes | None = None  # of a page that was rendered ahead
        self._rendered_at = 0.0
        self._scraped_at = self._next_scrape = float("-inf")

    def collect(self) -> Iterable[Metric]:
        return (family for source in self.sources for family in source() if family.samples)

    def outdate(self, next_change_in: float = 0) -> None:
        """Rendering costs as much as the rest of a sample, so it is skipped when no scrape is due before the next."""
        with self._lock:
            self._page = self._compressed = None
            due_in = self._next_scrape - time.monotonic()
            if -_SCRAPE_JITTER_SECONDS < due_in < next_change_in + _SCRAPE_JITTER_SECONDS and next_change_in:
                self._compressed = gzip.compress(self._render(), compresslevel=1, mtime=0)

    def scrape(self) -> bytes:
        with self._lock:
            self._note_scrape()
            return self._page if self._page is not None and self._is_recent() else self._render()

    def scrape_if_ready(self, compressed: bool) -> bytes | None:
        """The page that was rendered ahead, if there is one. It never waits, so an event loop may call it."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if self._compressed is None or not self._is_recent():
                return None
            self._note_scrape()
            return self._compressed if compressed else self._page
        finally:
            self._lock.release()

    def _note_scrape(self) -> None:
        now = time.monotonic()
        self._scraped_at, self._next_scrape = now, now + (now - self._scraped_at)

    def _is_recent(self) -> bool:
        return time.monotonic() - self._rendered_at <= _OLDEST_SECONDS

    def _render(self) -> bytes:
        self._page, self._compressed, self._rendered_at = generate_latest(self), None, time.monotonic()
        return self._page
