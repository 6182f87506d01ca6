"""Renders /metrics at most once for each sample, and caches the body."""

import threading
import time
from collections.abc import Callable, Iterable
from functools import lru_cache

from prometheus_client.metrics_core import Metric
from prometheus_client.utils import floatToGoString

# Prometheus 3 fails a scrape whose type it does not know, and every version knows this one.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# The body also holds the daemon's own health, which must stay current when samples stop coming.
_MAX_CACHE_SECONDS = 10
# Rendering ahead stops after this long without a scrape. It is twice Prometheus's default scrape interval.
_RENDER_AHEAD_FOR_SECONDS = 120
_MAX_CACHED_LABEL_SETS = 512  # a node with 8 GPUs and 32 processes has about 250

MetricSource = Callable[[], Iterable[Metric]]
_format_value: Callable[[float], str] = floatToGoString


class Exposition:
    """Each body is built anew from `sources`, so the series of dead processes vanish."""

    def __init__(self) -> None:
        self.sources: list[MetricSource] = []
        self._lock = threading.Lock()
        self._body: bytes | None = None
        self._rendered_at = self._scraped_at = float("-inf")
        self._families: dict[str, tuple[Metric, str]] = {}  # those of the last body, by name, each with its text

    def invalidate(self) -> None:
        """Drops the cached body, so that the next scrape renders a new one."""
        with self._lock:
            self._body = None

    def refresh(self) -> None:
        """Like `invalidate`, but while the daemon is being scraped it renders now, so that no scrape waits for that."""
        with self._lock:
            self._body = None
            if time.monotonic() - self._scraped_at < _RENDER_AHEAD_FOR_SECONDS:
                self._body, self._rendered_at = self._render(), time.monotonic()

    def scrape(self) -> bytes:
        with self._lock:
            self._scraped_at = time.monotonic()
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
