"""The queue of agents' pushes, and the thread that works through it.

Pushes are nearly all that a large hub does. They skip Flask, which would add half again to the cost of each, and those
that wait together are run one after another, which costs far less than waking the thread for each.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import msgspec

from gpuwatch.server.overloaded import Overloaded

# Takes a push's body and its sender's address. It returns a struct, or raises as a route does.
PushHandler = Callable[[bytes, str], object]

# This is well within an agent's timeout. With a longer queue, the hub would work on batches that agents gave up on.
_MAX_QUEUE_SECONDS = 8
_MAX_QUEUED_PUSHES = 2000  # what 2,500 nodes send in that time
_MAX_RUN_SECONDS = 0.1  # after this long, the pushes that are done are answered before more are begun


class _Push(NamedTuple):
    body: bytes
    address: str
    queued_at: float
    answer: asyncio.Future[bytes]


class PushQueue:
    def __init__(self, handler: PushHandler) -> None:
        self._handler = handler
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="pushes")
        # The event loop adds to it. Both threads take from it, and each push belongs to the one that took it.
        self._waiting: deque[_Push] = deque()
        self._runner: asyncio.Task[None] | None = None

    async def submit(self, body: bytes, address: str) -> bytes:
        """Returns the handler's result as JSON, or raises what it raised. Raises Overloaded if it was never called."""
        if len(self._waiting) >= _MAX_QUEUED_PUSHES:
            raise Overloaded
        push = _Push(body, address, time.monotonic(), asyncio.get_running_loop().create_future())
        self._waiting.append(push)
        if not self._runner or self._runner.done():
            self._runner = asyncio.create_task(self._run_all())
        return await push.answer

    async def _run_all(self) -> None:
        while self._waiting:
            running = asyncio.wrap_future(self._executor.submit(self._run_some))
            while not running.done():
                await asyncio.wait([running], timeout=_MAX_QUEUE_SECONDS / 8)
                self._refuse_overdue()  # also while the thread is stuck
            for push, result in running.result():
                _settle(push, result)

    def _run_some(self) -> list[tuple[_Push, bytes | Exception]]:
        results: list[tuple[_Push, bytes | Exception]] = []
        deadline = time.monotonic() + _MAX_RUN_SECONDS
        while time.monotonic() < deadline and (push := self._take()):
            try:
                results.append((push, msgspec.json.encode(self._handler(push.body, push.address))))
            except Exception as error:
                results.append((push, error))
        return results

    def _refuse_overdue(self) -> None:
        queued_before = time.monotonic() - _MAX_QUEUE_SECONDS
        while push := self._take():
            if push.queued_at > queued_before:
                self._waiting.appendleft(push)
                return
            _settle(push, Overloaded())

    def _take(self) -> _Push | None:
        try:
            return self._waiting.popleft()
        except IndexError:
            return None


def _settle(push: _Push, result: bytes | Exception) -> None:
    if push.answer.cancelled():
        return
    if isinstance(result, Exception):
        push.answer.set_exception(result)
    else:
        push.answer.set_result(result)
