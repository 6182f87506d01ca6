"""How a user's commands find that user's running daemons, and the tokens that those made."""

import fcntl
import json
import logging
import os
import secrets
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from gpuwatch.config.limits import MAX_SECRET_BYTES, read_limited
from gpuwatch.config.values import Secret
from gpuwatch.files import replace_file
from gpuwatch.store.folder import ADDRESS_FILE, default_data_dir, set_aside

log = logging.getLogger(__name__)

TOKEN_FILE, INGEST_TOKEN_FILE = "token", "ingest-token"
SERVICE_FOLDERS = (Path("/var/lib/gpuwatch-agent"), Path("/var/lib/gpuwatch-hub"))  # of the systemd units
_LOOPBACK = {"localhost", "127.0.0.1", "::1"}


class RunningDaemon(NamedTuple):
    role: str
    url: str
    data_dir: Path
    # It lasts while the daemon runs. With it, the daemon's user and root need not know a configured token, which
    # may be in a unit's environment file. Release 0.1.0 has none.
    local_token: Secret | None = None

    def serves(self, url: str) -> bool:
        """A token is sent only to the daemon that made it."""
        own, other = urlsplit(self.url), urlsplit(url)
        same_host = own.hostname == other.hostname or (own.hostname in _LOOPBACK and other.hostname == "localhost")
        return same_host and (own.scheme, own.port) == (other.scheme, other.port)


def read_token(path: Path) -> Secret | None:
    try:
        token = read_limited(path, MAX_SECRET_BYTES).decode().strip()
    except (OSError, ValueError):
        return None
    return Secret(token) if token and token.isprintable() else None


def own_token(path: Path) -> Secret:
    """The token in this file, which is made on first use."""
    token = read_token(path)
    if token is None:
        if os.access(path, os.R_OK) and path.stat().st_size:
            set_aside(path, "it is not one line of text", "a new token is made")
        token = Secret(secrets.token_urlsafe(32))
        try:
            replace_file(path, f"{token.reveal()}\n".encode(), durable=True)
        except TimeoutError:
            log.warning("%s will be written once the disk answers", path)
        except OSError as error:
            log.warning("cannot write %s (%s), so nobody can use that token", path, error.strerror)
    return token


def _links() -> Path:
    """Returns the folder that lists the data folders chosen with --data-dir, so that commands can find them."""
    return default_data_dir("running")


class AddressFile:
    """Says where a daemon serves. It is locked while the daemon lives, so that a dead one's port is not taken for it.

    Neither a full disk nor a read-only home stops a daemon; its commands then need --url.
    """

    def __init__(self, daemon: RunningDaemon) -> None:
        self._daemon, self._undo, self._is_written = daemon, ExitStack(), False

    def write(self) -> None:
        """Writes the file. Call it periodically in case the disk was full; it does nothing once it has succeeded."""
        if self._is_written:
            return
        daemon, file = self._daemon, self._daemon.data_dir / ADDRESS_FILE
        link = _links() / f"{daemon.role}-{urlsplit(daemon.url).port}"
        with suppress(OSError):
            token = daemon.local_token and daemon.local_token.reveal()
            replace_file(file, json.dumps({"role": daemon.role, "url": daemon.url, "token": token}).encode())
            self._is_written = True
            fcntl.flock(self._undo.enter_context(file.open("r+")), fcntl.LOCK_EX)
            self._undo.callback(file.unlink, missing_ok=True)
            link.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if link.parent.lstat().st_uid == os.geteuid():
                link.unlink(missing_ok=True)
                link.symlink_to(daemon.data_dir.absolute())
                self._undo.callback(link.unlink, missing_ok=True)

    def close(self) -> None:
        self._undo.close()


def running_daemons(data_dirs: Iterable[Path] = ()) -> list[RunningDaemon]:
    """Returns the daemons in the given folders first, and then agents before hubs."""
    folders = [*data_dirs]
    with suppress(OSError):
        if _links().lstat().st_uid == os.geteuid():
            folders += sorted(_links().iterdir())
    return [daemon for folder in [*folders, *SERVICE_FOLDERS] if (daemon := _running_in(folder))]


def _running_in(folder: Path) -> RunningDaemon | None:
    with suppress(OSError, ValueError, KeyError), (folder / ADDRESS_FILE).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            fields = json.load(file)
            token = Secret(fields["token"]) if fields.get("token") else None
            return RunningDaemon(fields["role"], fields["url"], folder, token)
    return None
