"""Authenticates requests by a bearer token, the login cookie, or a trusted proxy's header."""

import hmac
import ipaddress
import math
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from functools import cache, lru_cache
from urllib.parse import urlsplit

from itsdangerous import BadSignature, TimestampSigner
from werkzeug.exceptions import Forbidden, TooManyRequests, Unauthorized
from werkzeug.wrappers import Request

from gpuwatch.config.daemon import ServerSettings
from gpuwatch.config.values import Secret
from gpuwatch.server.logouts import SESSION_SECONDS, Logouts
from gpuwatch.server.routing import Access, Caller

_MAX_FAILURES_PER_WINDOW = 10
_FAILURE_WINDOW_SECONDS = 60
_MAX_CLIENTS_TRACKED = 10_000
# A token this long cannot be guessed, so it is accepted even from an address that is locked out.
# Otherwise any user of a shared node could lock the admin and Prometheus out of loopback.
_MIN_STRONG_TOKEN_CHARS = 20

ADMIN, READER, AGENT = Caller(can_read=True, is_admin=True), Caller(can_read=True), Caller(can_ingest=True)


class Guard:
    def __init__(
        self,
        settings: ServerSettings,
        token: Secret,
        ingest_token: Secret | None = None,
        *,
        local_token: Secret | None = None,
        readers_may_write: bool = False,
        logouts: Logouts | None = None,
    ) -> None:
        """`token` and `ingest_token` are the configured ones, or else those that the daemon made.

        `local_token` is the one that commands find in the data folder.
        `readers_may_write` is for a demo or a replay, which keeps and sends nothing.
        """
        self._local_token, self._readers_may_write = local_token, readers_may_write
        self._logouts = logouts or Logouts()
        self._failures: dict[str, tuple[float, int]] = {}  # by address: the window's start, and the wrong tokens in it
        self._authenticated: dict[tuple[str, object], Caller] = {}  # connections whose latest token was right
        self._lock = threading.Lock()
        self.reconfigure(settings, token, ingest_token)

    def reconfigure(self, settings: ServerSettings, token: Secret, ingest_token: Secret | None = None) -> None:
        self.settings = settings
        granted = [(token, ADMIN), (settings.read_token, READER), (ingest_token, AGENT), (self._local_token, ADMIN)]
        self._tokens = [(secret.reveal().encode(), caller) for secret, caller in granted if secret]
        self._proxies = [ipaddress.ip_network(proxy, strict=False) for proxy in settings.trusted_proxies]

    @property
    def open_to_readers(self) -> bool:
        return not (self.settings.token or self.settings.read_token)

    def admit(self, request: Request, access: Access) -> Caller:
        """Returns the caller, or raises an HTTP error that says what is missing."""
        caller = self.identify(request)
        by_token = _bearer_token(request) is not None
        if not caller.may(access):
            raise self._refusal(request, caller, access)
        if access in ("write", "admin") and not by_token:
            refuse_forgery(request)
        return caller

    def identify(self, request: Request) -> Caller:
        user = self._named_user(request)
        if (token := _bearer_token(request)) is not None:
            return self.check_token(request, token)._replace(user=user)
        caller = self._from_cookie(request) or Caller(can_read=self.open_to_readers and self._is_own_host(request))
        if self._readers_may_write and caller.can_read:
            caller = ADMIN
        if user:
            return Caller(user=user, can_read=True, is_admin=caller.is_admin or self._is_named_admin(request, user))
        return caller

    def check_token(self, request: Request, token: str) -> Caller:
        """Returns the token's holder. Wrong tokens are counted by address, and too many lock that address out."""
        offered = token.strip().encode(errors="replace")
        matches = [caller for known, caller in self._tokens if hmac.compare_digest(known, offered)]
        holder = matches[0] if matches else None
        if holder and len(offered) >= _MIN_STRONG_TOKEN_CHARS:
            return holder
        client, now = self.client_address(request), time.monotonic()
        connection = client, request.environ.get("REMOTE_PORT")
        with self._lock:
            # A connection that repeats its valid token is exempt, so that guesses from the same address do not cut off
            # an agent or a scraper. Any other token ends the exemption.
            previous_holder = self._authenticated.pop(connection, None)
            if holder and holder == previous_holder:
                return self._remember(connection, holder)
            since, count = self._failures.get(client, (now, 0))
            if now - since > _FAILURE_WINDOW_SECONDS:
                since, count = now, 0
            if count >= _MAX_FAILURES_PER_WINDOW:
                wait = math.ceil(since + _FAILURE_WINDOW_SECONDS - now) or 1
                raise TooManyRequests(f"Too many wrong tokens. Try again in {wait} s.", retry_after=wait)
            if holder:
                return self._remember(connection, holder)
            self._failures[client] = since, count + 1
            if len(self._failures) > _MAX_CLIENTS_TRACKED:
                del self._failures[next(iter(self._failures))]
        raise Unauthorized("That token is not valid here.")

    def cookie_for(self, caller: Caller) -> str:
        """The cookie is signed with the token itself, so it survives a restart and expires when the token changes."""
        key = next(token for token, granted in self._tokens if granted == caller)
        return _signer(key).sign(secrets.token_hex(8)).decode()

    def is_logged_in(self, request: Request) -> bool:
        return self._from_cookie(request) is not None

    def log_out(self, request: Request) -> None:
        for _, signed_text, issued_at in self._valid_cookies(request):
            self._logouts.add(signed_text, issued_at)

    def client_address(self, request: Request) -> str:
        """The last address in X-Forwarded-For that is not a trusted proxy. The client can forge earlier ones."""
        address = request.remote_addr or ""
        if self.is_from_proxy(request):
            for hop in reversed(request.headers.get("X-Forwarded-For", "").split(",")):
                address = hop.strip() or address
                if not self._is_proxy(address):
                    break
        return address

    def is_from_proxy(self, request: Request) -> bool:
        if not self._proxies or not self._is_proxy(request.remote_addr or ""):
            return False
        secret = self.settings.proxy_secret
        offered = request.headers.get("X-Gpuwatch-Proxy-Secret", "").encode(errors="replace")
        return secret is None or hmac.compare_digest(secret.reveal().encode(), offered)

    def _remember(self, connection: tuple[str, object], caller: Caller) -> Caller:
        self._authenticated[connection] = caller
        if len(self._authenticated) > _MAX_CLIENTS_TRACKED:
            del self._authenticated[next(iter(self._authenticated))]
        return caller

    def _is_proxy(self, address: str) -> bool:
        return _is_address(address) and any(ipaddress.ip_address(address) in proxy for proxy in self._proxies)

    def _named_user(self, request: Request) -> str | None:
        if not self.settings.user_header or not self.is_from_proxy(request):
            return None
        return _header_text(request, self.settings.user_header).strip() or None

    def _is_named_admin(self, request: Request, user: str) -> bool:
        """Call it only for a user whom a trusted proxy named, since anyone else can claim any group."""
        header = self.settings.groups_header
        groups = {group.strip() for group in _header_text(request, header).split(",")} - {""} if header else set()
        return user in self.settings.admins or not groups.isdisjoint(self.settings.admin_groups)

    def _from_cookie(self, request: Request) -> Caller | None:
        return next((caller for caller, _, _ in self._valid_cookies(request)), None)

    def _valid_cookies(self, request: Request) -> Iterator[tuple[Caller, str, float]]:
        """Yields each one's caller, signed text and time of issue. Cookies of one name may differ in their paths."""
        for cookie in request.cookies.getlist(cookie_name(request)):
            for token, caller in self._tokens:
                try:
                    _, issued = _signer(token).unsign(cookie, max_age=SESSION_SECONDS, return_timestamp=True)
                except BadSignature:
                    continue
                # The signature is left out, because base64 can spell one signature in several ways.
                signed_text = cookie.rpartition(".")[0]
                if caller.can_read and not self._logouts.has(signed_text, issued.timestamp()):
                    yield caller, signed_text, issued.timestamp()

    def _is_own_host(self, request: Request) -> bool:
        """DNS rebinding points someone else's public name at us, so anonymous readers must use one of ours."""
        host = request.headers.get("Host", "").lower()
        name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).rstrip(".")
        if "." not in name or name.endswith(".localhost") or _is_address(name):
            return True
        own = [socket.gethostname(), urlsplit(self.settings.external_url or "").hostname, *self.settings.allowed_hosts]
        if name in {known.lower().rstrip(".") for known in own if known}:
            return True
        return name.startswith(f"{socket.gethostname().lower()}.") and name == _full_host_name()

    def _refusal(self, request: Request, caller: Caller, access: Access) -> Unauthorized | Forbidden:
        needed = {"read": "a read token", "ingest": "the ingest token (GPUWATCH_INGEST_TOKEN)"}.get(
            access, "the write token: GPUWATCH_TOKEN, or the file `token` in the daemon's data folder"
        )
        if _bearer_token(request) is not None or caller.user or self._from_cookie(request):
            return Forbidden(f"This needs {needed}.")
        if access == "read" and self.open_to_readers:
            return Forbidden("This host name is not known here. Add it to server.allowed_hosts, or use a token.")
        return Unauthorized(f"This needs {needed}.")


def refuse_forgery(request: Request) -> None:
    """Blocks cross-site request forgery: another site can make a browser send cookies, but not a custom header."""
    same_site = request.headers.get("Sec-Fetch-Site", "same-origin") in ("same-origin", "none")
    if request.headers.get("X-Requested-With") != "gpuwatch" or not same_site:
        raise Forbidden("Without a bearer token, a change needs the header X-Requested-With: gpuwatch.")


def cookie_name(request: Request) -> str:
    """The name holds the port, since browsers share cookies between ports and an agent and a hub may share a host."""
    return f"gpuwatch_{request.environ['SERVER_PORT']}"


def _header_text(request: Request, name: str) -> str:
    """WSGI hands headers over as Latin-1."""
    return request.headers.get(name, "").encode("latin-1").decode(errors="replace")


def _bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else None


def _signer(token: bytes) -> TimestampSigner:
    return TimestampSigner(token, salt="gpuwatch-session", key_derivation="hmac", digest_method="sha256")


@cache
def _full_host_name() -> str:
    """The name is looked up on first use, since DNS may be slow."""
    return socket.getfqdn().lower()


@lru_cache(maxsize=4096)
def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
