"""The data folder: where it is by default, and the lock that gives it to one daemon."""

import errno
import fcntl
import itertools
import logging
import os
import pwd
import re
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuwatch.errors import UserError, reason_of
from gpuwatch.files import with_deadline

log = logging.getLogger(__name__)

LOCK_FILE, ADDRESS_FILE = "daemon.lock", "daemon.json"
_SET_ASIDE = re.compile(r"\.corrupt-[0-9T-]+$")
_NETWORK_FILESYSTEMS = {
    *("nfs", "nfs4", "cifs", "smb3", "afs", "9p", "lustre", "gpfs", "beegfs", "ceph", "glusterfs", "panfs", "wekafs"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.ceph", "fuse.ceph-fuse", "fuse.juicefs", "virtiofs"),
}
# What flock answers on a filesystem that has no locks, such as NFS without its lock daemon or Lustre by default.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def default_data_dir(role: str) -> Path:
    """One for each user, host and role, since a cluster's nodes often share their home folders."""
    host = re.sub(r"[^\w.-]", "_", socket.gethostname()).strip(".") or "localhost"
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    if state.is_absolute():
        return state / "gpuwatch" / host / role
    if home := _home():
        return home / ".local/state/gpuwatch" / host / role
    # Directly in the temporary folder, whose sticky bit keeps others from swapping it for their own.
    return Path(tempfile.gettempdir()) / f"gpuwatch-{os.geteuid()}-{host}-{role}"


def _home() -> Path | None:
    """Service accounts and containers often have none, or one that is not theirs."""
    homes = [os.environ.get("HOME", "")]
    with suppress(KeyError):
        homes.append(pwd.getpwuid(os.geteuid()).pw_dir)
    for home in map(Path, homes):
        with suppress(OSError):
            if home.is_absolute() and home.is_dir() and home.stat().st_uid == os.geteuid():
                return home
    return None


def is_on_network(path: Path, mounts: Path = Path("/proc/self/mounts")) -> bool:
    try:
        lines = mounts.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return False
    path = path.resolve()
    deepest, kind = -1, ""
    for fields in (line.split(" ") for line in lines if line.count(" ") >= 2):
        point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), fields[1])
        # Of two mounts on one point, the later hides the earlier.
        if path.is_relative_to(point) and len(point) >= deepest:
            deepest, kind = len(point), fields[2]
    return kind in _NETWORK_FILESYSTEMS


def set_aside_name(path: Path) -> Path:
    """An unused name under which a damaged file is kept."""
    stem = f"{path}.corrupt-{time.strftime('%Y%m%dT%H%M%S')}"
    names = (Path(f"{stem}-{count}" if count else stem) for count in itertools.count())
    return next(name for name in names if not name.exists())


def set_aside(path: Path, cause: str, consequence: str) -> None:
    """Keeps a damaged file under another name, which the dashboard and `status` then show."""
    try:
        kept = f"It is kept as {path.rename(set_aside_name(path)).name}"
    except OSError as error:
        kept = f"It cannot be renamed ({reason_of(error)})"
    log.error("%s cannot be read (%s). %s, and %s", path, cause, kept, consequence)


def set_aside_files(folder: Path) -> list[str]:
    """The names of the damaged files that are kept in the folder, without the logs that went with them."""
    with suppress(OSError):
        return with_deadline(lambda: sorted(path.name for path in folder.iterdir() if _SET_ASIDE.search(path.name)))
    return []


@contextmanager
def claim_data_dir(path: Path) -> Iterator[Path]:
    """Makes the folder private and holds its lock, which the kernel drops however the process ends."""
    try:
        _make_private(path)
        lock = os.open(path / LOCK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(f"cannot write to the data folder {path}: {reason}; choose another with --data-dir") from None
    try:
        _take_lock(lock, path)
        # The pid and host only improve a second daemon's error message, so a full disk here must not stop this one.
        with suppress(OSError):
            holder = f"{os.getpid()} {socket.gethostname()}\n".encode()
            os.ftruncate(lock, os.pwrite(lock, holder, 0))
        yield path
    finally:
        os.close(lock)


def _make_private(path: Path) -> None:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.stat()
    if {status.st_uid, path.lstat().st_uid} - {0, os.geteuid()}:
        raise UserError(f"the data folder {path} belongs to another user; choose another with --data-dir")
    # A volume that root made for a container's user cannot be changed, and a shared folder such as /tmp must not be.
    if status.st_uid == os.geteuid() and status.st_mode & 0o077 and not status.st_mode & 0o1000:
        path.chmod(status.st_mode & 0o700)


def _take_lock(lock: int, path: Path) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _NO_LOCKS:
            raise UserError(
                f"the data folder {path} is on a filesystem without locks; choose a local one with --data-dir"
            ) from None
        pid, _, host = os.pread(lock, 300, 0).decode(errors="replace").strip().partition(" ")
        where = f" on {host}" if host and host != socket.gethostname() else ""
        holder = f"another gpuwatch (pid {pid}{where})" if pid.isdigit() else "another gpuwatch"
        raise UserError(f"the data folder {path} is in use by {holder}; stop it, or choose another") from None
