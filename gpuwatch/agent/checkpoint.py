"""Keeps the pipeline's timers and trends across restarts. Alerts themselves are in alerts.db."""

import contextlib
import logging
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

from gpuwatch.daemon.files import replace_file
from gpuwatch.model.finding import Alert
from gpuwatch.pipeline.node import Pipeline

log = logging.getLogger(__name__)

_MIN_SECONDS_BETWEEN = 30
_BYTES_A_SECOND = 2000  # about 170 MB written a day, however many processes there are
_SECONDS_OF_CREDIT = 120  # how much of that allowance new alerts may use in advance


class CheckpointFile:
    def __init__(self, data_dir: Path) -> None:
        self._path = data_dir / "checkpoint"
        self._written_at = self._paid_for_at = time.monotonic()

    def read(self) -> bytes:
        try:
            return zlib.decompress(self._path.read_bytes())
        except FileNotFoundError:
            return b""
        except (OSError, zlib.error) as error:
            log.warning("timers and trends start afresh: cannot read %s (%s)", self._path, error)
            return b""

    def write_if_due(self, pipeline: Pipeline, changes: Sequence[Alert]) -> None:
        """A new alert makes it due: after a crash, an alert whose cause was forgotten would end, or fire anew."""
        due = max(self._written_at + _MIN_SECONDS_BETWEEN, self._paid_for_at)
        if any(alert.revision == 1 for alert in changes):
            due = self._paid_for_at - _SECONDS_OF_CREDIT
        if time.monotonic() >= due:
            self.write(pipeline)

    def write(self, pipeline: Pipeline) -> None:
        content = zlib.compress(pipeline.checkpoint(), 1)
        self._written_at = time.monotonic()
        self._paid_for_at = max(self._paid_for_at, self._written_at) + len(content) / _BYTES_A_SECOND
        with contextlib.suppress(OSError):  # history reports a full disk
            replace_file(self._path, content)
