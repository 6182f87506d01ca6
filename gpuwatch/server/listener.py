"""The listening socket, TLS, and uvicorn on a thread of its own.

_Server here and _Connection in acceptor.py override parts of uvicorn that are not its public API, so pyproject.toml
caps its version. To raise the cap, compare them with their bases in the new release, and run tests/server on it.
"""

import asyncio
import contextlib
import errno
import logging
import socket
import ssl
import sys
import threading
from collections.abc import Iterator

import uvicorn

from gpuwatch.config.daemon import ServerSettings, split_address
from gpuwatch.errors import UserError
from gpuwatch.server.acceptor import KEEP_ALIVE_SECONDS, Acceptor
from gpuwatch.server.limiter import RequestLimiter

# A request gives up the interpreter dozens of times. To have it back, it waits this long for each thread that is
# computing a chart or a report. Python's default is 5 ms.
_THREAD_SWITCH_SECONDS = 0.001


def bind(address: str) -> socket.socket:
    """Call this before anything else starts, so that a port in use is reported as one clear error."""
    host, port = split_address(address)
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"  # the kernel has no IPv6, and the Helm chart asks for `[::]` on every node
    try:
        family, _, _, _, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # `[::]` takes IPv4 too, as it does for Prometheus and its exporters.
        dual_stack = where[0] == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(where, family=family, backlog=2048, dualstack_ipv6=dual_stack)
    except UnicodeError:
        raise UserError(f"cannot listen on {address}: that is not a host name") from None
    except OSError as error:
        hint = "the port is taken; choose another with --listen" if error.errno == errno.EADDRINUSE else None
        raise UserError(f"cannot listen on {address}: {hint or str(error.strerror).partition(' (')[0]}") from None
    # Accepted sockets inherit this. Without it, a body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def load_certificate(settings: ServerSettings, context: ssl.SSLContext | None = None) -> ssl.SSLContext | None:
    """Returns a TLS context. Given a `context` that is in use, it renews the certificate in that one."""
    if not settings.tls_certificate:
        return context
    try:
        # A failed load leaves a context broken, so the files are tried on a new one first.
        contexts = [ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), *([context] if context else [])]
        for each in contexts:
            each.minimum_version = ssl.TLSVersion.TLSv1_2
            each.load_cert_chain(settings.tls_certificate, settings.tls_key, password="")
    except OSError as error:
        files = " and ".join(filter(None, [settings.tls_certificate, settings.tls_key]))
        cause = "not a PEM certificate with its unencrypted key" if isinstance(error, ssl.SSLError) else error.strerror
        raise UserError(f"cannot use {files} for TLS: {cause}") from None
    return contexts[-1]


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        super().__init__(config)
        self._listener, self._tls = listener, tls
        self.ready = threading.Event()

    async def main_loop(self) -> None:
        """Wakes every 2 s. uvicorn's own loop wakes ten times a second, for a tenth of the agent's CPU budget."""
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        with contextlib.closing(Acceptor(self._listener, self._tls, self)) as acceptor:
            self.ready.set()
            while not self._stopping.is_set():
                await self.on_tick(0)
                acceptor.close_stalled()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), 2)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)


@contextlib.contextmanager
def listening(listener: socket.socket, limiter: RequestLimiter, tls: ssl.SSLContext | None) -> Iterator[None]:
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
    config = uvicorn.Config(
        limiter,
        interface="asgi3",
        http="h11",
        ws="none",
        loop="asyncio",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1,
        h11_max_incomplete_event_size=64 * 1024,
    )
    config.load()
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)  # uvicorn logs a warning for every port scan
    server = _Server(config, listener, tls)
    # uvicorn is given no socket, since the Acceptor takes the connections.
    thread = threading.Thread(target=server.run, args=([],), name="http", daemon=True)
    thread.start()
    while not server.ready.wait(0.1):
        if not thread.is_alive():
            raise UserError("the web server could not start")
    try:
        yield
    finally:
        server.stop()
        thread.join(1.5)
