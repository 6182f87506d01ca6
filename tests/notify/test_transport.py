"""TLS with a site's CA, and proxies, all on loopback."""

import base64
import select
import socket
import socketserver
import ssl
import threading

import pytest
import trustme

from gpuwatch.config.alerting import NotifySettings
from gpuwatch.connections import proxy_for
from gpuwatch.notify.receivers.transport import Transport, retry_after
from tests.support.receivers import SECRET_PATH, MockWebhook
from tests.support.system import free_port


@pytest.fixture
def site(tmp_path):
    """An HTTPS receiver, and the file of the CA that signed its certificate."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with MockWebhook(tls=context) as receiver:
        yield receiver, str(tmp_path / "ca.pem")


class Tunnel(socketserver.StreamRequestHandler):
    """Answers CONNECT, and leads only to the test's own receiver."""

    def handle(self):
        self.server.heads.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
        self.wfile.write(f"HTTP/1.1 {self.server.status} Said so\r\n\r\n".encode())
        if self.server.status != 200:
            return
        with socket.create_connection(("127.0.0.1", self.server.target)) as upstream:
            other = {self.connection: upstream, upstream: self.connection}
            while ready := select.select(list(other), [], [], 30)[0]:
                if not (data := ready[0].recv(65536)):
                    return
                other[ready[0]].sendall(data)


@pytest.fixture
def proxy(site):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.heads, server.status, server.target = [], 200, site[0].port
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def post(url, **settings):
    return Transport("Slack", url, None, NotifySettings(**settings)).post(b"{}")


def test_a_private_ca_is_trusted_only_when_it_is_named(site, monkeypatch):
    receiver, ca_file = site
    assert "is not trusted; for a private CA, set notify.ca_file" in post(receiver.url).error
    assert "is for another host" in post(receiver.url.replace("127.0.0.1", "localhost"), ca_file=ca_file).error
    assert not receiver.requests
    assert post(receiver.url, ca_file=ca_file).outcome == "sent"
    monkeypatch.setenv("SSL_CERT_FILE", ca_file)
    assert post(receiver.url).outcome == "sent"


def test_a_missing_ca_file_is_named(site, tmp_path):
    answer = post(site[0].url, ca_file=str(tmp_path / "nowhere.pem"))
    assert answer.error == "notify.ca_file cannot be used: no such file or directory"


def test_https_proxy_is_used_with_its_password_and_sees_no_secret(site, proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://user1:p%40ss@{proxy.address}")
    assert post(site[0].url, ca_file=site[1]).outcome == "sent"
    (head,) = proxy.heads
    assert head.startswith(f"CONNECT 127.0.0.1:{site[0].port} ") and SECRET_PATH not in head
    assert base64.b64encode(b"user1:p@ss").decode() in head


def test_no_proxy_goes_round_it(site, proxy, monkeypatch):
    monkeypatch.setenv("https_proxy", proxy.address)
    monkeypatch.setenv("NO_PROXY", "example.org, 127.0.0.1")
    assert (post(site[0].url, ca_file=site[1]).outcome, proxy.heads) == ("sent", [])


def test_a_proxy_that_fails_is_named_and_tried_again(site, proxy, monkeypatch):
    proxy.status = 407
    monkeypatch.setenv("HTTPS_PROXY", proxy.address)
    assert post(site[0].url)[:2] == ("failed", "Slack could not be reached through the proxy: the proxy answered 407")
    monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{free_port()}")
    assert post(site[0].url).error == "Slack could not be reached through the proxy: connection refused"


@pytest.mark.parametrize(
    ("no_proxy", "url", "direct"),
    [
        ("", "https://a.example/x", False),
        ("*", "https://a.example/x", True),
        (".example", "https://a.example/x", True),
        ("*.EXAMPLE", "https://a.example/x", True),
        ("ample", "https://a.example/x", False),
        ("a.example:9093", "https://a.example:9093", True),
        ("a.example:9093", "https://a.example", False),
        ("192.0.2.0/24", "https://192.0.2.7:9093", True),
        ("192.0.2.0/24", "https://198.51.100.7", False),
        ("::1", "https://[::1]:9093", True),
        ("", "http://a.example", True),
    ],
)
def test_no_proxy_is_read_as_curl_reads_it(monkeypatch, no_proxy, url, direct):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.example:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert (proxy_for(url) is None) is direct


@pytest.mark.parametrize(
    ("typed", "meant"), [("user1:p%C3%A4ss", "user1:päss"), ("user1:пароль-ä", "user1:пароль-ä"), ("token", "token:")]
)
def test_a_password_in_the_url_becomes_basic_authentication(hook, typed, meant):
    post(hook.url.replace("//", f"//{typed}@"))
    assert hook.requests[0].headers["Authorization"] == "Basic " + base64.b64encode(meant.encode()).decode()


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("30", 30), ("Thu, 01 Jan 1970 00:02:00 GMT", 20), ("1e9", 3600), *((h, None) for h in ("-1", "nan", "x", None))],
)
def test_retry_after_is_seconds_or_a_date(header, seconds):
    assert retry_after(header, now=100) == seconds
