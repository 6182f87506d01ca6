"""What a daemon says about itself: what it is, whether its data is fresh, and its own troubles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from gpuwatch.cards.registry import CardRegistry
from gpuwatch.notify.manager import AlertManager
from gpuwatch.store.history import History

Role = Literal["agent", "hub"]
Mode = Literal["live", "demo", "replay"]
# Troubles of the daemon itself that people should see, such as a hub out of reach. The key is the trouble's subject.
Notices = dict[str, str]


@dataclass(frozen=True)
class DaemonStatus:
    role: Role
    mode: Mode
    hub: str | None  # the URL that an agent pushes to
    not_ready: Callable[[], str | None]  # returns why the data cannot be relied on at the moment, or None
    notices: Notices
    alerts: AlertManager
    history: History
    cards: CardRegistry

    def troubles(self) -> list[str]:
        """The notices, and what is wrong with storage."""
        history, found = self.history.health(), list(self.notices.values())
        if error := self.alerts.storage_error():
            found.append(f"Alerts and silences cannot be stored, so a restart would lose the latest: {error}.")
        if history.problem:
            found.append(f"History is paused until it can be written: {history.problem}.")
        if self.cards.storage_error and not history.problem:
            found.append(f"The cards' records cannot be stored: {self.cards.storage_error}.")
        for path in (*self.alerts.set_aside(), *history.set_aside, *self.cards.database.set_aside):
            if path.exists():
                found.append(
                    f"A corrupt database was replaced by an empty one. Move {path.name} out of the data folder "
                    "to end this notice."
                )
        return found
