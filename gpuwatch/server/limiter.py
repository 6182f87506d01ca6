"""Stands between the sockets and Flask's few threads, so that slow, huge or numerous requests cannot use them up."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from a2wsgi import WSGIMiddleware
from a2wsgi.wsgi import build_environ
from flask import Flask
from werkzeug.exceptions import HTTPException
from werkzeug.wrappers import Request

from gpuwatch.model.batch import INGEST_PATH, MAX_BATCH_BYTES
from gpuwatch.server.app import SECURITY_HEADERS
from gpuwatch.server.auth import Guard
from gpuwatch.server.metrics.exposition import CONTENT_TYPE, Exposition
from gpuwatch.server.pages import sub_path
from gpuwatch.server.routing import SMALL_BODY

Message = Any
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_BODY_SECONDS = 30
_LARGEST_BODY = MAX_BATCH_BYTES
_MAX_BUFFERED_BYTES = 16 * _LARGEST_BODY
_RETRY_AFTER_SECONDS = 5
# Well within an agent's timeout. Otherwise a backlog keeps the hub busy with batches whose senders have given up.
_MAX_WAIT_SECONDS = 8
_OVERLOADED = "The server is overloaded. Try again shortly."
_PROBES = ("/metrics", "/healthz", "/readyz")
_METRICS_HEADERS = SECURITY_HEADERS | {
    "Content-Type": CONTENT_TYPE,
    "Cache-Control": "no-store",
    "Vary": "Accept-Encoding",
}


class _Refused(Exception):
    def __init__(self, status: int, reason: str) -> None:
        self.status, self.reason = status, reason


@dataclass
class _WorkerPool:
    """Threads of its own for one sort of request, and how many may wait for them."""

    app: Any
    threads: asyncio.Semaphore
    room: int


class RequestLimiter:
    """An ASGI app. A thread is taken only once the whole request has arrived."""

    def __init__(self, app: Flask, guard: Guard, metrics: Exposition, on_ingest_overload: Callable[[], None]) -> None:
        def pool(workers: int, room: int) -> _WorkerPool:
            wsgi: Any = app
            return _WorkerPool(WSGIMiddleware(wsgi, workers=workers), asyncio.Semaphore(workers), room)

        self._guard, self._metrics, self._on_ingest_overload = guard, metrics, on_ingest_overload
        self._pools = dict.fromkeys(_PROBES, pool(2, 256)) | {INGEST_PATH: pool(1, 256)}
        self._other = pool(6, 256)
        self._buffered = 0

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        # A proxy may pass the sub-path on or strip it.
        prefix = sub_path(self._guard.settings)
        if prefix and (scope["path"] + "/").startswith(prefix + "/"):
            scope["path"] = scope["path"].removeprefix(prefix) or "/"
        body = bytearray()
        try:
            await self._read_body(scope, receive, body)
            if not await self._send_ready_metrics(scope, send):
                await self._dispatch(scope, bytes(body), send)
        except _Refused as refusal:
            if refusal.reason == _OVERLOADED and scope["path"] == INGEST_PATH:
                self._on_ingest_overload()
            await _refuse(send, refusal)
        finally:
            self._buffered -= len(body)

    async def _read_body(self, scope: Any, receive: Receive, body: bytearray) -> None:
        if not scope["query_string"].isascii():
            raise _Refused(400, "The query must be percent-encoded.")
        declared = int(dict(scope["headers"]).get(b"content-length", 0))
        may_upload, more = False, True
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while True:
                    size = max(declared, len(body))
                    if size > _LARGEST_BODY:
                        raise _Refused(413, f"The body is too large: no route takes over {_LARGEST_BODY >> 20} MiB.")
                    if size > SMALL_BODY or scope["path"] == INGEST_PATH:
                        may_upload = may_upload or self._check_uploader(scope)
                        if self._buffered > _MAX_BUFFERED_BYTES:
                            raise _Refused(429, _OVERLOADED)
                    if not more:
                        return
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise _Refused(400, "The request was cut off.")
                    body += message.get("body", b"")
                    self._buffered += len(message.get("body", b""))
                    more = message.get("more_body", False)
        except TimeoutError:
            raise _Refused(408, f"The body did not arrive within {_BODY_SECONDS} s.") from None

    def _check_uploader(self, scope: Any) -> bool:
        """Strangers are turned away before a large body is read, and never queue with the agents."""
        try:
            self._guard.admit(_without_body(scope), "ingest" if scope["path"] == INGEST_PATH else "read")
        except HTTPException as error:
            raise _Refused(error.code or 401, str(error.description)) from None
        return True

    async def _send_ready_metrics(self, scope: Any, send: Send) -> bool:
        """The usual scrape is answered here, since the way through a thread and Flask would be most of its time."""
        if (scope["method"], scope["path"]) != ("GET", "/metrics"):
            return False
        request = _without_body(scope)
        compressed = bool(request.accept_encodings["gzip"])
        page = self._metrics.scrape_if_ready(compressed) if self._guard.is_surely_reader(request) else None
        if page is None:
            return False
        await _answer(send, 200, _METRICS_HEADERS | ({"Content-Encoding": "gzip"} if compressed else {}), page)
        return True

    async def _dispatch(self, scope: Any, body: bytes, send: Send) -> None:
        pool = self._pools.get(scope["path"], self._other)
        if pool.room <= 0:
            raise _Refused(429, _OVERLOADED)
        # WSGI cannot tell X_Forwarded_User from X-Forwarded-User, and a proxy strips only the latter.
        framing = (b"content-length", b"transfer-encoding")
        headers = [(name, value) for name, value in scope["headers"] if name not in framing and b"_" not in name]
        scope["headers"] = [*headers, (b"content-length", b"%d" % len(body))]
        answer: list[Message] = []

        async def replay_body() -> Message:
            return {"type": "http.request", "body": body}

        async def keep(message: Message) -> None:
            answer.append(message)

        pool.room -= 1
        try:
            async with _turn(pool):
                await pool.app(scope, replay_body, keep)
        finally:
            pool.room += 1
        # Sent only now, so that a client that reads slowly holds no place in the lane.
        await send(answer[0])
        await send({"type": "http.response.body", "body": b"".join(part.get("body", b"") for part in answer[1:])})


@asynccontextmanager
async def _turn(pool: _WorkerPool) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_MAX_WAIT_SECONDS):
            await pool.threads.acquire()
    except TimeoutError:
        raise _Refused(429, _OVERLOADED) from None
    try:
        yield
    finally:
        pool.threads.release()


def _without_body(scope: Any) -> Request:
    no_body: Any = None
    return Request(dict(build_environ(scope, no_body)))


async def _refuse(send: Send, refusal: _Refused) -> None:
    headers = {"Content-Type": "application/json"}
    if refusal.status == 429:
        headers["Retry-After"] = str(_RETRY_AFTER_SECONDS)
    await _answer(send, refusal.status, headers, json.dumps({"error": refusal.reason}).encode())


async def _answer(send: Send, status: int, headers: dict[str, str], body: bytes) -> None:
    fields = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    fields.append((b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": status, "headers": fields})
    await send({"type": "http.response.body", "body": body})
