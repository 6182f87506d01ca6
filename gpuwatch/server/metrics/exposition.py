"""Renders /metrics at most once for each sample, and caches the body."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import pairwise

from prometheus_client.metrics_core import Metric
from prometheus_client.utils import floatToGoString

# Prometheus 3 fails a scrape whose type it does not know, and every version knows this one.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# The body also holds the daemon's own health, which must stay current when samples stop coming.
_MAX_CACHE_SECONDS = 10
# The gaps between scrapes repeat, and this many are enough to learn the turns of a pair of servers and one more.
_MAX_SCRAPE_GAPS = 3
_SCRAPE_JITTER_SECONDS = 0.1  # how early or late a scrape or a sample may be and still find the body rendered
_MAX_CACHED_LABEL_SETS = 512  # a node with 8 GPUs and 32 processes has about 250

MetricSource = Callable[[], Iterable[Metric]]
_format_value: Callable[[float], str] = floatToGoString


class Exposition:
    """Each body is built anew from `sources`, so the series of dead processes vanish."""

    def __init__(self) -> None:
        self.sources: list[MetricSource] = []
        self._lock = threading.Lock()
        self._body: bytes | None = None
        self._rendered_at = self._refreshed_at = float("-inf")
        self._scrape_times: deque[float] = deque(maxlen=_MAX_SCRAPE_GAPS + 1)
        self._families: dict[str, tuple[Metric, str]] = {}  # those of the last body, by name, each with its text

    def outdate(self) -> None:
        """Drops the cached body, so that the next scrape renders a new one."""
        with self._lock:
            self._body = None

    def refresh(self) -> None:
        """Like `outdate`, but renders now if a scrape is expected before the next call, so that it need not wait."""
        with self._lock:
            now = time.monotonic()
            interval, self._refreshed_at, self._body = now - self._refreshed_at, now, None
            if self._expects_scrape(now, now + min(interval, _MAX_CACHE_SECONDS)):
                self._body, self._rendered_at = self._render(), time.monotonic()

    def _expects_scrape(self, start: float, end: float) -> bool:
        expected = (self._scrape_times[-1] + later - earlier for earlier, later in pairwise(self._scrape_times))
        return any(start - _SCRAPE_JITTER_SECONDS <= at <= end + _SCRAPE_JITTER_SECONDS for at in expected)

    def scrape(self) -> bytes:
        with self._lock:
            self._scrape_times.append(time.monotonic())
            if self._body is None or time.monotonic() - self._rendered_at > _MAX_CACHE_SECONDS:
                self._body, self._rendered_at = self._render(), time.monotonic()
            return self._body

    def _render(self) -> bytes:
        """Writes what prometheus_client.generate_latest would write for the types that we use.

        That function validates and escapes every label of every series, which is too slow for every sample. Many
        families do not change from one sample to the next, and label sets repeat, so here each is formatted once.
        """
        previous, self._families, texts = self._families, {}, []
        for family in (family for source in self.sources for family in source() if family.samples):
            before, text = previous.get(family.name, (None, ""))
            if before is None or before.samples != family.samples:
                text = _format_family(family)
            self._families[family.name] = family, text
            texts.append(text)
        return "".join(texts).encode()


def _format_family(family: Metric) -> str:
    name = family.name + ("_total" if family.type == "counter" else "")
    kind = "untyped" if family.type == "unknown" else family.type  # the text format's name for it
    lines = [
        f"{each.name}{_format_labels(tuple(each.labels.items()))} {_format_value(each.value)}\n"
        for each in family.samples
    ]
    return f"# HELP {name} {_escape(family.documentation)}\n# TYPE {name} {kind}\n{''.join(lines)}"


@lru_cache(maxsize=_MAX_CACHED_LABEL_SETS)
def _format_labels(labels: tuple[tuple[str, str], ...]) -> str:
    pairs = ['{}="{}"'.format(name, _escape(value).replace('"', r"\"")) for name, value in sorted(labels)]
    return "{" + ",".join(pairs) + "}" if pairs else ""


def _escape(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")
