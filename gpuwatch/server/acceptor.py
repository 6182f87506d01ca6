"""Accepts connections and bounds their number, so that no other client can take the ones that agents need.

asyncio's own server cannot do this: it accepts without limit, and hides a connection until its TLS handshake is over.
"""

import asyncio
import errno
import logging
import resource
import socket
import ssl
import time
from collections import OrderedDict
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from gpuwatch.server.gathering import Gatherer
from gpuwatch.server.limiter import ON_INGEST_TOKEN, ON_PROGRESS

log = logging.getLogger(__name__)

# This is longer than the usual push and scrape intervals, so that agents and Prometheus keep their connections.
KEEP_ALIVE_SECONDS = 75
_MAX_STALL_SECONDS = 2 * KEEP_ALIVE_SECONDS  # a connection that completes no request in this time is closed
_MAX_AGENT_CONNECTIONS = 8000  # those that have shown the ingest token
_MAX_OTHER_CONNECTIONS = 2000
_RESERVED_FILE_DESCRIPTORS = 200  # for databases, /proc, the collector's pipes and connections that are closing
_MAX_ACCEPTS_AT_ONCE = 16  # open connections get their turn in between
_ACCEPT_RETRY_SECONDS = 1
_MIN_AGENTS_TO_GATHER = 400  # fewer send too few pushes to fill a group
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class _Connection(H11Protocol):
    def __init__(
        self, server: uvicorn.Server, group: "_ConnectionGroup", agents: "_ConnectionGroup", gatherer: Gatherer
    ) -> None:
        self._group, self._agents, self._gatherer = group, agents, gatherer
        state = {ON_INGEST_TOKEN: self._join_agents, ON_PROGRESS: lambda: self._group.note_progress(self)}
        super().__init__(server.config, server.server_state, state)
        self._opening: asyncio.Task[Any] | None = None

    def open(self, client: socket.socket, tls: ssl.SSLContext | None) -> None:
        def on_done(opening: asyncio.Task[Any]) -> None:
            self._opening = None
            if opening.cancelled() or opening.exception():  # as when the TLS handshake fails
                self._group.discard(self)
                self.loop.call_soon(client.close)  # after its transport, if it has one, has let go of it

        self._opening = self.loop.create_task(self.loop.connect_accepted_socket(lambda: self, client, ssl=tls))
        self._opening.add_done_callback(on_done)
        self._group.add(self)

    def abort(self) -> None:
        self._group.discard(self)
        if self._opening:
            self._opening.cancel()
        if self.transport:
            self.transport.abort()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # On `[::]`, an IPv4 client arrives as ::ffff:10.0.0.1, which no list of proxies would match.
        if self.client and "." in self.client[0]:
            self.client = self.client[0].removeprefix("::ffff:"), self.client[1]

    def data_received(self, data: bytes) -> None:
        # A proxy may send a dashboard's requests over a connection that has also carried pushes.
        may_be_push = self._group is self._agents and data.startswith(b"POST ")
        if self._gatherer.is_holding(self) or (may_be_push and len(self._agents) >= _MIN_AGENTS_TO_GATHER):
            self._unset_keepalive_if_required()
            self._gatherer.add(self, data, super().data_received)
        else:
            super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._gatherer.forget(self)
        self._group.discard(self)
        self.app_state.clear()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._group.note_progress(self)
        self.cycle.body = bytearray()  # uvicorn would keep the unread start of a body that was refused
        super().on_response_complete()

    def _join_agents(self) -> None:
        if self._group is not self._agents and self._group.discard(self):
            self._group = self._agents
            self._agents.add(self)


class _ConnectionGroup:
    """Connections that share a limit. When it is reached, the one that has been idle longest is closed."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        # When each was accepted or last completed a request, the earliest first.
        self._progress_at: OrderedDict[_Connection, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._progress_at)

    def add(self, connection: _Connection) -> None:
        self._progress_at[connection] = time.monotonic()
        if len(self._progress_at) > self._max_size:
            next(iter(self._progress_at)).abort()

    def discard(self, connection: _Connection) -> bool:
        """Returns whether it was in the group."""
        return self._progress_at.pop(connection, None) is not None

    def note_progress(self, connection: _Connection) -> None:
        if self.discard(connection):
            self.add(connection)

    def close_idle_since(self, since: float) -> None:
        while self._progress_at and next(iter(self._progress_at.values())) <= since:
            next(iter(self._progress_at)).abort()


class Acceptor:
    """Make it and use it on the server's event loop."""

    def __init__(self, listener: socket.socket, tls: ssl.SSLContext | None, server: uvicorn.Server) -> None:
        self._listener, self._tls, self._server = listener, tls, server
        self._loop = asyncio.get_running_loop()
        files = max(_raise_file_limit() - _RESERVED_FILE_DESCRIPTORS, 4 * _MAX_ACCEPTS_AT_ONCE)
        others = min(_MAX_OTHER_CONNECTIONS, files // 4)
        self._others, self._agents = (
            _ConnectionGroup(others),
            _ConnectionGroup(min(_MAX_AGENT_CONNECTIONS, files - others)),
        )
        self._gatherer = Gatherer()
        self._is_failing = False
        listener.setblocking(False)
        self._listen()

    def close_stalled(self) -> None:
        """uvicorn has no timeout for a request's headers, or for a client that does not read its response."""
        for group in (self._others, self._agents):
            group.close_idle_since(time.monotonic() - _MAX_STALL_SECONDS)

    def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for group in (self._others, self._agents):
            group.close_idle_since(time.monotonic())

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        for _ in range(_MAX_ACCEPTS_AT_ONCE):
            try:
                client, _ = self._listener.accept()
            except OSError as error:  # usually, nobody else is waiting
                if error.errno in _OUT_OF_RESOURCES:
                    self._pause(error)
                return
            self._is_failing = False
            _Connection(self._server, self._others, self._agents, self._gatherer).open(client, self._tls)

    def _pause(self, error: OSError) -> None:
        if not self._is_failing:
            log.error("cannot accept connections: %s", error.strerror)
        self._is_failing = True
        self._loop.remove_reader(self._listener)
        self._loop.call_later(_ACCEPT_RETRY_SECONDS, self._listen)


def _raise_file_limit() -> int:
    """Returns the new limit. The usual soft limit of 1,024 open files is too low for a hub with 1,000 agents."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, min(hard, 2 * _MAX_AGENT_CONNECTIONS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted
