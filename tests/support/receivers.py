"""A stand-in for Slack or a webhook, on loopback, that answers as it is told to.

with MockWebhook() as slack:
    slack.script(Reply(429, headers={"Retry-After": "2"}), HANG)  # and after those, `slack.default`: 200 ok
    ...  # start something with slack.url
    (message,) = slack.wait_for(1)
    assert "darknet" in message.text
"""

import json
import threading
import time
from collections import deque
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.system import wait_for

SECRET_PATH = "/services/T0000/B0000/s3cretpath"


class Reply(NamedTuple):
    status: int | None = 200  # None: hang up without an answer
    body: str = "ok"
    headers: dict | None = None
    delay: float = 0  # seconds before it answers or hangs up


OK = Reply()
HANG = Reply(None, delay=120)  # until it is released


class Request(NamedTuple):
    tick: float  # time.monotonic()
    path: str
    headers: Message  # names in any case
    json: object
    status: int | None  # what it was answered

    @property
    def text(self):
        """Every string in the body, one a line."""
        return "\n".join(_strings(self.json))


def _strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver = self.server.receiver
        try:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        except ValueError:  # the sender was killed half way
            return
        with receiver.lock:
            reply = receiver.replies.popleft() if receiver.replies else receiver.default
            receiver.requests.append(Request(time.monotonic(), self.path, self.headers, body, reply.status))
        receiver.released.wait(reply.delay)
        if reply.status is None:
            return
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(reply.body.encode()), **(reply.headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(reply.body.encode())

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        """Tests kill senders and refuse certificates on purpose."""


class MockWebhook:
    def __init__(self, default=OK, tls=None):
        """`tls` is a server's SSLContext."""
        self.default = default
        self.requests = []  # every attempt
        self.replies = deque()
        self.lock = threading.Lock()
        self.released = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.receiver = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}{SECRET_PATH}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.released.set()
        self._server.shutdown()
        self._server.server_close()

    def script(self, *replies):
        self.replies.extend(replies)

    @property
    def messages(self):
        """The requests that were accepted."""
        return [request for request in self.requests if request.status and request.status < 300]

    def wait_for(self, count, timeout=60):
        """The accepted requests, once there are at least `count`."""
        wait_for(lambda: len(self.messages) >= count, timeout, f"message {count}")
        return self.messages
