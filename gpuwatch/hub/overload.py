"""The pushes that the hub refuses for lack of room, and what it says about them."""

import logging
import math

log = logging.getLogger(__name__)

# Agents retry within seconds, so a minute with no refusal means that all of them get through.
_OVER_AFTER_SECONDS = 60
# This is longer than `node_down` waits for a node with the longest push interval, so no refusal is forgotten too soon.
_FORGET_AFTER_SECONDS = 3600


class Overload:
    """Times are by the monotonic clock."""

    def __init__(self) -> None:
        self.refused_at: dict[str, float] = {}  # the latest refusal, by the agent's address
        self.refusals = 0
        self.is_ongoing = False
        self._last_refused_at = -math.inf

    def note_refusal(self, address: str, now: float) -> None:
        """The server's event loop calls this, so it takes no lock and does no I/O."""
        self.refused_at[address] = self._last_refused_at = now
        self.refusals += 1

    def update(self, now: float) -> None:
        """Logs the start and the end of an overload."""
        was_ongoing, self.is_ongoing = self.is_ongoing, now - self._last_refused_at < _OVER_AFTER_SECONDS
        if self.is_ongoing and not was_ongoing:
            log.warning("the hub is overloaded, and refuses some of its agents' pushes")
        elif was_ongoing and not self.is_ongoing:
            log.info("the hub takes all pushes again")
        if now - self._last_refused_at > _FORGET_AFTER_SECONDS:
            self.refused_at.clear()
