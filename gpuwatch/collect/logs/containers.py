"""The log that Docker, Podman or a kubelet keeps of a container's output."""

import contextlib
import os
import pwd
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import msgspec

from gpuwatch.collect import procfs
from gpuwatch.collect.logs.files import Credentials, HeldFile, read_status
from gpuwatch.config.settings import Settings
from gpuwatch.ownership.cgroups import read_cgroup

# A runtime stamps a line when it takes it from the container's pipe, a moment after the process wrote it.
RELAY_DELAY_SECONDS = 0.3
_MAX_ANCESTORS = 32


class _DockerRecord(msgspec.Struct):
    log: str
    time: str


class ContainerLog:
    """Each record has a time, which tells whether it is from the process's life. Any method may raise OSError."""

    def __init__(self, path: Path, rootless_user: Credentials | None, started_at: float) -> None:
        self._path, self._rootless_user, self._started_at = path, rootless_user, started_at
        self._file = self._hold()
        self._rotated: HeldFile | None = None
        self._start, self._size = 0, self._file.stat().st_size
        self._after_life = b""

    def _hold(self) -> HeldFile:
        file, user = HeldFile(str(self._path)), self._rootless_user
        # A rootless runtime's folder is its user's, who could put a link to any file there.
        if user and not (file.real_path() == str(self._path) and file.is_readable_by(user)):
            file.close()
            raise PermissionError(f"{self._path} is a link, or its user may not read it")
        return file

    def has_grown(self) -> bool:
        """Compares the size with that at the previous call. Call it regularly, since it also follows rotation."""
        before = self._file.identity, self._size
        with contextlib.suppress(OSError):  # `docker run --rm` deletes the log, which is still held
            status = self._path.stat()
            if (status.st_dev, status.st_ino) != self._file.identity:
                current = self._hold()
                if self._rotated:
                    self._rotated.close()
                self._rotated, self._file, self._start = self._file, current, 0
        self._size = self._file.stat().st_size
        return (self._file.identity, self._size) != before

    def read_life(self, max_bytes: int, ended_at: float) -> bytes:
        self.has_grown()
        data, self._start = self._file.read_tail(0, max_bytes)
        if self._rotated and self._start < max_bytes:
            data = self._rotated.read_tail(0, max_bytes - self._start)[0] + data
        records, last = list(_records(data)), ended_at + RELAY_DELAY_SECONDS
        self._after_life = b"".join(text for time, text in records if time > last)
        return b"".join(text for time, text in records if self._started_at <= time <= last)

    def read_later(self, max_bytes: int) -> bytes:
        """Returns what has been appended since the previous read."""
        self.has_grown()
        data, self._start = self._file.read_tail(self._start, max_bytes)
        earlier, self._after_life = self._after_life, b""
        return earlier + b"".join(text for _, text in _records(data))

    def close(self) -> None:
        for file in filter(None, (self._file, self._rotated)):
            file.close()


def _records(data: bytes) -> Iterator[tuple[float, bytes]]:
    """Reads Docker's json-file format and the CRI's `TIME STREAM TAG TEXT`, which Podman's k8s-file shares."""
    for line in data.split(b"\n"):
        with contextlib.suppress(ValueError, OverflowError, RecursionError, msgspec.DecodeError):
            if line.startswith(b"{"):
                record = msgspec.json.decode(line, type=_DockerRecord)
                stamp, text = record.time, record.log.encode()
            else:
                raw_stamp, _, tag, text = line.split(b" ", 3)
                # The tag P marks a part of a long line.
                stamp, text = raw_stamp.decode(), text if tag.startswith(b"P") else text + b"\n"
            yield datetime.fromisoformat(stamp).timestamp(), text.replace(b"\0", b"")


def open_container_log(pid: int, user: Credentials, started_at: float, settings: Settings) -> ContainerLog | None:
    """The path is made from the admin's settings and the container's id, which is 64 hexadecimal digits."""
    cgroup_path = procfs.read_cgroup_path(pid) or ""
    cgroup = read_cgroup(cgroup_path)
    if not cgroup or not cgroup.container_ids or _entered_later(pid, cgroup_path):
        return None
    # A container can name the cgroups inside its own, and a user those in their slice, after someone else's container.
    # So only the outermost id counts, and a user's slice leads only to that user's own folders.
    container_id, is_rootless = cgroup.container_ids[0], "user.slice" in cgroup_path or "user@" in cgroup_path
    with contextlib.suppress(KeyError, OSError):
        if is_rootless:
            share = Path(os.path.realpath(pwd.getpwuid(user.uid).pw_dir), ".local/share")
            paths = _runtime_logs(container_id, share / "docker", share / "containers/storage")
        elif cgroup.pod_uid:
            paths = sorted(Path(settings.kubernetes.log_dir, "containers").glob(f"*-{container_id}.log"))
        else:
            folders = settings.containers
            paths = _runtime_logs(container_id, Path(folders.docker_dir), Path(folders.podman_dir))
        for path in paths:
            with contextlib.suppress(OSError):
                return ContainerLog(path, user if is_rootless else None, started_at)
    return None


def _runtime_logs(container_id: str, docker_dir: Path, podman_dir: Path) -> list[Path]:
    return [
        docker_dir / "containers" / container_id / f"{container_id}-json.log",
        podman_dir / "overlay-containers" / container_id / "userdata/ctr.log",
    ]


def _entered_later(pid: int, cgroup_path: str) -> bool:
    """A process from `docker exec` or `kubectl exec` does not descend from pid 1, and writes nothing to the log."""
    for _ in range(_MAX_ANCESTORS):
        process = procfs.read_stat(pid)
        if process is None or procfs.read_cgroup_path(process.ppid) != cgroup_path:
            break
        pid = process.ppid
    pids = read_status(pid).get(b"NSpid", [])  # one for each PID namespace, the innermost last
    return len(pids) > 1 and pids[-1] != b"1"
