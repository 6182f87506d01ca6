"""One HTTP exchange with the hub."""

import contextlib
import json
from urllib.parse import urlsplit

import msgspec
import urllib3

from gpuwatch import __version__
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Secret
from gpuwatch.connections import cause_of, open_pool, proxy_for
from gpuwatch.daemon.discovery import INGEST_TOKEN_FILE, read_token, running_daemons
from gpuwatch.daemon.trust import hub_tls
from gpuwatch.errors import UserError
from gpuwatch.model.batch import INGEST_PATH, Receipt
from gpuwatch.text import shortened

_TIMEOUT = urllib3.Timeout(connect=5, read=15)
_MAX_RESPONSE_BYTES = 1 << 20


class HubError(Exception):
    def __init__(self, reason: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.status, self.retry_after = status, retry_after


class HubClient:
    def __init__(self, settings: Settings) -> None:
        self._hub = (settings.agent.hub or "").rstrip("/")
        self._token = settings.server.ingest_token
        self._pool = _pool_for(self._hub, settings)

    def post(self, batch: bytes) -> Receipt:
        headers = {"Content-Type": "application/octet-stream", "User-Agent": f"gpuwatch/{__version__}"}
        if token := self._token or self._local_token():
            headers["Authorization"] = f"Bearer {token.reveal()}"
        try:
            response = self._pool.request(
                "POST", self._hub + INGEST_PATH, body=batch, headers=headers, redirect=False, preload_content=False
            )
            body = response.read(_MAX_RESPONSE_BYTES)
            response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError) as error:
            hung_up = isinstance(error, urllib3.exceptions.ProtocolError) and self._hub.startswith("http:")
            hint = "; if it uses TLS, write https://" if hung_up else ""
            raise HubError(cause_of(error, "agent.hub_ca") + hint) from None
        if response.status != 200:
            wait = response.headers.get("Retry-After", "")
            reason = f"it answered {response.status} {response.reason}"
            with contextlib.suppress(ValueError, LookupError, TypeError):
                reason += ": " + shortened(json.loads(body)["error"], 300)
            raise HubError(reason, response.status, int(wait) if wait.isdecimal() else 0)
        try:
            return msgspec.json.decode(body, type=Receipt)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise HubError("what answers at that URL is not a gpuwatch hub") from None

    def _local_token(self) -> Secret | None:
        """A hub of the same user on this machine needs no set-up."""
        hubs = [daemon for daemon in running_daemons() if daemon.role == "hub" and daemon.serves(self._hub)]
        return read_token(hubs[0].data_dir / INGEST_TOKEN_FILE) if hubs else None


def _pool_for(url: str, settings: Settings) -> urllib3.PoolManager:
    tls = hub_tls(settings.agent.hub_ca) if urlsplit(url).scheme == "https" else None
    try:
        return open_pool(proxy_for(url) if settings.agent.hub_use_proxy else None, tls, _TIMEOUT)
    except ValueError:
        raise UserError("agent.hub_use_proxy is set, but the proxy variable does not name an HTTP proxy") from None
