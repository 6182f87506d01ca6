"""Holds pushes back for a moment on a large hub, so that several are handled together.

Code that wakes for one push runs from cold CPU caches, and costs about twice as much as it does for several in a row.
"""

import asyncio
import math
from collections.abc import Callable, Hashable

_GROUP_SIZE = 10  # a tenth of a second's pushes at 1,000 nodes
_MAX_HOLD_SECONDS = 0.25
# A group that does not fill shows that holding gains little, or that the senders wait for one answer before they send
# the next push, as a proxy may. Nothing is then held for this long.
_PAUSE_SECONDS = 5
_MAX_HELD_BYTES = 64 * 1024  # of one connection, so that a large batch is read under uvicorn's flow control

Deliver = Callable[[bytes], None]


class Gatherer:
    """Make it and use it on the server's event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._held: dict[Hashable, tuple[Deliver, bytes]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._paused_until = -math.inf

    def is_holding(self, connection: Hashable) -> bool:
        return connection in self._held

    def add(self, connection: Hashable, data: bytes, deliver: Deliver) -> None:
        """Calls `deliver` now or soon, with all that the connection has added by then."""
        if connection in self._held:
            data = self._held.pop(connection)[1] + data
        if len(data) > _MAX_HELD_BYTES or self._loop.time() < self._paused_until:
            deliver(data)
            return
        self._held[connection] = deliver, data
        if len(self._held) >= _GROUP_SIZE:
            self._release()
        elif not self._timer:
            self._timer = self._loop.call_later(_MAX_HOLD_SECONDS, self._give_up)

    def forget(self, connection: Hashable) -> None:
        self._held.pop(connection, None)

    def _give_up(self) -> None:
        self._paused_until = self._loop.time() + _PAUSE_SECONDS
        self._release()

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        held, self._held, self._timer = self._held, {}, None
        for deliver, data in held.values():
            deliver(data)
