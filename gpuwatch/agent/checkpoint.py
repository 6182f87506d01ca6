"""Keeps the pipeline's timers and trends across restarts. Alerts themselves are in alerts.db."""

import contextlib
import logging
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

from gpuwatch.files import replace_file
from gpuwatch.model.finding import Alert
from gpuwatch.pipeline.node import Pipeline

log = logging.getLogger(__name__)

_MIN_SECONDS_BETWEEN_WRITES = 30
_MAX_BYTES_PER_SECOND = 2000  # about 170 MB written a day, however many processes there are
_MAX_BURST_SECONDS = 120  # a new alert may exceed that rate by this many seconds' worth of bytes


class CheckpointFile:
    def __init__(self, data_dir: Path) -> None:
        self._path = data_dir / "checkpoint"
        self._written_at = self._rate_allows_at = time.monotonic()

    def read(self) -> bytes:
        try:
            return zlib.decompress(self._path.read_bytes())
        except FileNotFoundError:
            return b""
        except (OSError, zlib.error) as error:
            log.warning("timers and trends start afresh: cannot read %s (%s)", self._path, error)
            return b""

    def write_if_due(self, pipeline: Pipeline, changes: Sequence[Alert]) -> None:
        """A new alert makes a write due, because after a crash an alert with no saved state would resolve or refire."""
        due = max(self._written_at + _MIN_SECONDS_BETWEEN_WRITES, self._rate_allows_at)
        if any(alert.revision == 1 for alert in changes):
            due = self._rate_allows_at - _MAX_BURST_SECONDS
        if time.monotonic() >= due:
            self.write(pipeline)

    def write(self, pipeline: Pipeline) -> None:
        content = zlib.compress(pipeline.checkpoint(), 1)
        self._written_at = time.monotonic()
        self._rate_allows_at = max(self._rate_allows_at, self._written_at) + len(content) / _MAX_BYTES_PER_SECOND
        with contextlib.suppress(OSError):  # history reports a full disk
            replace_file(self._path, content)
