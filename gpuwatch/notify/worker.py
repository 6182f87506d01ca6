"""A thread that runs one step again and again, sleeping between steps until it is due or woken."""

import logging
import math
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

# Silences and the digest go by the wall clock, which may step, so no longer wait is trusted.
_MAX_SLEEP_SECONDS = 30
# However often a hub's alerts change, a worker pauses so that its steps take about this share of a core.
_MAX_CPU_SHARE = 0.02
_MAX_PAUSE_SECONDS = 1


class Worker(threading.Thread):
    def __init__(self, name: str, step: Callable[[], float]) -> None:
        """`step` returns the seconds until it has more to do."""
        super().__init__(name=name, daemon=True)
        self._step = step
        self._woken, self._stopping = threading.Event(), threading.Event()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopping.set()
        self.wake()

    def run(self) -> None:
        while True:
            self._woken.clear()
            if self._stopping.is_set():
                return
            started = time.thread_time()
            try:
                wait = self._step()
            except Exception:
                log.exception("%s failed unexpectedly, and will try again", self.name)
                self._stopping.wait(_MAX_SLEEP_SECONDS)
                continue
            if wait > 0:
                pause = min((time.thread_time() - started) / _MAX_CPU_SHARE, _MAX_PAUSE_SECONDS, wait)
                self._stopping.wait(pause)
                self._woken.wait(None if wait == math.inf else min(wait - pause, _MAX_SLEEP_SECONDS))
