"""Keeps the records that the hub has not yet acknowledged, each in a small file, up to a total size."""

import contextlib
import errno
import itertools
import logging
import threading
from pathlib import Path
from typing import NamedTuple

from gpuwatch.files import remove_file, replace_file, with_deadline

log = logging.getLogger(__name__)

_BLOCK_BYTES = 4096  # a file takes at least this much of the disk
_MAX_IN_MEMORY_BYTES = 4 << 20  # records wait in memory while the disk is full or hung
_TRANSIENT_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ETIMEDOUT)  # these say nothing about the file


class SpoolEntry(NamedTuple):
    urgent: bool
    number: int

    @property
    def file_name(self) -> str:
        return f"{self.number:012d}.{'alerts' if self.urgent else 'history'}"


class Spool:
    """Urgent spool records, which hold alerts, leave first and are dropped last. Thread-safe.

    The newest urgent records leave before older ones. A hub therefore hears that an alert has ended no later than it
    hears that it began, and a hub that can acknowledge nothing still gets each new change.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.size = self.dropped = 0
        self._folder = folder
        self._lock = threading.Lock()
        self._sizes: dict[bool, dict[int, int]] = {True: {}, False: {}}  # by urgency, then number, oldest first
        self._unwritten: dict[SpoolEntry, bytes] = {}
        self._deferred: dict[SpoolEntry, None] = {}  # in the order in which they are offered again
        with contextlib.suppress(OSError):
            for path in sorted(folder.iterdir()):
                if path.stem.isdecimal() and path.suffix in (".alerts", ".history"):
                    self._count(SpoolEntry(path.suffix == ".alerts", int(path.stem)), path.stat().st_size)
        self._first_number = max([0, *self._sizes[True], *self._sizes[False]]) + 1
        self._numbers = itertools.count(self._first_number)

    def __len__(self) -> int:
        return sum(map(len, self._sizes.values()))

    def __contains__(self, entry: SpoolEntry) -> bool:
        return entry.number in self._sizes[entry.urgent]

    @property
    def deferred_count(self) -> int:
        return len(self._deferred)

    def is_from_earlier_run(self, entry: SpoolEntry) -> bool:
        return entry.number < self._first_number

    def add(self, content: bytes, urgent: bool) -> None:
        with self._lock:
            entry = SpoolEntry(urgent, next(self._numbers))
            self._unwritten[entry] = content
            self._write_waiting()
            self._count(entry, len(content))
            while sum(map(len, self._unwritten.values())) > _MAX_IN_MEMORY_BYTES:
                self._drop(min(self._unwritten))
            while self.size > self.max_bytes and len(self) > 1:
                is_urgent = not self._sizes[False]
                self._drop(SpoolEntry(is_urgent, next(iter(self._sizes[is_urgent]))))

    def peek(self, max_entries: int, max_bytes: int) -> dict[SpoolEntry, bytes]:
        """Returns the next records to send, at least one if there is any. They stay until they are removed."""
        found: dict[SpoolEntry, bytes] = {}
        with self._lock:
            urgent = (SpoolEntry(True, number) for number in reversed(self._sizes[True]))
            history = (SpoolEntry(False, number) for number in self._sizes[False])
            waiting = (entry for entry in itertools.chain(urgent, history) if entry not in self._deferred)
            entries = itertools.chain(waiting, itertools.islice(self._deferred, 1))
            for entry in list(itertools.islice(entries, max_entries)):
                try:
                    content = self._unwritten.get(entry) or with_deadline((self._folder / entry.file_name).read_bytes)
                except OSError as error:
                    if error.errno in _TRANSIENT_ERRORS:
                        break  # later history must not overtake it, or the hub would take its Xids for repeats
                    self._drop(entry)
                    continue
                max_bytes -= len(content)
                if found and max_bytes < 0:
                    break
                found[entry] = content
        return dict(sorted(found.items(), key=lambda item: (not item[0].urgent, item[0].number)))

    def defer(self, entry: SpoolEntry) -> None:
        """Keeps a record that the hub cannot take yet, without holding up the others.

        Each `peek` ends with one deferred record, in turn. Once the hub takes one, all are offered again.
        """
        with self._lock:
            if entry in self:
                self._deferred.pop(entry, None)
                self._deferred[entry] = None

    def remove(self, entry: SpoolEntry, *, delivered: bool = True) -> None:
        with self._lock:
            if delivered and entry in self._deferred:
                self._deferred.clear()
            self._forget(entry)
            self.dropped += not delivered

    def _write_waiting(self) -> None:
        """The newest record goes first, so that each one gets its try while the disk is full or hangs."""
        with contextlib.suppress(OSError):
            with_deadline(lambda: self._folder.mkdir(mode=0o700, exist_ok=True))
        with contextlib.suppress(OSError):
            for entry in reversed(list(self._unwritten)):
                replace_file(self._folder / entry.file_name, self._unwritten[entry])
                del self._unwritten[entry]

    def _count(self, entry: SpoolEntry, size: int) -> None:
        self._sizes[entry.urgent][entry.number] = on_disk = -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
        self.size += on_disk

    def _drop(self, entry: SpoolEntry) -> None:
        if not self.dropped:
            log.warning("the spool is full or unreadable, so the hub will miss its oldest part")
        self._forget(entry)
        self.dropped += 1

    def _forget(self, entry: SpoolEntry) -> None:
        self.size -= self._sizes[entry.urgent].pop(entry.number, 0)
        self._unwritten.pop(entry, None)
        self._deferred.pop(entry, None)
        with contextlib.suppress(OSError):
            remove_file(self._folder / entry.file_name)
