"""Runs calls that can block for good, so that their caller need not.

Reading a process's command line waits for its memory lock, which a process stuck in the GPU driver may hold, and a
user's name may come from LDAP. The standard ThreadPoolExecutor will not do: it joins its threads at exit.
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

    def run(self, before_finishing: Callable[[], None]) -> None:
        try:
            self._result = self._work()
        except Exception as error:
            self._error = error
        before_finishing()
        self._running.release()

    def wait(self, seconds: float = 0) -> bool:
        """Whether it has finished."""
        if finished := self._running.acquire(timeout=max(seconds, 0)):
            self._running.release()
        return finished

    def result(self) -> T:
        """Only once it has finished."""
        if self._error:
            raise self._error
        return self._result


class Background:
    """Starts a thread only when all that it has are busy. Beyond `most_threads`, errands wait their turn."""

    def __init__(self, name: str, most_threads: int) -> None:
        self._name = name
        self._most_threads = most_threads
        self._threads = 0
        self._idle = threading.Semaphore(0)
        self._futures: queue.SimpleQueue[Callable[[Callable[[], None]], None] | None] = queue.SimpleQueue()

    def start(self, work: Callable[[], T]) -> Future[T]:
        if not self._idle.acquire(blocking=False) and self._threads < self._most_threads:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            self._threads += 1
        future = Future(work)
        self._futures.put(future.run)
        return future

    def _serve(self) -> None:
        while run := self._futures.get():
            run(self._idle.release)

    def close(self) -> None:
        for _ in range(self._threads):
            self._futures.put(None)
