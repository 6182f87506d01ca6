"""Lets a user prove to the node's agent who they are, without a token.

The user makes up a secret, writes a file that is named after its hash into the lease folder, and sends the secret with
the request. The kernel says who owns that file. Other users see only the hash, and so cannot use the proof.
"""

import hashlib
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpuwatch.collect.accounts import user_name
from gpuwatch.collect.leases import lease_folder, open_untrusted
from gpuwatch.config.settings import Settings


def _path(secret: str, settings: Settings) -> Path:
    return lease_folder(settings) / f"gpuwatch-proof-{hashlib.sha256(secret.encode()).hexdigest()}"


@contextmanager
def own_proof(settings: Settings) -> Iterator[str]:
    """Gives a secret that stands for this user until the block ends. Raises OSError."""
    secret = secrets.token_hex(16)
    path = _path(secret, settings)
    file = path.open("x")
    try:
        with file:
            os.fchmod(file.fileno(), 0o644)
            file.write(path.name)
        yield secret
    finally:
        path.unlink(missing_ok=True)


def proven_user(secret: str, settings: Settings) -> str | None:
    path = _path(secret, settings)
    with suppress(OSError), open_untrusted(path) as descriptor:
        status = os.fstat(descriptor)
        # The file must hold its own name, or anyone could link or move some file of another user's into its place.
        if stat.S_ISREG(status.st_mode) and os.read(descriptor, 256) == path.name.encode():
            return user_name(status.st_uid)
    return None
