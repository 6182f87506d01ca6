"""Where a daemon listens, and whether it may."""

import ipaddress
import socket

from msgspec import structs

from gpuwatch.config.daemon import join_address
from gpuwatch.config.settings import Settings
from gpuwatch.errors import UserError


def is_private(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def local_url(listener: socket.socket, settings: Settings, any_host: str | None = None) -> str:
    """`any_host` stands in for an address that means every interface; unset, loopback does."""
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = any_host or "127.0.0.1"  # `[::]` takes IPv4 too, and ::1 is missing where a sysctl turns IPv6 off
    scheme = "https" if settings.server.tls_certificate else "http"
    return f"{scheme}://{join_address(host, port)}"


def fit_to_listener(settings: Settings, listener: socket.socket) -> Settings:
    """Refuses to listen beyond loopback without a token, and fills in the URL that links in messages use."""
    server = settings.server
    if not (is_private(listener) or server.token or server.read_token or server.allow_anonymous):
        raise UserError(
            f"listening on {listener.getsockname()[0]} would show every user's jobs to the network: set "
            "GPUWATCH_READ_TOKEN or GPUWATCH_TOKEN, or opt in with GPUWATCH_SERVER_ALLOW_ANONYMOUS=true"
        )
    url = server.external_url or local_url(listener, settings, socket.gethostname())
    # Names that the settings give this daemon are no sign of DNS rebinding. Prometheus scrapes by them.
    addresses = filter(None, [settings.agent.listen, settings.hub.listen, settings.agent.advertise])
    hosts = (*server.allowed_hosts, *(address.rpartition(":")[0] for address in addresses))
    return structs.replace(settings, server=structs.replace(server, external_url=url.rstrip("/"), allowed_hosts=hosts))
