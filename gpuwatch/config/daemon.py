"""Settings of the two daemons and of the server that they share."""

import ipaddress
import re
import socket
from typing import Annotated
from urllib.parse import urlsplit

from gpuwatch.config.values import AgentSection, Duration, Secret, Section, Size, about


def split_address(address: str) -> tuple[str, int]:
    """`127.0.0.1:9480`, `[::1]:9480` or `:9480` (every interface) as a host and a port."""
    host, colon, port = address.strip().rpartition(":")
    if not colon or not port.isascii() or not port.isdigit() or int(port) > 65535:
        raise ValueError(f"listen: {address!r} is not an address; write it like 127.0.0.1:9480")
    return host.strip("[]") or "0.0.0.0", int(port)


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_url(key: str, url: str | None) -> None:
    """The message leaves the URL out, since it may hold a password."""
    try:
        parts = urlsplit(url or "")
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if url is not None and not valid:
        raise ValueError(f"{key} must be a URL that starts with http:// or https://")


class AgentSettings(AgentSection, frozen=True, kw_only=True):
    """The daemon on each node."""

    shared_keys = ("listen", "advertise", "hub", "hub_ca")

    listen: Annotated[str, about("The address of the dashboard, API and /metrics.")] = "127.0.0.1:9480"
    node: Annotated[str | None, about("This node's name, which defaults to its host name.")] = None
    interval: Annotated[Duration, about("The time between samples, from 0.1s to 5m.")] = Duration(2)
    hub: Annotated[str | None, about("The URL of the hub to push to.")] = None
    hub_ca: Annotated[str | None, about("A PEM file with the private CA that signed the hub's certificate.")] = None
    hub_use_proxy: Annotated[bool, about("Let HTTP_PROXY and HTTPS_PROXY apply to the hub too.")] = False
    push_interval: Annotated[Duration, about("The time between batches. Alerts go at once.")] = Duration(10)
    spool_size: Annotated[Size, about("The most that is kept on disk while the hub is away.")] = Size(256 << 20)
    advertise: Annotated[
        str | None, about("The host:port at which Prometheus reaches this agent, if the hub sees another.")
    ] = None

    def __post_init__(self) -> None:
        split_address(self.listen)
        check_url("hub", self.hub)
        if not 0.1 <= self.interval <= 300:
            raise ValueError("interval must be from 0.1s to 5m")
        if not 0.1 <= self.push_interval <= 300:
            raise ValueError("push_interval must be from 0.1s to 5m")
        if self.node is not None and not is_node_name(self.node):
            raise ValueError("node must be 1 to 253 printable characters, with no slash")
        if self.advertise is not None and not re.fullmatch(r"[\w.:\[\]-]+:[0-9]{1,5}", self.advertise):
            raise ValueError("advertise must be a host and a port, like node-01:9480")

    @property
    def node_name(self) -> str:
        return self.node or socket.gethostname()


def is_node_name(name: str) -> bool:
    return 0 < len(name) <= 253 and name.isprintable() and "/" not in name and name.strip(". ") != ""


class HubSettings(Section, frozen=True, kw_only=True):
    """The daemon that gathers many agents."""

    listen: Annotated[str, about("The address of the dashboard, API and ingest.")] = "127.0.0.1:9481"
    node_down_after: Annotated[
        Duration, about("How long a node may send nothing before it is down; at least three of its push intervals.")
    ] = Duration(30)
    max_clock_skew: Annotated[Duration, about("How far a node's clock may differ before `clock_skew` fires.")] = (
        Duration(30)
    )
    max_nodes: Annotated[int, about("Batches from further nodes are refused.")] = 5000

    def __post_init__(self) -> None:
        split_address(self.listen)
        if self.max_clock_skew < 1:
            raise ValueError("max_clock_skew must be at least 1s, since a batch takes time to arrive")
        if self.max_nodes < 1:
            raise ValueError("max_nodes must be at least 1")


class ServerSettings(Section, frozen=True, kw_only=True):
    """Who may reach an agent or a hub, and where it keeps its data."""

    data_dir: Annotated[
        str | None, about("The data folder. By default it is under ~/.local/state/gpuwatch, one for each host.")
    ] = None
    external_url: Annotated[
        str | None, about("The dashboard's URL as people reach it, with any sub-path. Links in messages use it.")
    ] = None
    token: Annotated[Secret | None, about("Reads and writes. By default one is made in the data folder.")] = None
    read_token: Annotated[Secret | None, about("Reads the dashboard, the API and /metrics.")] = None
    ingest_token: Annotated[Secret | None, about("Lets an agent push to a hub, and nothing else.")] = None
    allow_anonymous: Annotated[bool, about("Listen beyond loopback with no token, so that anyone can read.")] = False
    allowed_hosts: Annotated[
        tuple[str, ...], about("Further host names that anonymous readers may use in the URL.")
    ] = ()
    tls_certificate: Annotated[str | None, about("A PEM certificate chain. Setting it turns HTTPS on.")] = None
    tls_key: Annotated[str | None, about("Its PEM key, if that is a separate file.")] = None
    trusted_proxies: Annotated[
        tuple[str, ...], about("Addresses or networks of reverse proxies whose X-Forwarded headers are believed.")
    ] = ()
    user_header: Annotated[
        str | None, about("The header in which a trusted proxy names the user, such as X-Forwarded-User.")
    ] = None
    proxy_secret: Annotated[
        Secret | None,
        about("What the proxy must send in X-Gpuwatch-Proxy-Secret to be believed. Needed for a proxy on loopback."),
    ] = None
    admins: Annotated[tuple[str, ...], about("Users named by the proxy who may silence anyone's alerts.")] = ()
    groups_header: Annotated[
        str | None, about("The header in which that proxy lists the user's groups, with commas between.")
    ] = None
    admin_groups: Annotated[tuple[str, ...], about("Groups in that header whose members are admins.")] = ()
    private_commands: Annotated[
        bool, about("Show a command line only to admins and to its own user, as the proxy names them.")
    ] = False

    def __post_init__(self) -> None:
        check_url("external_url", self.external_url)
        try:
            proxies = [ipaddress.ip_network(proxy, strict=False) for proxy in self.trusted_proxies]
        except ValueError as error:
            raise ValueError(f"trusted_proxies: {error}") from None
        if self.user_header and not proxies:
            raise ValueError("user_header needs trusted_proxies, or anyone could claim any name")
        if self.user_header and not self.proxy_secret and any(proxy.is_loopback for proxy in proxies):
            raise ValueError("user_header from a proxy on loopback needs proxy_secret: every local user is on loopback")
        if self.groups_header and not self.user_header:
            raise ValueError("groups_header needs user_header")
        if self.admin_groups and not self.groups_header:
            raise ValueError("admin_groups needs groups_header")
        if self.tls_key and not self.tls_certificate:
            raise ValueError("tls_key needs tls_certificate")
        self._check_secrets()

    def _check_secrets(self) -> None:
        for key in ("token", "read_token", "ingest_token", "proxy_secret"):
            if (secret := getattr(self, key)) and not secret.reveal().isascii():
                raise ValueError(f"{key} must be ASCII, since it travels in an HTTP header")
        tokens = [token for token in (self.token, self.read_token, self.ingest_token) if token]
        if len(set(tokens)) < len(tokens):
            raise ValueError("token, read_token and ingest_token must differ, since each allows something else")
