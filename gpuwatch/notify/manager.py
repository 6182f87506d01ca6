"""The alert manager: takes in every node's alerts, keeps them and the silences, and sees to it that they are sent."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gpuwatch.alerts.messages import Announcement, Message
from gpuwatch.alerts.search import Search
from gpuwatch.alerts.silences import Silence
from gpuwatch.config.settings import Settings
from gpuwatch.model.finding import Alert
from gpuwatch.notify.destinations import destinations_of
from gpuwatch.notify.listing import AlertPage, State, list_alerts
from gpuwatch.notify.notifier import Notifier
from gpuwatch.notify.records import Records
from gpuwatch.notify.views import AlertDetail, ManagerHealth, alert_detail

log = logging.getLogger(__name__)

_STOP_WITHIN = 1.5  # for a send that is under way; one that takes longer is made again after the restart
_DISK_RETRY = 5
_MAX_SLEEP = 30  # silences go by the wall clock, which may step
_PRUNE_EVERY = 3600


class AlertManager:
    """Thread-safe. Nothing here raises for a full disk, or waits for a destination."""

    def __init__(self, settings: Settings, data_dir: Path, clock: Callable[[], float] = time.time) -> None:
        self._records = Records(settings.notify, data_dir, clock)
        self._book, self._lock = self._records.book, self._records.lock
        self._notifiers: dict[str, Notifier] = {}
        self._keeper = threading.Thread(target=self._keep_house, name="notify-keeper", daemon=True)
        self._woken = threading.Event()
        self._running = False
        self.reconfigure(settings)

    def start(self) -> None:
        with self._lock:
            self._running = True
            self._keeper.start()
            for notifier in self._notifiers.values():
                notifier.thread.start()

    def stop(self) -> None:
        deadline = time.monotonic() + _STOP_WITHIN
        with self._lock:
            self._running = False
            threads = [self._keeper, *(notifier.thread for notifier in self._notifiers.values())]
            for notifier in self._notifiers.values():
                notifier.stop()
        self._woken.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0, deadline - time.monotonic()))
        with self._lock:
            self._book.unsaved |= self._book.open  # for their latest text and figures
        self._records.close()

    def reconfigure(self, settings: Settings) -> None:
        destinations = {destination.name: destination for destination in destinations_of(settings)}
        with self._lock:
            self._retention = settings.history.retention
            addresses = [destination.address for destination in destinations.values()]
            self._book.configure(settings.notify, addresses, self._records.now())
            for name in self._notifiers.keys() - destinations.keys():
                self._notifiers.pop(name).stop()
            for name, destination in destinations.items():
                if name in self._notifiers:
                    self._notifiers[name].redirect(destination)
                    continue
                self._notifiers[name] = Notifier(destination, self._records)
                if self._running:
                    self._notifiers[name].thread.start()
        self._commit()

    def update(self, agent: str | None, changes: Sequence[Alert], firing: Sequence[Alert] | None = None) -> bool:
        """Takes transitions, in any order and however often. Returns whether all is safely on disk.

        `agent` is the node whose agent raised them, or None for the hub's own. `firing` is the complete list of that
        source: it refreshes text and values, and resolves those of the source's alerts that it leaves out.
        """
        if not changes:
            with self._lock:
                if firing is None or self._book.refresh(agent, firing):
                    return not self._records.error
        with self._records.disk_lock:
            with self._lock:
                unknown = [alert.id for alert in (*changes, *(firing or ())) if not self._book.find(alert.id)]
            past = self._records.stored_cases(unknown)
            with self._lock:
                self._book.apply(agent, changes, firing, past, self._records.now())
            return self._commit()

    def retire(self, node: str) -> None:
        """Resolves the node's alerts without a message."""
        with self._lock:
            self._book.retire(node, self._records.now())
        self._commit()

    def announce(self, key: str, title: str, lines: Sequence[str]) -> None:
        """Sends a message of plain text to Slack, if that is set up, and never a second one with the same key."""
        with self._lock:
            if key in self._records.announcements or "slack" not in self._notifiers:
                return
            self._records.put(Announcement(key=key, time=self._records.now().wall, title=title, lines=tuple(lines)))
        self._commit()

    def put_silence(self, silence: Silence) -> bool:
        """Adds or replaces it. Returns whether it is safely on disk; it is in force either way."""
        self._records.put(silence)
        return self._commit()

    def silences(self) -> list[Silence]:
        """Those that have ended too, for as long as history is kept."""
        with self._lock:
            return list(self._book.silences.values())

    def firing(self, node: str | None = None) -> list[Alert]:
        with self._lock:
            return [case.alert for case in self._book.firing_cases(node)]

    def stale_nodes(self) -> frozenset[str]:
        """The nodes that are down. Their agents' alerts stay, shown as stale and with no reminders."""
        return self._book.stale

    def search(self, search: Search, state: State = "firing", limit: int = 100, cursor: str | None = None) -> AlertPage:
        """The firing ones by harm, then the resolved ones from the latest back."""
        return list_alerts(self._records, search, state, limit, cursor)

    def detail(self, alert_id: str) -> AlertDetail | None:
        with self._lock:
            case = self._book.find(alert_id)
        case = case or self._records.stored_cases([alert_id]).get(alert_id)
        with self._lock:
            return alert_detail(case, self._book.stale, self.health().destinations) if case else None

    def messages(self) -> list[Message]:
        """The latest few hundred that were sent, refused or previewed, newest first."""
        with self._lock:
            return list(reversed(self._records.messages))

    def health(self) -> ManagerHealth:
        with self._lock:
            return ManagerHealth(
                storage_ok=not self._records.error,
                storage_error=self._records.error,
                preview=self._book.settings.preview,
                destinations=[notifier.health() for notifier in self._notifiers.values()],
            )

    def storage_error(self) -> str | None:
        """Cheaper than `health`, which counts every destination's queue."""
        with self._lock:
            return self._records.error

    def set_aside(self) -> list[Path]:
        """The corrupt files that were replaced."""
        return list(self._records.store.database.set_aside)

    def _commit(self) -> bool:
        durable = self._records.save()
        self._woken.set()
        self._wake_notifiers()
        return durable

    def _wake_notifiers(self) -> None:
        with self._lock:
            for notifier in self._notifiers.values():
                notifier.wake()

    def _keep_house(self) -> None:
        """Does what only time brings about: silences and inhibitions run out, the disk has room again."""
        pruned = -math.inf
        while self._running:
            self._woken.clear()
            wait: float = _MAX_SLEEP
            try:
                if time.monotonic() - pruned > _PRUNE_EVERY:
                    pruned = time.monotonic()
                    self._records.prune(self._retention)
                wait = min(wait, self._pass_time())
            except Exception:
                log.exception("the upkeep of alerts failed unexpectedly, and will be tried again")
            if self._running:
                self._woken.wait(wait)

    def _pass_time(self) -> float:
        with self._lock:
            wait = self._book.pass_time(self._records.now())
            if self._book.unsaved:
                self._wake_notifiers()
        was_failing = self._records.error
        if not self._records.save():
            return min(wait, _DISK_RETRY)
        if was_failing:
            self._wake_notifiers()
        return wait
