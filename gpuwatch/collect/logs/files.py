"""Holds on to a file without opening it, and reads it only on behalf of a user who could."""

import os
import stat
from typing import NamedTuple

from gpuwatch.collect import procfs

_MAX_STATUS_BYTES = 1 << 16


class Credentials(NamedTuple):
    """A process's real ids. A setuid program's effective ones are not its user's."""

    uid: int
    gids: frozenset[int]


def read_status(pid: int) -> dict[bytes, list[bytes]]:
    lines = (procfs.read_file(f"{procfs.PROC}/{pid}/status", _MAX_STATUS_BYTES) or b"").split(b"\n")
    return {name: values.split() for name, _, values in (line.partition(b":") for line in lines)}


def read_credentials(pid: int) -> Credentials | None:
    status = read_status(pid)
    if not status.get(b"Uid") or not status.get(b"Gid"):
        return None
    return Credentials(int(status[b"Uid"][0]), frozenset(map(int, [status[b"Gid"][0], *status.get(b"Groups", [])])))


class HeldFile:
    """A regular file, held by an O_PATH descriptor, which stays with it when it is renamed, replaced or deleted.

    O_PATH opens nothing, so it cannot block on a FIFO or disturb a device. Any method may raise OSError.
    """

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_PATH)
        self._link = f"{procfs.PROC}/self/fd/{self._descriptor}"
        try:
            status = self.stat()
            if not stat.S_ISREG(status.st_mode):
                raise OSError(f"{path} is not a regular file")
        except OSError:
            self.close()
            raise
        self.identity = status.st_dev, status.st_ino

    def stat(self) -> os.stat_result:
        return os.fstat(self._descriptor)

    def real_path(self) -> str:
        return os.readlink(self._link)  # noqa: PTH115

    def is_readable_by(self, user: Credentials) -> bool:
        status = self.stat()
        if status.st_uid == user.uid:
            return bool(status.st_mode & stat.S_IRUSR)
        # An access control list can deny what the mode allows.
        if self._has_acl():
            return False
        return bool(status.st_mode & (stat.S_IRGRP if status.st_gid in user.gids else stat.S_IROTH))

    def _has_acl(self) -> bool:
        try:
            return any(name.startswith("system.") and "acl" in name for name in os.listxattr(self._link))
        except OSError:  # the file system has no attributes, and so no lists
            return False

    def read_tail(self, start: int, max_bytes: int) -> tuple[bytes, int]:
        """Returns the last `max_bytes` of what follows `start`, from the start of a line, and the file's size."""
        descriptor = os.open(self._link, os.O_RDONLY | os.O_NONBLOCK)
        try:
            # On NFS, the size is only certain to be current after an open.
            size = os.fstat(descriptor).st_size
            first = max(start, size - max_bytes)
            data = os.pread(descriptor, size - first, first) if first < size else b""
        finally:
            os.close(descriptor)
        # A line that was cut may hold the end of a secret without the name by which it would be redacted.
        return (data.partition(b"\n")[2] if first > start else data), size

    def close(self) -> None:
        os.close(self._descriptor)
