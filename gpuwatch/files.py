"""Small files in the data folder. A disk that hangs raises TimeoutError, which is an OSError as a full disk's is.

A replacement or removal that timed out is still made once the disk answers, unless a later one has taken its place.
"""

import errno
import logging
import os
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from gpuwatch.disk_thread import DiskThread
from gpuwatch.errors import StorageError, reason_of

log = logging.getLogger(__name__)
T = TypeVar("T")

_pending: dict[Path, Callable[[], None]] = {}  # each file's latest change, until the disk's thread takes it
_catch_up_is_queued = threading.Event()


def with_deadline(operation: Callable[[], T]) -> T:
    """Runs one short file operation. These share a thread, since a daemon has one data folder."""
    try:
        return _thread().call(operation)
    except StorageError as error:
        raise TimeoutError(errno.ETIMEDOUT, str(error)) from None


def replace_file(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Replaces the file atomically, with mode 0600. With `durable`, it is synced so that it survives a power loss."""
    _change(path, partial(_replace, path, content, durable))


def remove_file(path: Path) -> None:
    _change(path, partial(path.unlink, missing_ok=True))


def _change(path: Path, change: Callable[[], None]) -> None:
    _pending[path] = change
    try:
        with_deadline(partial(_apply, path))
    except TimeoutError:
        if not _catch_up_is_queued.is_set():
            _catch_up_is_queued.set()
            _thread().submit(_catch_up)
        raise


def _apply(path: Path) -> None:
    if change := _pending.pop(path, None):
        change()


def _catch_up() -> None:
    _catch_up_is_queued.clear()
    for path in list(_pending):
        try:
            _apply(path)
        except OSError as error:
            log.warning("cannot write %s: %s", path, reason_of(error))


def _replace(path: Path, content: bytes, durable: bool) -> None:
    draft = path.with_name(path.name + ".new")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o600)) as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@cache
def _thread() -> DiskThread:
    return DiskThread("the data folder")
