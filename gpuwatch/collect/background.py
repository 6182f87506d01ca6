"""Runs calls that may block forever on other threads, so that a sample does not wait for them.

Reading a process's command line waits for its memory lock, which a process stuck in the GPU driver may hold, and a
user's name may come from LDAP. The standard ThreadPoolExecutor joins its threads at exit, and so would hang there.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class DaemonThreadPool:
    """Starts a thread only when the existing ones are busy. Once there are `max_threads`, further work is queued."""

    def __init__(self, name: str, max_threads: int) -> None:
        self._name = name
        self._max_threads = max_threads
        self._threads = 0
        self._idle = threading.Semaphore(0)
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        if not self._idle.acquire(blocking=False) and self._threads < self._max_threads:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            self._threads += 1
        future = Future[T]()
        self._queue.put((work, future))
        return future

    def _serve(self) -> None:
        while item := self._queue.get():
            work, future = item
            # The thread counts as idle before the caller wakes, so that the caller's next call starts no new one.
            try:
                result = work()
            except Exception as error:
                self._idle.release()
                future.set_exception(error)
            else:
                self._idle.release()
                future.set_result(result)

    def close(self) -> None:
        for _ in range(self._threads):
            self._queue.put(None)


class BackgroundCall(Generic[T]):
    """One call at a time. A result that does not come at once is picked up by a later sample."""

    def __init__(self, pool: DaemonThreadPool) -> None:
        self._pool = pool
        self._future: Future[T] | None = None

    @property
    def is_pending(self) -> bool:
        return self._future is not None

    def start(self, work: Callable[[], T], wait_seconds: float) -> None:
        self._future = self._pool.submit(work)
        with suppress(TimeoutError):
            self._future.exception(max(wait_seconds, 0))

    def take_result(self) -> T | None:
        """Returns the result once, or raises the call's error. It is None while no call has finished."""
        if self._future is None or not self._future.done():
            return None
        future, self._future = self._future, None
        return future.result()
