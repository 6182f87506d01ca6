import pytest

from gpuwatch.config.daemon import ServerSettings
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Secret
from gpuwatch.server.routes import SHARED_ROUTES
from tests.support.app import AS_ADMIN, AS_AGENT, TOKEN, local_app

BROWSER = {"X-Requested-With": "gpuwatch"}
AS_READER = {"Authorization": "Bearer reader"}
SILENCE = {"kind": "stray_context", "duration": "1h", "reason": "known"}


@pytest.fixture
def serve(tmp_path, request):
    def serve(role="agent", **server):
        context = local_app(tmp_path, Settings(server=ServerSettings(**server)), role)
        request.addfinalizer(lambda: context.__exit__(None, None, None))
        return context.__enter__().client

    return serve


def call(client, route, **options):
    return client.open(route.path.replace("<", "").replace(">", ""), method=route.method, **options)


@pytest.mark.parametrize("token", ["token", "read_token"])
def test_either_token_closes_every_data_route(serve, token):
    client = serve(**{token: Secret("something")})
    open_routes = {route.path for route in SHARED_ROUTES if call(client, route).status_code != 401}
    assert open_routes == {"/healthz", "/readyz", "/api/v1/session"}
    assert client.get("/api/v1/nodes", headers={"Authorization": "Bearer something"}).status_code == 200
    assert client.get("/api/v1/nodes").headers["WWW-Authenticate"].startswith("Bearer")
    assert client.get("/").status_code == 200


def test_reading_is_open_by_default_and_writing_never(serve):
    client = serve()
    assert client.get("/api/v1/nodes").status_code == 200
    writes = [route for route in SHARED_ROUTES if route.access in ("write", "admin")]
    assert {call(client, route, headers=BROWSER).status_code for route in writes} == {401}
    assert client.post("/api/v1/silences", json=SILENCE, headers=AS_ADMIN).status_code == 200


def test_each_token_does_only_its_own_job(serve):
    client = serve("hub", read_token=Secret("reader"))
    assert client.post("/api/v1/silences", json=SILENCE, headers=AS_READER).status_code == 403
    guarded = [route for route in SHARED_ROUTES if route.access != "public"]
    assert {call(client, route, headers=AS_AGENT).status_code for route in guarded} == {403}
    assert client.delete("/api/v1/nodes/node-01", headers=AS_AGENT).status_code == 403
    assert (
        client.post("/api/v1/session", json={"token": AS_AGENT["Authorization"][7:]}, headers=BROWSER).status_code
        == 403
    )
    assert [client.post("/api/v1/ingest", headers=h).status_code for h in ({}, AS_READER, AS_ADMIN)] == [401, 403, 403]


def test_a_browser_logs_in_and_out_with_a_cookie_that_does_not_hold_the_token(serve):
    client = serve(token=Secret(TOKEN))
    cookie = client.post("/api/v1/session", json={"token": TOKEN}, headers=BROWSER).headers["Set-Cookie"]
    assert "HttpOnly" in cookie and "SameSite=Lax" in cookie and TOKEN not in cookie
    assert client.post("/api/v1/silences", json=SILENCE, headers=BROWSER).status_code == 200
    client.delete("/api/v1/session", headers=BROWSER)
    assert client.get("/api/v1/nodes").status_code == 401


def test_a_readers_cookie_cannot_write_and_a_changed_one_is_refused(serve):
    client = serve(read_token=Secret("reader"))
    client.post("/api/v1/session", json={"token": "reader"}, headers=BROWSER)
    assert client.get("/api/v1/nodes").status_code == 200
    assert client.post("/api/v1/silences", json=SILENCE, headers=BROWSER).status_code == 403
    client.set_cookie("gpuwatch_80", "x" + client.get_cookie("gpuwatch_80").value)
    assert client.get("/api/v1/nodes").status_code == 401


@pytest.mark.parametrize("headers", [{}, BROWSER | {"Sec-Fetch-Site": "same-site"}])
def test_another_site_cannot_write_with_the_cookie(serve, headers):
    client = serve()
    client.post("/api/v1/session", json={"token": TOKEN}, headers=BROWSER)
    assert client.post("/api/v1/silences", json=SILENCE, headers=headers).status_code == 403
    assert client.post("/api/v1/session", json={"token": TOKEN}, headers=headers).status_code == 403


@pytest.mark.parametrize(
    ("host", "status"),
    [("127.0.0.1:9480", 200), ("[::1]:9480", 200), ("agent:9480", 200), ("gpus.example.org", 200),
     ("Other.example.org:80", 200), ("rebound.example.com:9480", 403), ("localhost.example.com", 403)],
)  # fmt: skip
def test_anonymous_readers_must_use_one_of_our_names(serve, host, status):
    client = serve(external_url="https://gpus.example.org/x", allowed_hosts=("other.example.org",))
    assert client.get("/api/v1/nodes", headers={"Host": host}).status_code == status
    assert client.get("/api/v1/nodes", headers={"Host": host} | AS_ADMIN).status_code == 200


def test_prometheus_may_scrape_by_the_machines_full_name(serve, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "node-01")
    monkeypatch.setattr("gpuwatch.server.auth._full_host_name", lambda: "node-01.example.org")
    client = serve()
    hosts = ("node-01.example.org:9480", "node-01.example.com:9480")
    assert [client.get("/metrics", headers={"Host": host}).status_code for host in hosts] == [200, 403]


def test_guessing_is_cut_off_without_locking_out_others_or_a_strong_token(serve):
    client = serve(read_token=Secret("reader"))
    guesses = [client.get("/metrics", headers={"Authorization": f"Bearer guess-{n}-é"}) for n in range(12)]
    assert [guess.status_code for guess in guesses] == [401] * 10 + [429] * 2
    assert 0 < int(guesses[-1].headers["Retry-After"]) <= 60
    assert client.get("/metrics", headers=AS_READER).status_code == 429
    assert client.post("/api/v1/session", json={"token": "reader"}, headers=BROWSER).status_code == 429
    assert client.get("/metrics", headers=AS_READER | {"X-Forwarded-For": "127.0.0.9"}).status_code == 429
    assert client.get("/metrics", headers=AS_READER, environ_base={"REMOTE_ADDR": "127.0.0.2"}).status_code == 200
    assert client.get("/metrics", headers=AS_ADMIN).status_code == 200
    assert client.get("/healthz", headers={"Authorization": "Bearer wrong"}).status_code == 200


def test_guessing_does_not_cut_off_a_connection_that_has_authenticated_nor_let_that_one_guess(serve):
    client = serve(read_token=Secret("reader"), token=Secret("writer"))

    def scrape(token, port):
        headers = {"Authorization": f"Bearer {token}"}
        return client.get("/metrics", headers=headers, environ_base={"REMOTE_PORT": port}).status_code

    assert scrape("reader", 1) == scrape("reader", 2) == 200
    assert [scrape("guess", 3) for _ in range(11)][-1] == 429
    assert [scrape("reader", port) for port in (1, 1, 3, 4)] == [200, 200, 429, 429]
    assert (scrape("writer", 1), scrape("guess", 2), scrape("reader", 2)) == (429, 429, 429)


def test_only_the_trusted_proxy_can_name_a_user(serve):
    client = serve(
        read_token=Secret("reader"),
        trusted_proxies=("127.0.0.1",),
        user_header="X-User",
        proxy_secret=Secret("shared"),
        admins=("user2",),
    )

    def session(user, secret="shared", address="127.0.0.1"):
        headers = {"X-User": user, "X-Gpuwatch-Proxy-Secret": secret}
        answer = client.get("/api/v1/session", headers=headers, environ_base={"REMOTE_ADDR": address}).json
        return [answer[key] for key in ("user", "can_read", "can_write", "is_admin")]

    assert session("user1") == ["user1", True, True, False]
    assert session("user2") == ["user2", True, True, True]
    assert session("user2", secret="guess") == session("user2", address="127.0.0.2") == [None, False, False, False]


def test_every_answer_carries_a_strict_policy(serve):
    client = serve()
    for path in ("/", "/api/v1/nodes", "/absent"):
        policy = client.get(path).headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


def test_static_files_stay_inside_their_folder(serve):
    client = serve()
    assert client.get("/static/index.html").status_code == 200
    for path in ("../pyproject.toml", "%2e%2e/pyproject.toml", "vendor", "a%00b"):
        assert client.get(f"/static/{path}").status_code == 404
    etag = client.get("/static/index.html").headers["ETag"]
    assert client.get("/static/index.html", headers={"If-None-Match": etag}).status_code == 304
