"""The ASGI app between uvicorn and Flask. It keeps slow, huge or numerous requests from using up Flask's threads."""

import asyncio
import io
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

from a2wsgi.wsgi import build_environ
from flask import Flask
from werkzeug.exceptions import BadRequest, HTTPException, RequestEntityTooLarge, RequestTimeout
from werkzeug.test import run_wsgi_app
from werkzeug.wrappers import Request
from werkzeug.wsgi import ClosingIterator

from gpuwatch.model.batch import INGEST_PATH, MAX_BATCH_BYTES
from gpuwatch.server.app import check_headers, error_response
from gpuwatch.server.auth import Guard
from gpuwatch.server.overloaded import Overloaded
from gpuwatch.server.pages import sub_path
from gpuwatch.server.pushes import PushHandler, PushQueue
from gpuwatch.server.routing import DEFAULT_MAX_BODY_BYTES, Access

AsgiMessage = dict[str, Any]
Receive = Callable[[], Awaitable[AsgiMessage]]
Send = Callable[[AsgiMessage], Awaitable[None]]
Environ = dict[str, Any]

# The key, in a request's ASGI state, of a function to call once the request has shown the ingest token.
ON_INGEST_TOKEN = "on_ingest_token"
# Likewise, of a function to call when a client has taken another part of a streamed response.
ON_PROGRESS = "on_progress"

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
_MAX_QUEUE_SECONDS = 8  # Prometheus gives up on a scrape after 10 s
_PROBE_PATHS = ("/metrics", "/healthz", "/readyz")
# A year's report takes seconds, and a browser waits 20 s for it. Commands wait longer.
_MAX_HISTORY_QUEUE_SECONDS = 25
_REPORT_PATH = "/api/v1/usage"
_HISTORY_PREFIXES = (
    "/api/v1/history/",
    "/api/v1/usage/",
    "/api/v1/search",
    "/api/v1/ended-jobs",
    "/api/v1/postmortems",
)


class _Response(NamedTuple):
    start: AsgiMessage
    body: bytes
    stream: Iterator[bytes] | None = None  # in place of a body whose length is not known beforehand


class _WorkerPool:
    """Threads for one class of request, with a queue that is bounded in length and in time."""

    def __init__(self, app: Flask, threads: int, max_queue_seconds: float) -> None:
        self._app, self._max_queue_seconds = app, max_queue_seconds
        self._executor = ThreadPoolExecutor(threads, thread_name_prefix="WSGI")
        self._free_threads = asyncio.Semaphore(threads)
        self._requests = 0

    async def run(self, environ: Environ) -> _Response:
        if self._requests >= _MAX_REQUESTS_PER_POOL:
            raise Overloaded
        self._requests += 1
        try:
            await self._wait_for_thread()
            try:
                return await asyncio.wrap_future(self._executor.submit(_call_wsgi, self._app, environ))
            finally:
                self._free_threads.release()
        finally:
            self._requests -= 1

    async def next_chunk(self, stream: Iterator[bytes]) -> bytes | None:
        """A response that has begun cannot be refused, so this waits for as long as it must."""
        async with self._free_threads:
            return await asyncio.wrap_future(self._executor.submit(next, stream, None))

    async def _wait_for_thread(self) -> None:
        try:
            async with asyncio.timeout(self._max_queue_seconds):
                await self._free_threads.acquire()
        except TimeoutError:
            raise Overloaded from None


class RequestLimiter:
    """A request holds a thread only from when all of it has arrived until its response is ready to be sent.

    No body is read before its headers are authorized. Agents' pushes share neither memory nor threads with the rest.
    """

    def __init__(
        self, app: Flask, guard: Guard, on_push: PushHandler | None, on_ingest_overload: Callable[[str], None]
    ) -> None:
        """Only a hub has `on_push`. `on_ingest_overload` gets the address of a push refused for lack of room."""
        self._app, self._guard, self._on_ingest_overload = app, guard, on_ingest_overload
        self._pushes = PushQueue(on_push) if on_push else None
        # Probes have a pool of their own, so that none waits behind a slow chart.
        self._probe_pool = _WorkerPool(app, 2, _MAX_QUEUE_SECONDS)
        self._default_pool = _WorkerPool(app, 6, _MAX_QUEUE_SECONDS)
        # So have reports and charts, so that the live pages answer however many of those are asked for. Their threads
        # are few, because each one that computes takes its share of the interpreter from all the others.
        self._report_pool = _WorkerPool(app, 3, _MAX_HISTORY_QUEUE_SECONDS)
        self._history_pool = _WorkerPool(app, 3, _MAX_HISTORY_QUEUE_SECONDS)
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
            if self._pushes and (scope["method"], scope["path"]) == ("POST", INGEST_PATH):
                address, access = self._authorize_push(scope, declared_size), "ingest"
                response = await self._push(scope, receive, self._pushes, address, body)
            else:
                if declared_size or b"transfer-encoding" in headers:
                    access = self._authorize(scope, declared_size)
                    await self._read_body(scope, receive, access, body)
                response = await self._pool_for(scope["path"]).run(_environ(scope, len(body), bytes(body)))
        except HTTPException as error:
            response = _call_wsgi(error_response(error), {"REQUEST_METHOD": scope["method"]})
        finally:
            self._buffered_bytes[access] -= len(body)
            body.clear()
        await send(response.start)
        if response.stream:
            await self._send_stream(scope, receive, send, response.stream)
        await send({"type": "http.response.body", "body": response.body})

    async def _send_stream(self, scope: Any, receive: Receive, send: Send, stream: Iterator[bytes]) -> None:
        """An error here closes the connection before the last chunk, so the client knows that its file is cut short."""

        async def until_disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                await asyncio.sleep(0)

        disconnected = asyncio.create_task(until_disconnected())
        try:
            while not disconnected.done() and (chunk := await self._report_pool.next_chunk(stream)) is not None:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                scope["state"][ON_PROGRESS]()
        finally:
            disconnected.cancel()

    def _pool_for(self, path: str) -> _WorkerPool:
        if path == _REPORT_PATH:
            return self._report_pool
        if path.startswith(_HISTORY_PREFIXES):
            return self._history_pool
        return self._probe_pool if path in _PROBE_PATHS else self._default_pool

    def _authorize_push(self, scope: Any, size: int) -> str:
        """Returns the agent's address."""
        _refuse_oversized(size)
        request = Request(_environ(scope, size), populate_request=False)
        self._guard.admit(request, "ingest")
        scope["state"][ON_INGEST_TOKEN]()
        return self._guard.client_address(request)

    async def _push(self, scope: Any, receive: Receive, queue: PushQueue, address: str, body: bytearray) -> _Response:
        try:
            await self._read_body(scope, receive, "ingest", body)
            receipt = await queue.submit(bytes(body), address)
        except Exception as error:
            if isinstance(error, Overloaded):
                self._on_ingest_overload(address)
            with self._app.request_context(_environ(scope, 0)):
                return _call_wsgi(error_response(error), {"REQUEST_METHOD": "POST"})
        fields = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(receipt))]
        return _Response({"type": "http.response.start", "status": 200, "headers": fields}, receipt)

    def _authorize(self, scope: Any, size: int) -> Access:
        """Returns the access that the route needs, or raises the error with which the app would refuse the request."""
        _refuse_oversized(size)
        return check_headers(self._app, _environ(scope, size))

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
                        raise Overloaded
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


def _call_wsgi(app: Any, environ: Environ) -> _Response:
    """Returns the response without sending it, so that a client that reads slowly holds no thread."""
    chunks, status, headers = run_wsgi_app(app, environ)
    fields = [(name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in headers]
    start = {"type": "http.response.start", "status": int(status[:3]), "headers": fields}
    if status.startswith("200") and "Content-Length" not in headers:
        return _Response(start, b"", iter(chunks))
    with closing(ClosingIterator(chunks)):
        return _Response(start, b"".join(chunks))
