"""What only a real socket shows: slow clients, large bodies, TLS and a sub-path."""

import contextlib
import gzip
import resource
import socket
import subprocess
import sys
import time

import msgspec
import pytest
import trustme
import urllib3

from gpuwatch.model.batch import INGEST_PATH, Batch, Sender
from tests.support.daemons import Daemon
from tests.support.system import GPUWATCH, ROOT, need_root, run_gpuwatch, wait_for

PARTIAL_REQUESTS = [
    b"",
    b"GET /metrics HTTP/1.1\r\nHost: loc",
    b"POST /api/v1/explain HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\nslow",
    b"GET /api/v1/openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n",  # and never reads
]


@contextlib.contextmanager
def stalled_clients(port, requests):
    with contextlib.ExitStack() as stack:
        for request in requests:
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(request)
        yield


def status_of(port, request):
    with socket.create_connection(("127.0.0.1", port), timeout=20) as connection:
        connection.sendall(request)
        return int(connection.recv(100).split()[1])


def test_idle_and_slow_clients_block_neither_a_scrape_nor_the_api_nor_shutdown(tmp_path):
    with (
        Daemon("hub", tmp_path) as hub,
        stalled_clients(hub.port, PARTIAL_REQUESTS[:3] * 80 + PARTIAL_REQUESTS[3:] * 10),
    ):
        assert hub.metric("gpuwatch_ready") == [1]
        assert hub.json("/api/v1/nodes")["nodes"] == []
        assert hub.stop() == 0
    assert "leaving behind" not in hub.log
    assert "Traceback" not in hub.log


def test_large_or_unauthenticated_bodies_are_refused_before_they_are_sent(tmp_path):
    with Daemon("hub", tmp_path) as hub:

        def announce(size, token):
            head = f"POST /api/v1/ingest HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n"
            return status_of(hub.port, f"{head}Authorization: Bearer {token}\r\n\r\n".encode())

        assert announce(1 << 30, hub.ingest_token) == 413
        assert announce(1 << 20, "wrong") == 401
        assert hub.request("POST", "/api/v1/silences", hub.token, body=iter([b" " * 70_000])).status == 413
        assert status_of(hub.port, b"GET /api/v1/nodes?q=\xff HTTP/1.1\r\nHost: localhost\r\n\r\n") == 400


def test_it_works_under_a_sub_path_whether_or_not_the_proxy_strips_it(tmp_path):
    config = '[server]\ntrusted_proxies = ["127.0.0.1"]\nuser_header = "X-User"\nproxy_secret = "shared"'
    with Daemon("hub", tmp_path, "--external-url", "https://example.org/gpus/", config=config) as hub:
        for prefix in ("", "/gpus"):
            assert '<base href="/gpus/"' in hub.request("GET", f"{prefix}/alerts/abc").data.decode()
            assert hub.json(f"{prefix}/api/v1/nodes")["nodes"] == []
        login = hub.request(
            "POST", "/gpus/api/v1/session", json={"token": hub.token}, headers={"X-Requested-With": "gpuwatch"}
        )
        assert "Path=/gpus/" in login.headers["Set-Cookie"]
        proxied = {"X-Gpuwatch-Proxy-Secret": "shared"}
        users = [
            hub.request("GET", "/api/v1/session", headers=proxied | {h: "user1"}).json()["user"]
            for h in ("X-User", "X_User")
        ]
        assert users == ["user1", None]


def test_tls_serves_past_silent_clients_and_renews_its_certificate_on_reload(tmp_path):
    first, second = trustme.CA(), trustme.CA()
    first.cert_pem.write_to_path(tmp_path / "ca.pem")
    first.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    config = f'[server]\ntls_certificate = "{tmp_path}/server.pem"'
    with Daemon("hub", tmp_path, config=config, ca=tmp_path / "ca.pem") as hub, stalled_clients(hub.port, [b""] * 50):
        assert hub.url.startswith("https://")
        assert hub.metric("gpuwatch_ready") == [1]
        assert run_gpuwatch("status", "--url", hub.url).returncode == 0

        (tmp_path / "server.pem").write_text("half a file")
        hub.reload(config)
        wait_for(lambda: "not a PEM certificate" in hub.log)
        assert urllib3.PoolManager(ca_certs=tmp_path / "ca.pem").request("GET", f"{hub.url}/healthz").status == 200

        second.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
        hub.reload(config)
        wait_for(lambda: "reloaded" in hub.log)
        with pytest.raises(urllib3.exceptions.SSLError):
            urllib3.PoolManager(ca_certs=tmp_path / "ca.pem", retries=False).request("GET", f"{hub.url}/healthz")


def test_every_ipv6_address_includes_ipv4_whose_clients_keep_their_own_addresses(tmp_path):
    """In a network namespace that has only loopback."""
    need_root()
    script = """
import pathlib, sys, urllib3
from tests.support.daemons import Daemon
config = '[server]\\nallow_anonymous = true\\ntrusted_proxies = ["127.0.0.1"]\\nuser_header = "U"\\nproxy_secret = "s"'
with Daemon("hub", pathlib.Path(sys.argv[1]), "--listen", "[::]:0", config=config) as hub:
    for host in ("127.0.0.1", "[::1]"):
        headers = {"U": "user1", "X-Gpuwatch-Proxy-Secret": "s"}
        print(urllib3.request("GET", f"http://{host}:{hub.port}/api/v1/session", headers=headers).json()["user"])
"""
    command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, "-c", script]
    done = subprocess.run([*command, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["user1", "None"], done.stderr


@pytest.mark.parametrize("uses_tls", [False, True])
def test_clients_without_the_ingest_token_take_neither_memory_nor_connections_from_agents(tmp_path, uses_tls):
    """Without TLS, 140 MiB of bodies stay unfinished. With it, more handshakes do than the hub may open files."""
    ca, config, max_files = trustme.CA(), "", 16_000
    request = b"POST /healthz HTTP/1.1\r\nHost: localhost\r\nContent-Length: 65536\r\n\r\n" + b" " * 65535
    requests = [request, request.replace(b"/healthz", b"/api/v1/session")] * 1100
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    if uses_tls:
        ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
        config, max_files, requests = f'[server]\ntls_certificate = "{tmp_path}/server.pem"', 400, [b""] * 500
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    command = ["prlimit", f"--nofile={max_files}", *GPUWATCH]
    with Daemon("hub", tmp_path, config=config, ca=tmp_path / "ca.pem", command=command) as hub:
        pools = [urllib3.PoolManager(ca_certs=tmp_path / "ca.pem", timeout=15) for _ in range(2)]
        known, new = (pool.connection_from_url(hub.url) for pool in pools)

        def push(agent, node):
            batch = Batch(sender=Sender(node=node, agent_id=node, version="0"), sent_at=time.time())
            body, headers = (
                gzip.compress(msgspec.msgpack.encode(batch)),
                {"Authorization": f"Bearer {hub.ingest_token}"},
            )
            return agent.request("POST", INGEST_PATH, body=body, headers=headers, retries=False).status

        assert push(known, "known") == 200
        with stalled_clients(hub.port, requests):
            assert (push(new, "new"), push(known, "known"), known.num_connections) == (200, 200, 1)
            assert hub.post("/api/v1/silences", {"node": "known", "reason": "A test", "duration": "1h"})
    assert "Traceback" not in hub.log
