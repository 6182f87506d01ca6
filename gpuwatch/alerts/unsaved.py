"""What has changed in the alert store and has yet to reach the disk."""

from gpuwatch.alerts.mailbox import Mailbox
from gpuwatch.alerts.messages import Announcement, Message
from gpuwatch.alerts.record import AlertRecord
from gpuwatch.alerts.silences import Silence

# Resolved records take about 2 kB each. This bounds them while the disk is full or a receiver is out of reach.
MAX_BACKLOG = 20_000

Stored = AlertRecord | Silence | Message | Announcement | Mailbox


def _key_of(item: Stored) -> str:
    """An alert record is under its alert's id."""
    match item:
        case AlertRecord():
            return item.alert.id
        case Announcement():
            return f"announcement {item.key}"
        case Mailbox():
            return f"mailbox {item.user}"
        case _:
            return f"{type(item).__name__} {item.id}"


class Unsaved:
    """Not thread-safe. One write is under way at a time, and what it holds can still be found until it has ended."""

    def __init__(self) -> None:
        self._waiting: dict[str, Stored] = {}
        self._being_written: dict[str, Stored] = {}

    def add(self, *items: Stored) -> None:
        for item in items:
            self._waiting[_key_of(item)] = item

    def discard(self, item: Stored) -> None:
        self._waiting.pop(_key_of(item), None)

    def record(self, alert_id: str) -> AlertRecord | None:
        found = self._waiting.get(alert_id) or self._being_written.get(alert_id)
        return found if isinstance(found, AlertRecord) else None

    def records(self) -> list[AlertRecord]:
        return [item for item in (self._being_written | self._waiting).values() if isinstance(item, AlertRecord)]

    def begin_write(self) -> list[Stored]:
        self._being_written, self._waiting = self._waiting, {}
        return list(self._being_written.values())

    def end_write(self, *, has_failed: bool) -> None:
        """After a failure its items wait again, and the oldest closed records are dropped if there are too many."""
        taken, self._being_written = self._being_written, {}
        if has_failed:
            self._waiting = taken | self._waiting
            closed = [key for key, item in self._waiting.items() if isinstance(item, AlertRecord) and not item.is_open]
            for key in closed[:-MAX_BACKLOG]:
                del self._waiting[key]
