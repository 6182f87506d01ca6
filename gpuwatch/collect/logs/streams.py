"""The regular file that a process has open for writing as its standard output or error."""

import os
import re
import stat

from gpuwatch.collect import procfs
from gpuwatch.collect.logs.files import Credentials, HeldFile

STDOUT, STDERR = 1, 2


class StreamLog:
    """Any method may raise OSError."""

    def __init__(self, file: HeldFile, user: Credentials, start: int) -> None:
        self.identity = file.identity
        self._file, self._user = file, user
        self._start = start  # what comes before this offset is another process's, or has been read
        self._size = file.stat().st_size

    def has_grown(self) -> bool:
        """Compares the size with that at the previous call. Call it regularly, since it also notices truncation."""
        before, self._size = self._size, self._file.stat().st_size
        if self._size < before:
            self._start = 0
        return self._size not in (before, 0)

    def read_life(self, max_bytes: int, _ended_at: float) -> bytes:
        """Call this as the process exits: a second later, the next run may have overwritten the file."""
        self.has_grown()
        return self.read_later(max_bytes)

    def read_later(self, max_bytes: int) -> bytes:
        """Returns what has been appended since the previous read."""
        if not self._file.is_readable_by(self._user):
            return b""
        data, size = self._file.read_tail(self._start, max_bytes)
        self._start = max(self._start, size)
        # A file that is truncated under a writer without O_APPEND fills with NULs up to that writer's offset.
        return data.replace(b"\0", b"")

    def close(self) -> None:
        self._file.close()


def stream_identity(pid: int, number: int) -> tuple[int, int] | None:
    """The device and inode of the regular file behind a descriptor. It is None for a pipe or a terminal."""
    try:
        status = os.stat(f"{procfs.PROC}/{pid}/fd/{number}")  # noqa: PTH116
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def open_stream_log(pid: int, ppid: int, number: int, user: Credentials) -> StreamLog | None:
    """The file is reached through the process's descriptor, and never by its name."""
    try:
        file = HeldFile(f"{procfs.PROC}/{pid}/fd/{number}")
    except OSError:
        return None
    try:
        match = re.search(r"flags:\s*([0-7]+)", procfs.read_text(f"{procfs.PROC}/{pid}/fdinfo/{number}"))
        flags = int(match[1], 8) if match else os.O_RDONLY
        is_unchanged = stream_identity(pid, number) == file.identity
        if flags & (os.O_WRONLY | os.O_RDWR) and is_unchanged and file.is_readable_by(user):
            return StreamLog(file, user, _start_of_life(pid, ppid, file, flags))
    except OSError:
        pass
    file.close()
    return None


def _start_of_life(pid: int, ppid: int, file: HeldFile, flags: int) -> int:
    """A process is first seen once it is on a GPU. What its log holds by then counts only if it must be its own.

    Otherwise it may be an earlier run's in nohup.out, or an earlier command's in the same batch script.
    """
    size, written = file.stat().st_size, bytes_written(pid) or 0
    is_inherited = file.identity in (stream_identity(ppid, STDOUT), stream_identity(ppid, STDERR))
    was_opened_for_it = not flags & os.O_APPEND and not is_inherited
    return 0 if written == size or (was_opened_for_it and written > size) else size


def bytes_written(pid: int) -> int | None:
    """All that the process has passed to write(), whatever the file."""
    match = re.search(r"wchar: (\d+)", procfs.read_text(f"{procfs.PROC}/{pid}/io"))
    return int(match[1]) if match else None
