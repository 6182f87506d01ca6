"""Runs disk operations on a thread of their own, so that a disk which hangs fails its callers as a full one does."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ClassVar, TypeVar

from gpuwatch.errors import StorageError

T = TypeVar("T")

# A commit to a busy spinning disk can take a second or two. A hub must answer a push within 8 s.
_MAX_WAIT_SECONDS = 5
# A push or a sample writes to several files in turn. Once one of them hangs, each of the others gets only this share.
_WAIT_SHARE_WHILE_ANOTHER_HANGS = 0.2


class Overdue(StorageError):
    """The operation has outlasted the deadline, and may yet succeed."""

    def __init__(self, message: str, future: Future[Any]) -> None:
        super().__init__(message)
        self.future = future


class DiskThread:
    """Operations run in the order in which they are asked for. One that was given up on still runs to its end."""

    _latest_overdue: ClassVar[Future[Any] | None] = None  # of any file

    def __init__(self, file_name: str) -> None:
        self._file_name = file_name
        self._operations: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._overdue: Future[Any] | None = None
        self._is_stopped = False
        # An executor's thread would keep the daemon from exiting while it is stuck.
        threading.Thread(target=self._run, name=file_name, daemon=True).start()

    def call(self, operation: Callable[[], T]) -> T:
        """Raises what the operation raises, or Overdue if it takes too long."""
        self.raise_if_hung()
        if self._is_stopped:
            raise StorageError(f"{self._file_name} is closed")
        future, another = self.submit(operation), DiskThread._latest_overdue
        share = _WAIT_SHARE_WHILE_ANOTHER_HANGS if another and not another.done() else 1
        try:
            return future.result(_MAX_WAIT_SECONDS * share)
        except TimeoutError:
            self._overdue = DiskThread._latest_overdue = future
            raise Overdue(self._hung_message(), future) from None

    def submit(self, operation: Callable[[], T]) -> Future[T]:
        """Queues the operation without waiting, even behind one that hangs."""
        future: Future[T] = Future()
        self._operations.put((operation, future))
        return future

    def raise_if_hung(self) -> None:
        """Only the first caller waits for a hung disk. The others fail at once, until it has answered."""
        if self._overdue and not self._overdue.done():
            raise StorageError(self._hung_message())

    def stop(self) -> None:
        self._is_stopped = True
        self._operations.put(None)

    def _hung_message(self) -> str:
        return f"{self._file_name} does not answer in time"

    def _run(self) -> None:
        for operation, future in iter(self._operations.get, None):
            try:
                future.set_result(operation())
            except Exception as error:
                future.set_exception(error)
