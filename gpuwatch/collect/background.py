"""Runs calls that may block forever on other threads, so that a sample does not wait for them.

Reading a process's command line waits for its memory lock, which a process stuck in the GPU driver may hold, and a
user's name may come from LDAP. The standard ThreadPoolExecutor joins its threads at exit, and so would hang there.
"""

import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Future(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._running = threading.Lock()
        self._running.acquire()
        self._result: T
        self._error: Exception | None = None

    def run(self, on_work_done: Callable[[], None]) -> None:
        try:
            self._result = self._work()
        except Exception as error:
            self._error = error
        on_work_done()
        self._running.release()

    def wait(self, seconds: float = 0) -> bool:
        """Returns whether the work has finished."""
        if finished := self._running.acquire(timeout=max(seconds, 0)):
            self._running.release()
        return finished

    def result(self) -> T:
        """Call this only after `wait` has returned True."""
        if self._error:
            raise self._error
        return self._result


class DaemonThreadPool:
    """Starts a thread only when the existing ones are busy. Once there are `max_threads`, further work is queued."""

    def __init__(self, name: str, max_threads: int) -> None:
        self._name = name
        self._max_threads = max_threads
        self._threads = 0
        self._idle = threading.Semaphore(0)
        self._queue: queue.SimpleQueue[Callable[[Callable[[], None]], None] | None] = queue.SimpleQueue()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        if not self._idle.acquire(blocking=False) and self._threads < self._max_threads:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            self._threads += 1
        future = Future(work)
        self._queue.put(future.run)
        return future

    def _serve(self) -> None:
        while run := self._queue.get():
            run(self._idle.release)

    def close(self) -> None:
        for _ in range(self._threads):
            self._queue.put(None)
