"""Logging in, and what the dashboard needs to know before anything else."""

from flask import Response, after_this_request, request
from msgspec import Struct
from werkzeug.exceptions import Forbidden

from gpuwatch import __version__
from gpuwatch.model.kinds import KINDS, Kind
from gpuwatch.server.auth import Guard, cookie_name, refuse_forgery
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.logouts import SESSION_SECONDS
from gpuwatch.server.pages import base_path
from gpuwatch.server.routing import Caller, Clock, Routes
from gpuwatch.server.status import DaemonStatus, Mode, Role
from gpuwatch.text import without_credentials

routes = Routes()

# In a storm everybody opens a dashboard, just when the hub has most to do.
_MIN_POLL_SECONDS_IN_STORM = 10


class Session(Struct, kw_only=True):
    role: Role
    mode: Mode  # anything but `live` is marked on every page
    version: str
    now: float  # by the server's clock, which in a replay is the recording's
    user: str | None
    can_read: bool
    can_write: bool
    is_admin: bool
    logged_in: bool  # with a cookie, so that logging out makes sense
    not_ready: str | None  # why the data cannot be relied on
    has_readings: bool  # false on a hub to which no node is reporting
    min_poll_seconds: int  # the least time that a page should leave between its requests for the same thing
    notices: list[str]  # problems of the daemon itself
    hub: str | None  # the URL that an agent pushes to. The agent's silences do not apply there
    titles: dict[str, str]  # of the kinds of finding
    kinds: dict[str, Kind]  # with all their traits


class Login(Struct):
    token: str


def _session(status: DaemonStatus, cluster: Cluster, now: float, caller: Caller, logged_in: bool) -> Session:
    return Session(
        role=status.role,
        mode=status.mode,
        version=__version__,
        now=now,
        user=caller.user,
        can_read=caller.can_read,
        can_write=caller.may("write"),
        is_admin=caller.is_admin,
        logged_in=logged_in and caller.can_read,
        not_ready=status.not_ready() if caller.can_read else None,
        has_readings=caller.can_read and cluster.has_readings,
        min_poll_seconds=_MIN_POLL_SECONDS_IN_STORM if caller.can_read and status.alerts.is_storm else 0,
        notices=status.troubles() if caller.can_read else [],
        hub=without_credentials(status.hub)[0] if status.hub and caller.can_read else None,
        titles={name: kind.title for name, kind in KINDS.items()},
        kinds=KINDS,
    )


@routes.get("/api/v1/session", access="public")
def get_session(status: DaemonStatus, cluster: Cluster, clock: Clock, guard: Guard, caller: Caller) -> Session:
    """What this server is, and what the caller may do."""
    return _session(status, cluster, clock(), caller, guard.is_logged_in(request))


@routes.post("/api/v1/session", access="public")
def log_in(status: DaemonStatus, cluster: Cluster, clock: Clock, guard: Guard, body: Login) -> Session:
    """Trade a token for a cookie."""
    refuse_forgery(request)
    caller = guard.check_token(request, body.token)
    if not caller.can_read:
        raise Forbidden("That is the ingest token, which only lets agents push.")
    _set_cookie(guard, guard.cookie_for(caller), SESSION_SECONDS)
    return _session(status, cluster, clock(), caller, logged_in=True)


@routes.delete("/api/v1/session", access="public")
def log_out(status: DaemonStatus, cluster: Cluster, clock: Clock, guard: Guard) -> Session:
    """Log out. The cookie is then refused, even if a copy of it was kept."""
    refuse_forgery(request)
    guard.log_out(request)
    _set_cookie(guard, "", 0)
    return _session(status, cluster, clock(), Caller(), logged_in=False)


def _set_cookie(guard: Guard, value: str, max_age: int) -> None:
    forwarded = request.headers.get("X-Forwarded-Proto") if guard.is_from_proxy(request) else None
    by_https = request.is_secure or forwarded == "https" or request.headers.get("Origin", "").startswith("https:")

    @after_this_request
    def attach(response: Response) -> Response:
        # Lax rather than Strict, so that a link in Slack opens logged in.
        path = base_path(guard) + "/"
        response.set_cookie(
            cookie_name(request), value, max_age, path=path, secure=by_https, httponly=True, samesite="Lax"
        )
        if path != "/":  # a cookie from before the URL gained its sub-path
            response.delete_cookie(cookie_name(request), secure=by_https, httponly=True, samesite="Lax")
        return response
