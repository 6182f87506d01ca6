"""How commands talk to an agent or a hub. It uses http.client, which loads in a fraction of urllib3's time."""

import contextlib
import http.client
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any, Protocol, TypeVar
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from gpuwatch.cli.options import config_option, data_dir_option, url_option
from gpuwatch.config.daemon import check_url, join_address, split_address
from gpuwatch.config.load import load_settings
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import UNREADABLE, Secret
from gpuwatch.daemon.discovery import TOKEN_FILE, read_token, running_daemons
from gpuwatch.daemon.trust import hub_tls
from gpuwatch.decode_errors import describe_error
from gpuwatch.errors import UserError, reason_of, user_input


class _Paged(Protocol):
    @property
    def next(self) -> str | None: ...


Answer = TypeVar("Answer")
Page = TypeVar("Page", bound=_Paged)
_Read = Callable[[int | None], bytes]  # takes the most bytes to return, or None for all

_TIMEOUT_SECONDS = 30
PAGE_SIZE = 1000
_CHUNK_BYTES = 1 << 16
_MEDIA_TYPES = ("application/json", "text/csv")  # anything else is a proxy's page, or another program's
_PLAIN_TEXT_PATHS = ("/healthz",)  # the image's health check asks for this

AGENT_FIRST = ("agent", "hub")
HUB_FIRST = ("hub", "agent")  # for silences and notifications, since a hub notifies on behalf of its agents


class Unreachable(UserError):
    """No agent or hub answers."""


class Refused(UserError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _ErrorAnswer(msgspec.Struct):
    error: str


class Client:
    def __init__(
        self, urls: list[str], tokens: Iterable[Secret | None], ca_file: str | None = None, verify: bool = True
    ) -> None:
        """The client keeps the first of `urls` that answers, and the first of `tokens` that is accepted there."""
        self._urls, self._ca_file, self._verify = urls, ca_file, verify
        self.timeout: float = _TIMEOUT_SECONDS
        self._tokens = list(dict.fromkeys(filter(None, tokens)))

    @property
    def url(self) -> str:
        return self._urls[0]

    def get(self, path: str, **query: object) -> bytes:
        return self._request("GET", path, _query_string(query))

    def get_as(self, path: str, kind: type[Answer], /, **query: object) -> Answer:
        return self.decode(self.get(path, **query), kind)

    def get_pages(self, path: str, kind: type[Page], /, **query: object) -> list[Page]:
        pages = [self.get_as(path, kind, limit=PAGE_SIZE, **query)]
        while pages[-1].next:
            pages.append(self.get_as(path, kind, limit=PAGE_SIZE, cursor=pages[-1].next, **query))
        return pages

    def download(self, path: str, write: Callable[[bytes], object], /, **query: object) -> None:
        """As `get`, for an answer that may be too large to hold."""
        with self._open("GET", path, _query_string(query)) as read:
            while chunk := read(_CHUNK_BYTES):
                write(chunk)

    def post(self, path: str, body: object) -> bytes:
        return self._request("POST", path, body=msgspec.json.encode(body))

    def delete(self, path: str, **query: object) -> bytes:
        return self._request("DELETE", path, _query_string(query))

    def decode(self, answer: bytes, kind: type[Answer]) -> Answer:
        try:
            return msgspec.json.decode(answer, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self._not_gpuwatch(describe_error(error, kind, "its answer")) from None

    def fields(self, answer: bytes, *required: str) -> dict[str, Any]:
        """All of an answer's fields. Those that are `required` tell it from another program's JSON."""
        fields = self.decode(answer, dict[str, Any])
        if missing := [name for name in required if name not in fields]:
            raise self._not_gpuwatch(f"{missing[0]} is missing")
        return fields

    def _not_gpuwatch(self, cause: str) -> Refused:
        return Refused(f"what answers at {self.url} is not gpuwatch, or is a release that differs: {cause}", 200)

    def _request(self, method: str, path: str, query: str = "", body: bytes | None = None) -> bytes:
        with self._open(method, path, query, body) as read:
            return read(None)

    @contextlib.contextmanager
    def _open(self, method: str, path: str, query: str, body: bytes | None = None) -> Iterator[_Read]:
        """Yields the function that reads a successful answer."""
        with contextlib.ExitStack() as connections:
            response = self._answer(connections, method, path, query, body)

            def read(size: int | None) -> bytes:
                try:
                    chunk = response.read(size)
                    if not chunk and response.length:
                        raise http.client.IncompleteRead(b"", response.length)
                except (OSError, http.client.HTTPException) as error:
                    raise Unreachable(f"the answer from {self.url} was cut short ({_cause(self.url, error)})") from None
                return chunk

            yield read

    def _answer(
        self, connections: contextlib.ExitStack, method: str, path: str, query: str, body: bytes | None
    ) -> http.client.HTTPResponse:
        target = quote(path, safe="/%", errors="replace") + (f"?{query}" if query else "")
        causes = []
        for url in self._urls:
            try:
                response = self._exchange(connections, url, method, target, body)
                is_ours = response.headers.get_content_type() in _MEDIA_TYPES or path in _PLAIN_TEXT_PATHS
                is_success = response.status == 200 and is_ours
                refusal = b"" if is_success else response.read()
            except ssl.SSLCertVerificationError as error:
                is_misnamed = "mismatch" in error.verify_message
                advice = "use a name that is on it" if is_misnamed else "for a private CA, set GPUWATCH_AGENT_HUB_CA"
                cause = error.verify_message.rstrip(".")
                raise Unreachable(f"the certificate of {url} is not trusted ({cause}); {advice}") from None
            except (OSError, http.client.HTTPException, UnicodeError) as error:
                causes.append(f"{url} ({_cause(url, error)})")
                continue
            self._urls = [url]
            if response.status == 401 and len(self._tokens) > 1:  # a `token` file is stale once the config sets a token
                del self._tokens[0]
                return self._answer(connections, method, path, query, body)
            if is_success:
                return response
            raise Refused(_refusal(url, response.status, refusal), response.status)
        raise Unreachable(f"no agent or hub answers at {' or '.join(causes)}; start one, or pass --url")

    def _exchange(
        self, connections: contextlib.ExitStack, url: str, method: str, target: str, body: bytes | None
    ) -> http.client.HTTPResponse:
        parts = urlsplit(url)
        host = parts.hostname or ""
        connection = http.client.HTTPConnection(host, parts.port or 80, self.timeout)
        if parts.scheme == "https":
            connection = http.client.HTTPSConnection(host, parts.port or 443, timeout=self.timeout, context=self._tls())
        headers = {"Content-Type": "application/json", "X-Requested-With": "gpuwatch"}
        if self._tokens:
            headers["Authorization"] = f"Bearer {self._tokens[0].reveal()}"
        connections.callback(connection.close)
        connection.request(method, parts.path.rstrip("/") + target, body, headers)
        return connections.enter_context(connection.getresponse())

    def _tls(self) -> ssl.SSLContext:
        context = hub_tls(self._ca_file)
        if self._ca_file:  # --url may name a daemon other than that hub
            context.load_default_certs()
        if not self._verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context


def _query_string(query: dict[str, object]) -> str:
    given = {name: str(v).lower() if isinstance(v, bool) else v for name, v in query.items() if v is not None}
    return urlencode(given, doseq=True, errors="replace")


def _refusal(url: str, status: int, answer: bytes) -> str:
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return msgspec.json.decode(answer, type=_ErrorAnswer).error
    advice = "check the address, and whether a proxy there wants a login"
    if status in (502, 503, 504):
        advice = "if that is a proxy, the daemon behind it may be down"
    return f"{url} answered {status}, and not as gpuwatch does; {advice}"


def _cause(url: str, error: Exception) -> str:
    if isinstance(error, ConnectionResetError) and url.startswith("http:"):
        return "it hung up; if it uses TLS, write https://"
    return reason_of(error)


def connect(
    url: str | None, data_dir: str | None = None, config: Path | None = None, *, roles: Sequence[str] = AGENT_FIRST
) -> Client:
    """Without a URL, tries this user's running daemon, then the configured addresses, in the order of `roles`."""
    settings = load_settings(config, {"server.data_dir": data_dir}, need_secrets=False)
    if url:
        url = url if "://" in url else f"http://{url}"
        with user_input():
            check_url("--url", url)
    folders = [Path(settings.server.data_dir).expanduser()] if settings.server.data_dir else []
    running = [d for d in running_daemons(folders) if (d.serves(url) if url else d.role in roles)]
    if data_dir:
        running = [daemon for daemon in running if daemon.data_dir in folders]
    running.sort(key=lambda daemon: (daemon.data_dir not in folders, daemon.role != roles[0]))
    write, read = (_usable(token) for token in (settings.server.token, settings.server.read_token))
    if running:
        daemon = running[0]
        # The daemon's lock on its address file proves that the port is its own, so the certificate is not checked.
        own = daemon.local_token or read_token(daemon.data_dir / TOKEN_FILE)
        return Client([daemon.url], [write, own, read], verify=False)
    if data_dir and not url:  # a daemon on the default ports would not be the one that was asked for
        raise Unreachable(f"no running agent or hub is found in {data_dir}; start one, or pass --url")
    generated = read_token(Path(data_dir) / TOKEN_FILE) if data_dir else None
    return Client([url] if url else _likely_urls(settings, roles), [write, generated, read], settings.agent.hub_ca)


NewClient = Callable[[], Client]


def client_options(roles: Sequence[str]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command --url, --data-dir and --config. It is passed `new_client`, which connects as they say."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @url_option
        @data_dir_option
        @config_option
        @wraps(command)
        def with_client(url: str | None, data_dir: str | None, config: Path | None, **options: object) -> None:
            command(new_client=partial(connect, url, data_dir, config, roles=roles), **options)

        return with_client

    return decorate


def answer_within(seconds: float, ask: Callable[[], Answer]) -> Answer | None:
    """Returns None if `ask` takes longer. Its thread is then left behind, and does not delay the exit."""
    answers: list[Answer] = []
    asking = threading.Thread(target=lambda: answers.append(ask()), daemon=True)
    asking.start()
    asking.join(seconds)
    return answers[0] if answers else None


def _usable(token: Secret | None) -> Secret | None:
    return None if token is None or token.reveal().startswith(UNREADABLE) else token


def _likely_urls(settings: Settings, roles: Sequence[str]) -> list[str]:
    """The local hub's port is tried last: on most nodes it is free, so any user could listen there for tokens."""
    scheme = "https" if settings.server.tls_certificate else "http"

    def local(address: str) -> str:
        host, port = split_address(address)
        return f"{scheme}://{join_address('localhost' if host in ('0.0.0.0', '::') else host, port)}"

    agent = [local(settings.agent.listen)] if "agent" in roles else []
    if roles[0] == "hub" and settings.agent.hub:
        return [settings.agent.hub, *agent]
    return list(dict.fromkeys([*agent, *([local(settings.hub.listen)] if "hub" in roles else [])]))
