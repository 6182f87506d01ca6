"""Keeps alerts.db in step with the alert store, whenever the disk allows."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import RLock

from gpuwatch.alerts.record import AlertRecord
from gpuwatch.alerts.store import MAX_MESSAGES, AlertStore, Saved
from gpuwatch.alerts.unsaved import Stored
from gpuwatch.disk_thread import Overdue
from gpuwatch.errors import StorageError
from gpuwatch.store.alerts import AlertDatabase, Row, row_of

log = logging.getLogger(__name__)


class Saver:
    """`lock` orders the writes, and is taken before `store_lock`, which is never held during I/O."""

    def __init__(
        self, disk: AlertDatabase, store: AlertStore, store_lock: "RLock", on_loaded: Callable[[Saved], None]
    ) -> None:
        """`on_loaded` is given what the disk holds, the first time that it can be read."""
        self.lock = RLock()
        self.error: str | None = None  # why memory is ahead of the disk
        self._disk, self._store, self._store_lock, self._on_loaded = disk, store, store_lock, on_loaded
        self._files_replaced = len(disk.database.set_aside)
        self._loaded = self._closed = False
        self._overdue: Overdue | None = None  # a write that outlasted the deadline, until its end has been seen

    def save(self) -> bool:
        """Writes all that has changed, in one transaction. Returns False if the disk would not take it."""
        with self.lock:
            if self._closed:
                return False
            try:
                if not self._loaded:
                    self._on_loaded(self._disk.load(MAX_MESSAGES))
                    self._loaded = True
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
        with self.lock:
            if self._closed:
                return
            with self._store_lock:
                self._store.unsaved.add(*self._store.open.values())  # for their latest text and values
            self.save()
            self._disk.close()
            self._closed = True

    def stored_records(self, ids: Sequence[str]) -> dict[str, AlertRecord]:
        with suppress(StorageError):
            return self._disk.records(ids)
        return {}

    def _write(self) -> None:
        if overdue := self._overdue:
            if not overdue.future.done():
                raise StorageError(str(overdue))
            # A slow write counts once it has ended. If it were made again, a slow disk would never catch up.
            self._overdue = None
            self._end_write(has_failed=overdue.future.exception() is not None)
        with self._store_lock:
            files_replaced = len(self._disk.database.set_aside)
            if files_replaced != self._files_replaced:  # the new file needs all that memory holds
                self._files_replaced = files_replaced
                self._store.mark_all_unsaved()
            items = self._store.unsaved.begin_write()
        if not items:
            return
        try:
            # Rows are made as they are written, so that a full disk with a long backlog fails early and cheaply.
            self._disk.write(map(self._row, items))
        except Overdue as error:
            self._overdue = error
            raise
        except StorageError:
            self._end_write(has_failed=True)
            raise
        self._end_write(has_failed=False)

    def _end_write(self, *, has_failed: bool) -> None:
        with self._store_lock:
            self._store.unsaved.end_write(has_failed=has_failed)

    def _row(self, item: Stored) -> tuple[str, Row]:
        with self._store_lock:
            return row_of(item)
