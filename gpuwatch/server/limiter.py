"""The ASGI app between uvicorn and Flask. It keeps slow, huge or numerous requests from using up Flask's threads."""

import asyncio
import io
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from a2wsgi.wsgi import build_environ
from flask import Flask
from werkzeug.exceptions import BadRequest, HTTPException, RequestEntityTooLarge, RequestTimeout, TooManyRequests
from werkzeug.test import run_wsgi_app
from werkzeug.wrappers import Request

from gpuwatch.model.batch import INGEST_PATH, MAX_BATCH_BYTES
from gpuwatch.server.app import check_headers, error_response
from gpuwatch.server.auth import Guard
from gpuwatch.server.pages import sub_path
from gpuwatch.server.routing import DEFAULT_MAX_BODY_BYTES, Access

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Environ = dict[str, Any]

# The key, in a request's ASGI state, of a function to call once the request has shown the ingest token.
ON_INGEST_TOKEN = "on_ingest_token"

_BODY_TIMEOUT_SECONDS = 30
_MAX_BODY_BYTES = MAX_BATCH_BYTES  # no route takes more than an agent's batch
# The bodies held in memory, by the access that their routes need. Each has its own limit, so that no caller can use up
# what a more trusted one needs.
_MAX_BUFFERED_BYTES: dict[Access, int] = {
    "public": 4 << 20,
    "read": 32 << 20,
    "write": 4 << 20,
    "admin": 4 << 20,
    "ingest": 64 << 20,
}
_MAX_REQUESTS_PER_POOL = 256  # running and queued
# This is well within an agent's timeout. With a longer queue, the hub would work on batches that agents gave up on.
_MAX_QUEUE_SECONDS = 8
_PROBE_PATHS = ("/metrics", "/healthz", "/readyz")


class _Overloaded(TooManyRequests):
    def __init__(self) -> None:
        super().__init__("The server is overloaded. Try again shortly.", retry_after=5)


class _WorkerPool:
    """Threads for one class of request, with a queue that is bounded in length and in time."""

    def __init__(self, app: Flask, threads: int) -> None:
        self._app = app
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix="WSGI")
        self._free_threads = asyncio.Semaphore(threads)
        self._requests = 0

    async def run(self, environ: Environ) -> list[Message]:
        if self._requests >= _MAX_REQUESTS_PER_POOL:
            raise _Overloaded
        self._requests += 1
        try:
            await self._wait_for_thread()
            try:
                return await asyncio.wrap_future(self._executor.submit(_call_wsgi, self._app, environ))
            finally:
                self._free_threads.release()
        finally:
            self._requests -= 1

    async def _wait_for_thread(self) -> None:
        try:
            async with asyncio.timeout(_MAX_QUEUE_SECONDS):
                await self._free_threads.acquire()
        except TimeoutError:
            raise _Overloaded from None


class RequestLimiter:
    """A request holds a thread only from when all of it has arrived until its response is ready to be sent.

    No body is read before its headers are authorized. Agents' pushes share neither memory nor threads with the rest.
    """

    def __init__(self, app: Flask, guard: Guard, on_ingest_overload: Callable[[str], None]) -> None:
        """`on_ingest_overload` is given the address of an agent whose push is refused for lack of room."""
        self._app, self._guard, self._on_ingest_overload = app, guard, on_ingest_overload
        # Probes and batches have pools of their own, so that neither waits behind a slow chart.
        self._probe_pool = _WorkerPool(app, threads=2)
        self._ingest_pool = _WorkerPool(app, threads=1)
        self._default_pool = _WorkerPool(app, threads=6)
        self._buffered_bytes: Counter[Access] = Counter()

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        # A reverse proxy may pass the sub-path on or strip it.
        prefix = sub_path(self._guard.settings)
        if prefix and (scope["path"] + "/").startswith(prefix + "/"):
            scope["path"] = scope["path"].removeprefix(prefix) or "/"
        access: Access = "public"
        body = bytearray()
        try:
            if not scope["query_string"].isascii():
                raise BadRequest("The query must be percent-encoded.")
            headers = dict(scope["headers"])
            declared_size = int(headers.get(b"content-length", 0))
            if declared_size or b"transfer-encoding" in headers or scope["path"] == INGEST_PATH:
                access = self._authorize(scope, declared_size)
                await self._read_body(scope, receive, access, body)
            messages = await self._pool_for(scope["path"], access).run(_environ(scope, len(body), bytes(body)))
        except HTTPException as error:
            if isinstance(error, _Overloaded) and access == "ingest":
                self._on_ingest_overload(self._guard.client_address(Request(_environ(scope, 0))))
            messages = _call_wsgi(error_response(error), {"REQUEST_METHOD": scope["method"]})
        finally:
            self._buffered_bytes[access] -= len(body)
            body.clear()
        for message in messages:
            await send(message)

    def _pool_for(self, path: str, access: Access) -> _WorkerPool:
        if access == "ingest":
            return self._ingest_pool
        return self._probe_pool if path in _PROBE_PATHS else self._default_pool

    def _authorize(self, scope: Any, size: int) -> Access:
        """Returns the access that the route needs, or raises the error with which the app would refuse the request."""
        _refuse_oversized(size)
        access = check_headers(self._app, _environ(scope, size))
        if access == "ingest":
            scope["state"][ON_INGEST_TOKEN]()
        return access

    async def _read_body(self, scope: Any, receive: Receive, access: Access, body: bytearray) -> None:
        has_more = True
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
                while has_more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise BadRequest("The request was cut off.")
                    chunk, has_more = message.get("body", b""), message.get("more_body", False)
                    body += chunk
                    self._buffered_bytes[access] += len(chunk)
                    # A chunked body declares no size, so the route's limit is checked as it grows.
                    _refuse_oversized(len(body))
                    if len(body) - len(chunk) <= DEFAULT_MAX_BODY_BYTES < len(body):
                        self._authorize(scope, len(body))
                    # A small body that has arrived whole is always taken, since the pool's queue bounds those.
                    is_small_and_whole = not has_more and len(body) <= DEFAULT_MAX_BODY_BYTES
                    if self._buffered_bytes[access] > _MAX_BUFFERED_BYTES[access] and not is_small_and_whole:
                        raise _Overloaded
        except TimeoutError:
            raise RequestTimeout(f"The body did not arrive within {_BODY_TIMEOUT_SECONDS} s.") from None


def _refuse_oversized(size: int) -> None:
    if size > _MAX_BODY_BYTES:
        raise RequestEntityTooLarge(f"The body is too large: no route takes over {_MAX_BODY_BYTES >> 20} MiB.")


def _environ(scope: Any, content_length: int, body: bytes = b"") -> Environ:
    # Names with an underscore are dropped: WSGI reads X_Forwarded_User as X-Forwarded-User, and a proxy strips only
    # the latter. The framing headers are replaced, since a chunked body is one piece by now.
    framing = (b"content-length", b"transfer-encoding")
    headers = [(name, value) for name, value in scope["headers"] if name not in framing and b"_" not in name]
    headers.append((b"content-length", b"%d" % content_length))
    stream: Any = io.BytesIO(body)
    return dict(build_environ(scope | {"headers": headers}, stream))


def _call_wsgi(app: Any, environ: Environ) -> list[Message]:
    """Returns the whole response as ASGI messages, so that a client that reads slowly holds no thread."""
    chunks, status, headers = run_wsgi_app(app, environ, buffered=True)
    fields = [(name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in headers]
    return [
        {"type": "http.response.start", "status": int(status[:3]), "headers": fields},
        {"type": "http.response.body", "body": b"".join(chunks)},
    ]
