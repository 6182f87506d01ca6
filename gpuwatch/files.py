"""Small files in the data folder. A disk that hangs raises TimeoutError, which is an OSError as a full disk's is."""

import errno
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar

from gpuwatch.disk_thread import DiskThread
from gpuwatch.errors import StorageError

T = TypeVar("T")


def with_deadline(operation: Callable[[], T]) -> T:
    """Runs one short file operation. These share a thread, since a daemon has one data folder."""
    try:
        return _thread().call(operation)
    except StorageError as error:
        raise TimeoutError(errno.ETIMEDOUT, str(error)) from None


def replace_file(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Replaces the file atomically, with mode 0600. With `durable`, it is synced so that it survives a power loss."""
    with_deadline(lambda: _replace(path, content, durable))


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
