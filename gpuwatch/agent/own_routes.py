"""The routes by which the node's users act for themselves. They take a proof of who is asking, and no token."""

import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct, structs
from werkzeug.exceptions import Forbidden, TooManyRequests

from gpuwatch.collect.proofs import proven_user
from gpuwatch.config.settings import Settings
from gpuwatch.model.batch import SpoolRecord
from gpuwatch.model.notice import MAX_RUN_LINE_CHARS, MAX_RUN_LINES, RequestReceipt, UserRequest
from gpuwatch.notify.manager import AlertManager
from gpuwatch.notify.notices import run_notice
from gpuwatch.server.routing import Routes

# Each request is written to disk and spooled for the hub, so a user's loop must not be able to fill either.
_MAX_REQUESTS_PER_HOUR = 120

Proof = Annotated[str, Meta(max_length=64, description="The secret of a proof file that the caller owns.")]
_NoticeLine = Annotated[str, Meta(max_length=MAX_RUN_LINE_CHARS)]


class RunEnded(Struct):
    proof: Proof
    ending: _NoticeLine
    lines: Annotated[tuple[_NoticeLine, ...], Meta(max_length=MAX_RUN_LINES)]
    failed: bool


class MailChoice(Struct):
    proof: Proof
    wanted: bool


class _HourlyLimit:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._hour = 0.0
        self._counts: Counter[str] = Counter()

    def admits(self, user: str) -> bool:
        with self._lock:
            if (hour := time.monotonic() // 3600) != self._hour:
                self._hour, self._counts = hour, Counter()
            self._counts[user] += 1
            return self._counts[user] <= _MAX_REQUESTS_PER_HOUR


def own_routes(node: str, forward: Callable[[SpoolRecord], None] | None) -> Routes:
    routes, limit = Routes(), _HourlyLimit()

    def request_of(proof: str, settings: Settings) -> UserRequest:
        if not (user := proven_user(proof, settings)):
            raise Forbidden("The agent cannot tell who you are. It must be on this node, and see the same leases.dir.")
        if not limit.admits(user):
            raise TooManyRequests(f"A user may make {_MAX_REQUESTS_PER_HOUR} such requests in an hour.")
        return UserRequest(node=node, user=user, time=time.time())

    def carry_out(request: UserRequest, alerts: AlertManager) -> RequestReceipt:
        if forward:
            forward(SpoolRecord(requests=(request,)))
        return RequestReceipt(user=request.user, receiver=alerts.take_request(request), passed_to_hub=bool(forward))

    @routes.post("/api/v1/own/notice", access="public")
    def notify_of_run(alerts: AlertManager, settings: Settings, body: RunEnded) -> RequestReceipt:
        """Agent only, for `gpuwatch run --notify`: tell the caller that their command has ended."""
        notice = run_notice(secrets.token_hex(8), node, body.ending, body.lines, body.failed)
        return carry_out(structs.replace(request_of(body.proof, settings), notice=notice), alerts)

    @routes.post("/api/v1/own/mail", access="public")
    def choose_mail(alerts: AlertManager, settings: Settings, body: MailChoice) -> RequestReceipt:
        """Agent only, for `gpuwatch notify off` and `on`: stop or resume the caller's own mail."""
        return carry_out(structs.replace(request_of(body.proof, settings), wants_mail=body.wanted), alerts)

    return routes
