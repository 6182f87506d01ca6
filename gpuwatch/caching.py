"""Shares the result of costly work among the requests of a few seconds."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")

# In a storm, a dashboard asks every 10 s, so each of its answers is newer than the last.
MAX_ANSWER_AGE_SECONDS = 4


class RecentResults(Generic[Value]):
    """Safe to use from any thread. Threads that want a result at the same moment compute it once."""

    def __init__(self, max_size: int, max_age: float = MAX_ANSWER_AGE_SECONDS) -> None:
        self._max_size, self._max_age = max_size, max_age
        self._lock = threading.Lock()
        self._results: dict[Hashable, Value] = {}
        self._since = time.monotonic()

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        with self._lock:
            if time.monotonic() - self._since >= self._max_age or len(self._results) > self._max_size:
                self.clear()
            # If `clear` is called meanwhile, the result goes into the dict that was dropped.
            results = self._results
            if key not in results:
                results[key] = compute()
            return results[key]

    def clear(self) -> None:
        """Call it after a change that must show at once. It takes no lock, so the caller may hold any."""
        self._results, self._since = {}, time.monotonic()
