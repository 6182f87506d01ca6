"""Everything that a request may look at."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gpuwatch.config.settings import Settings
from gpuwatch.notify.desk import AlertDesk
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.metrics.exposition import Exposition
from gpuwatch.store.history import History

Role = Literal["agent", "hub"]
Mode = Literal["live", "demo", "replay"]


@dataclass
class Station:
    """The part that an agent and a hub have in common."""

    role: Role
    mode: Mode
    settings: Settings  # replaced on a reload
    data_dir: Path
    clock: Callable[[], float]
    desk: AlertDesk
    history: History
    cluster: Cluster = field(default_factory=Cluster)
    metrics: Exposition = field(default_factory=Exposition)
    # Why its data cannot be relied on at the moment, or None.
    not_ready: Callable[[], str | None] = lambda: None
    # Whether samples have stopped coming, so that the last one must not pass for the present.
    is_stalled: Callable[[], bool] = lambda: False
    # Troubles of the daemon itself that people should see, such as a hub out of reach, by subject.
    notices: dict[str, str] = field(default_factory=dict)
    # When, by the monotonic clock, overload last turned an agent away. Such an agent is not down.
    shed_batches_at: float = float("-inf")

    def troubles(self) -> list[str]:
        """The notices, and what is wrong with its storage."""
        history, found = self.history.health(), list(self.notices.values())
        if error := self.desk.storage_error():
            found.append(f"Alerts and silences cannot be stored, so a restart would lose the latest: {error}.")
        if history.problem:
            found.append(f"History is paused until it can be written: {history.problem}.")
        for path in (*self.desk.set_aside(), *history.set_aside):
            if path.exists():
                found.append(
                    f"A corrupt database was replaced by an empty one. Move {path.name} out of the data folder "
                    "to end this notice."
                )
        return found
