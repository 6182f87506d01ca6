"""What a daemon says about itself: what it is, whether its data is fresh, and its own troubles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from gpuwatch.cards.registry import CardRegistry
from gpuwatch.notify.manager import AlertManager
from gpuwatch.store.folder import set_aside_files
from gpuwatch.store.history import History

Role = Literal["agent", "hub"]
Mode = Literal["live", "demo", "replay"]
# Troubles of the daemon itself that people should see, such as a hub out of reach. The key is the trouble's subject.
DaemonNotices = dict[str, str]

# What a damaged file has cost, by the end of its name.
_LOSSES = {
    "db": "A corrupt database was replaced by an empty one.",
    "db-wal": "A database's log was corrupt, so the last changes before the restart are lost.",
    "token": "The token's file was corrupt, so a new token was made.",
    "ingest-token": "The ingest token's file was corrupt, so a new token was made, which every agent needs.",
}


@dataclass(frozen=True)
class DaemonStatus:
    role: Role
    mode: Mode
    hub: str | None  # the URL that an agent pushes to
    not_ready: Callable[[], str | None]  # returns why the data cannot be relied on at the moment, or None
    notices: DaemonNotices
    alerts: AlertManager
    history: History
    cards: CardRegistry

    def troubles(self) -> list[str]:
        """The notices, and what is wrong with storage."""
        found = list(self.notices.values())
        if error := self.alerts.storage_error():
            found.append(f"Alerts and silences cannot be stored, so a restart would lose the latest: {error}.")
        if self.history.problem:
            found.append(f"History is paused until it can be written: {self.history.problem}.")
        if self.cards.storage_error and not self.history.problem:
            found.append(f"The cards' records cannot be stored: {self.cards.storage_error}.")
        for name in set_aside_files(self.history.database.path.parent):
            loss = _LOSSES.get(name.partition(".corrupt-")[0].rpartition(".")[2], "A corrupt file was set aside.")
            found.append(f"{loss} Move {name} out of the data folder to end this notice.")
        return found
