"""The ASGI app between uvicorn and Flask. It keeps slow, huge or numerous requests from using up Flask's threads."""

import asyncio
import io
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from a2wsgi.wsgi import build_environ
from flask import Flask
from werkzeug.exceptions import BadRequest, HTTPException, RequestEntityTooLarge, RequestTimeout, TooManyRequests
from werkzeug.test import run_wsgi_app

from gpuwatch.config.settings import CurrentSettings
from gpuwatch.model.batch import INGEST_PATH, MAX_BATCH_BYTES
from gpuwatch.server.app import check_headers, error_response
from gpuwatch.server.pages import sub_path
from gpuwatch.server.routing import DEFAULT_MAX_BODY_BYTES

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Environ = dict[str, Any]

_BODY_TIMEOUT_SECONDS = 30
_MAX_BODY_BYTES = MAX_BATCH_BYTES  # no route takes more than an agent's batch
_MAX_BUFFERED_BYTES = 16 * _MAX_BODY_BYTES  # for the bodies of all requests together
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
    """A request holds a thread only from when all of it has arrived until its response is ready to be sent."""

    def __init__(self, app: Flask, settings: CurrentSettings, on_ingest_overload: Callable[[], None]) -> None:
        self._app, self._settings, self._on_ingest_overload = app, settings, on_ingest_overload
        # Probes and batches have pools of their own, so that neither waits behind a slow chart.
        self._pools = dict.fromkeys(_PROBE_PATHS, _WorkerPool(app, threads=2))
        self._pools[INGEST_PATH] = _WorkerPool(app, threads=1)
        self._default_pool = _WorkerPool(app, threads=6)
        self._buffered_bytes = 0

    async def __call__(self, scope: Any, receive: Receive, send: Send) -> None:
        # A reverse proxy may pass the sub-path on or strip it.
        prefix = sub_path(self._settings.value.server)
        if prefix and (scope["path"] + "/").startswith(prefix + "/"):
            scope["path"] = scope["path"].removeprefix(prefix) or "/"
        body = bytearray()
        try:
            await self._read_body(scope, receive, body)
            pool = self._pools.get(scope["path"], self._default_pool)
            messages = await pool.run(_environ(scope, len(body), bytes(body)))
        except HTTPException as error:
            if isinstance(error, _Overloaded) and scope["path"] == INGEST_PATH:
                self._on_ingest_overload()
            messages = _call_wsgi(error_response(error), {"REQUEST_METHOD": scope["method"]})
        finally:
            self._buffered_bytes -= len(body)
        for message in messages:
            await send(message)

    async def _read_body(self, scope: Any, receive: Receive, body: bytearray) -> None:
        if not scope["query_string"].isascii():
            raise BadRequest("The query must be percent-encoded.")
        declared_size = int(dict(scope["headers"]).get(b"content-length", 0))
        headers_checked, has_more = False, True
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
                while True:
                    size = max(declared_size, len(body))  # a chunked body declares no size
                    if size > _MAX_BODY_BYTES:
                        limit = _MAX_BODY_BYTES >> 20
                        raise RequestEntityTooLarge(f"The body is too large: no route takes over {limit} MiB.")
                    # A client that the app would refuse must not fill the buffer, or queue with the agents.
                    if size > DEFAULT_MAX_BODY_BYTES or scope["path"] == INGEST_PATH:
                        if not headers_checked:
                            check_headers(self._app, _environ(scope, size))
                            headers_checked = True
                        if self._buffered_bytes > _MAX_BUFFERED_BYTES:
                            raise _Overloaded
                    if not has_more:
                        return
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise BadRequest("The request was cut off.")
                    chunk, has_more = message.get("body", b""), message.get("more_body", False)
                    body += chunk
                    self._buffered_bytes += len(chunk)
        except TimeoutError:
            raise RequestTimeout(f"The body did not arrive within {_BODY_TIMEOUT_SECONDS} s.") from None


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
