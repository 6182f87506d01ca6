"""The state that the alert manager and its notifiers share. The disk follows memory whenever it can."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from gpuwatch.alerts.case import Case, Now
from gpuwatch.alerts.casebook import Casebook
from gpuwatch.alerts.messages import Announcement, Message
from gpuwatch.alerts.silences import Silence
from gpuwatch.config.alerting import NotifySettings
from gpuwatch.store.alerts import AlertStore, row_of
from gpuwatch.store.database import StorageError

log = logging.getLogger(__name__)

MESSAGES_KEPT = 200
# Bounds memory, at about 2 kB each, while the disk is full or a destination is out of reach.
_MAX_BACKLOG = 20_000
_MAX_WAIT_FOR_DISK = 1  # a hung disk must not hide alerts


class Records:
    """`lock` guards memory and is never held during I/O. `disk_lock` orders writes, and is taken first."""

    def __init__(self, settings: NotifySettings, data_dir: Path, clock: Callable[[], float]) -> None:
        self.lock = threading.RLock()
        self.disk_lock = threading.RLock()
        self.book = Casebook(settings)
        self.messages: deque[Message] = deque(maxlen=MESSAGES_KEPT)
        self.announcements: dict[str, Announcement] = {}
        self.store = AlertStore(data_dir)
        self.error: str | None = None  # why memory is ahead of the disk
        self._clock = clock
        self._unsaved: dict[str, Silence | Message | Announcement] = {}
        self._loaded = self._closed = False
        self._files_replaced = len(self.store.database.set_aside)
        self.save()

    def now(self) -> Now:
        return Now(self._clock(), time.monotonic())

    def put(self, record: Silence | Message | Announcement) -> None:
        with self.lock:
            if isinstance(record, Announcement):
                self.announcements[record.key] = self._unsaved[f"announcement {record.key}"] = record
                return
            self._unsaved[record.id] = record
            if isinstance(record, Silence):
                self.book.put_silence(record, self.now())
                return
            if len(self.messages) == MESSAGES_KEPT:
                self._unsaved.pop(self.messages[0].id, None)
            self.messages.append(record)

    def firing_once_written(self) -> list[Case]:
        """Waits for a write that is under way, so that nobody is shown an id that a crash could still take back."""
        waited = self.disk_lock.acquire(timeout=_MAX_WAIT_FOR_DISK)
        try:
            with self.lock:
                return list(self.book.firing_cases())
        finally:
            if waited:
                self.disk_lock.release()

    def stored_cases(self, ids: Sequence[str]) -> dict[str, Case]:
        with suppress(StorageError):
            return self.store.cases(ids)
        return {}

    def save(self) -> bool:
        """Writes all that has changed, in one transaction. False if the disk would not take it."""
        with self.disk_lock:
            if self._closed:
                return False
            try:
                if not self._loaded:
                    self._load()
                self._write()
            except StorageError as error:
                if not self.error:
                    log.error("alerts and silences go on from memory, since they cannot be stored: %s", error)
                self.error = str(error)
                return False
            if self.error:
                log.warning("alerts and silences are being stored again")
            self.error = None
            return True

    def close(self) -> None:
        with self.disk_lock:
            self.save()
            self.store.database.close()
            self._closed = True

    def prune(self, retention: float) -> None:
        now = self.now()
        with self.lock:
            self.book.forget(now, retention, _MAX_BACKLOG)
        with suppress(StorageError):  # the next write reports it
            self.store.prune(now.wall, retention)

    def _load(self) -> None:
        """Usually at the start. If the disk failed then, what has happened since takes precedence."""
        saved = self.store.load(MESSAGES_KEPT)
        with self.lock:
            self.book.restore(saved.cases, saved.silences, self.now())
            if self.error:
                self.book.review_all(self.now())
            self.messages = deque([*saved.messages, *self.messages], maxlen=MESSAGES_KEPT)
            self.announcements = {item.key: item for item in saved.announcements} | self.announcements
        self._loaded = True

    def _write(self) -> None:
        with self.lock:
            if self._files_replaced != len(self.store.database.set_aside):
                self._files_replaced = len(self.store.database.set_aside)
                self._mark_all_unsaved()
            cases, self.book.unsaved = self.book.unsaved, {}
            others, self._unsaved = self._unsaved, {}
        records: list[Case | Silence | Message | Announcement] = [*cases.values(), *others.values()]
        try:
            if records:
                # Rows are made as they are written, so that a full disk with a long backlog fails early and cheaply.
                self.store.write(map(self._row, records))
        except StorageError:
            with self.lock:
                self.book.unsaved, self._unsaved = cases | self.book.unsaved, others | self._unsaved
                closed = [alert_id for alert_id, case in self.book.unsaved.items() if not case.is_open]
                for alert_id in closed[:-_MAX_BACKLOG]:
                    del self.book.unsaved[alert_id]
            raise

    def _row(self, record: Case | Silence | Message | Announcement) -> tuple[str, tuple[object, ...]]:
        with self.lock:
            return row_of(record)

    def _mark_all_unsaved(self) -> None:
        """A corrupt file was set aside, so the new one gets all that memory holds."""
        self.book.unsaved |= self.book.open
        self._unsaved |= self.book.silences
        self._unsaved |= {message.id: message for message in self.messages}
        self._unsaved |= {f"announcement {key}": item for key, item in self.announcements.items()}
