import socket
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme
import urllib3

from gpuwatch.charts import prometheus
from gpuwatch.charts.queries import Window, node_history
from gpuwatch.config.values import Secret
from tests.store.building import HOUR, MIDNIGHT, settings_with
from tests.support.system import free_port

EMPTY = b'{"status": "success", "data": {"resultType": "matrix", "result": []}}'


@contextmanager
def answering(status=200, body=EMPTY, tls=None):
    """Yields its address, and the requests that it got."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            requests.append(self)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def why_not(history, url, **settings):
    history.reconfigure(settings_with(prometheus=url, **settings))
    chart = node_history(history, "node1", Window(MIDNIGHT, MIDNIGHT + HOUR))
    assert (len(chart.times), chart.gpus) == (360, [])
    return chart.unavailable


def test_a_server_that_is_down_is_named_without_its_password(history):
    reason = why_not(history, f"http://user1:s3cret@127.0.0.1:{free_port()}")
    assert reason == "Prometheus cannot be reached: connection refused."


def test_a_server_that_hangs_is_given_up_on(history, monkeypatch):
    monkeypatch.setattr(prometheus, "_TIMEOUT", urllib3.Timeout(connect=5, read=0.2))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "no answer in time" in why_not(history, f"http://127.0.0.1:{silent.getsockname()[1]}")


@pytest.mark.parametrize(
    ("status", "body", "reason"),
    [
        (422, b'{"status": "error", "error": "too many\\nsamples"}', "answered 422: too many\\nsamples"),
        (401, b"no org id", "answered 401"),
        (302, b"", "answered 302"),
        (200, b"<html>", "not a PromQL answer"),
        (200, b'{"data": {"result": [{"metric": {}, "values": [[1, "x"]]}]}}', "does not fit"),
        (200, b" " * 5000, "too many series"),
    ],
    ids=["error", "refusal", "redirect", "page", "nonsense", "flood"],
)
def test_a_bad_answer_becomes_a_sentence(history, monkeypatch, status, body, reason):
    monkeypatch.setattr(prometheus, "_MAX_ANSWER_BYTES", 1000)
    with answering(status, body) as (address, requests):
        assert reason in why_not(history, f"http://{address}")
    assert len(requests) == 1


def test_the_token_the_tenant_the_path_and_a_private_ca_are_used(history, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with answering(tls=tls) as (address, requests):
        url = f"https://{address}/prometheus/"
        assert "is not trusted; for a private CA, set history.prometheus_ca" in why_not(history, url)
        missing = why_not(history, url, prometheus_ca=str(tmp_path / "missing.pem"))
        assert missing == "history.prometheus_ca cannot be used: no such file or directory."
        settings = {"prometheus_token": Secret("s3cret"), "prometheus_tenant": "lab"}
        assert why_not(history, url, prometheus_ca=str(tmp_path / "ca.pem"), **settings) is None
    (request,) = requests
    assert request.path == "/prometheus/api/v1/query_range"
    assert (request.headers["Authorization"], request.headers["X-Scope-OrgID"]) == ("Bearer s3cret", "lab")


def test_a_password_in_the_url_is_sent_as_basic_authentication(history):
    with answering() as (address, requests):
        assert why_not(history, f"http://a:b%40c@{address}") is None
    assert requests[0].headers["Authorization"] == "Basic YTpiQGM="
