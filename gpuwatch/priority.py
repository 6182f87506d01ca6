"""Lets the live pages go ahead of charts and reports.

Python runs one thread at a time and shares that time evenly, so every thread that computes slows all the others.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Urgent requests may follow one another without a break, and other work must still get a part of the time.
_MAX_PAUSE_SECONDS = 0.3
_MIN_SECONDS_BETWEEN_FULL_PAUSES = 0.1


class Priority:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._urgent = 0
        self._no_pause_until = 0.0

    @contextmanager
    def urgent(self) -> Iterator[None]:
        with self._changed:
            self._urgent += 1
        try:
            yield
        finally:
            with self._changed:
                self._urgent -= 1
                self._changed.notify_all()

    def give_way(self) -> None:
        """Waits while anything urgent runs. Call it often in a long computation, with no lock that those need."""
        if self._urgent and time.monotonic() >= self._no_pause_until:
            with self._changed:
                if not self._changed.wait_for(lambda: not self._urgent, _MAX_PAUSE_SECONDS):
                    self._no_pause_until = time.monotonic() + _MIN_SECONDS_BETWEEN_FULL_PAUSES


# There is one for the process, as there is one interpreter.
priority = Priority()
