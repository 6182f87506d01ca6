"""Small files in the data folder."""

import logging
import os
from pathlib import Path

from gpuwatch.errors import reason_of
from gpuwatch.store.folder import set_aside_name

log = logging.getLogger(__name__)


def replace_file(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Replaces the file atomically, with mode 0600. With `durable`, it is synced so that it survives a power loss."""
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


def set_aside(path: Path, cause: str, consequence: str) -> None:
    """Keeps a damaged file under another name, which the dashboard and `status` then show."""
    try:
        kept = f"It is kept as {path.rename(set_aside_name(path)).name}"
    except OSError as error:
        kept = f"It cannot be renamed ({reason_of(error)})"
    log.error("%s cannot be read (%s). %s, and %s", path, cause, kept, consequence)
