import asyncio
import threading

import pytest
from werkzeug.exceptions import BadRequest

from gpuwatch.config.daemon import ServerSettings
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Secret
from gpuwatch.server.limiter import ON_INGEST_TOKEN, RequestLimiter
from tests.support.app import INGEST_TOKEN, TOKEN, local_app

NEVER = object()  # as a chunk: the rest of the body does not come


@pytest.fixture
def hub(tmp_path):
    with local_app(tmp_path, Settings(server=ServerSettings(read_token=Secret("reader"))), "hub") as local:
        yield local


def limiter_of(local, on_ingest_overload=lambda address: None, on_push=lambda body, address: "taken"):
    return RequestLimiter(local.app, local.guard, on_push, on_ingest_overload)


async def exchange(limiter, method, path, headers, chunks=()):
    """Sends one request. The chunks that the limiter reads are removed from `chunks`."""
    scope = {
        "type": "http",
        "http_version": "1.1",
        "method": method,
        "path": path,
        "query_string": b"",
        "client": ("192.0.2.1", 40000),
        "state": {ON_INGEST_TOKEN: lambda: None},
        "headers": [(name.encode(), value.encode()) for name, value in ({"host": "localhost"} | headers).items()],
    }
    messages = []

    async def receive():
        if chunks and chunks[0] is NEVER:
            await asyncio.Event().wait()
        return {"type": "http.request", "body": chunks.pop(0) if chunks else b"", "more_body": bool(chunks)}

    async def send(message):
        messages.append(message)

    await limiter(scope, receive, send)
    return messages[0]["status"], dict(messages[0]["headers"]), messages[1]["body"]


async def ask(limiter, method, path):
    status, headers, _ = await exchange(limiter, method, path, {"authorization": f"Bearer {INGEST_TOKEN}"})
    return status, headers.get(b"retry-after")


def test_a_batch_that_waits_too_long_is_refused_before_its_sender_gives_up(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuwatch.server.pushes._MAX_QUEUE_SECONDS", 0.05)
    released = threading.Event()

    async def queue_up(limiter):
        first, second = (asyncio.create_task(ask(limiter, "POST", "/api/v1/ingest")) for _ in range(2))
        assert await second == (429, b"5")
        released.set()
        return [await first, await ask(limiter, "POST", "/api/v1/ingest")]

    with local_app(tmp_path, role="hub") as local:
        assert asyncio.run(queue_up(limiter_of(local, on_push=lambda *_: released.wait(60)))) == [(200, None)] * 2


def test_an_overloaded_hub_answers_429_with_retry_after_and_still_answers_probes(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuwatch.server.pushes._MAX_QUEUE_SECONDS", 600)
    released = threading.Event()

    async def flood(limiter):
        pushes = [asyncio.create_task(ask(limiter, "POST", "/api/v1/ingest")) for _ in range(2044)]
        assert await pushes[-1] == (429, b"5")
        assert await ask(limiter, "GET", "/healthz") == (200, None)
        released.set()
        return [status for status, _ in await asyncio.gather(*pushes)]

    with local_app(tmp_path, role="hub") as local:
        overloads = []
        statuses = asyncio.run(flood(limiter_of(local, overloads.append, lambda *_: released.wait(60))))
        assert (statuses.count(200), statuses.count(429)) == (2000, 44)
        assert overloads == ["192.0.2.1"] * 44


def bearer(token):
    return {"authorization": f"Bearer {token}"}


@pytest.mark.parametrize(
    ("method", "path", "token", "rest"),
    [
        ("POST", "/api/v1/session", None, [NEVER]),
        ("GET", "/healthz", None, [NEVER]),
        ("POST", "/api/v1/explain", "reader", [NEVER]),
        ("POST", "/api/v1/silences", TOKEN, [NEVER]),
        ("OPTIONS", "/api/v1/ingest", None, [NEVER]),
        ("OPTIONS", "/api/v1/ingest", None, []),
    ],
)
def test_no_other_caller_can_fill_the_buffer_or_the_queue_of_pushes(hub, method, path, token, rest):
    headers, overloads = (bearer(token) if token else {}) | {"content-length": "65536"}, []

    async def push_among_others(limiter):
        others = [
            asyncio.create_task(exchange(limiter, method, path, headers, [bytes(65535), *rest])) for _ in range(1100)
        ]
        await asyncio.sleep(0)
        large = bearer(INGEST_TOKEN) | {"content-length": "200000"}
        answer = await exchange(limiter, "POST", "/api/v1/ingest", large, [bytes(100_000)] * 2)
        return answer[0], (await others[-1])[0]

    assert (asyncio.run(push_among_others(limiter_of(hub, overloads.append))), overloads) == ((200, 429), [])


def test_agents_that_catch_up_over_slow_links_leave_room_for_an_ordinary_push(hub):

    async def push(limiter, size, chunks):
        headers = bearer(INGEST_TOKEN) | {"content-length": str(size)}
        return (await exchange(limiter, "POST", "/api/v1/ingest", headers, chunks))[0]

    async def push_among_others(limiter):
        others = [asyncio.create_task(push(limiter, 4 << 20, [bytes(2 << 20), NEVER])) for _ in range(33)]
        return await others[-1], await push(limiter, 5000, [bytes(5000)])

    assert asyncio.run(push_among_others(limiter_of(hub))) == (429, 200)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("method", "path", "token", "status"),
    [
        ("POST", "/api/v1/ingest", None, 401),
        ("POST", "/api/v1/ingest", "wrong", 401),
        ("POST", "/api/v1/ingest", TOKEN, 403),
        ("POST", "/api/v1/explain", None, 401),
        ("POST", "/api/v1/explain", INGEST_TOKEN, 403),
        ("POST", "/api/v1/silences", "reader", 403),
        ("POST", "/api/v1/silences", TOKEN, 413),
        ("POST", "/api/v1/session", None, 413),
        ("GET", "/healthz", None, 413),
        ("GET", "/", None, 413),
        ("OPTIONS", "/api/v1/explain", None, 413),
        ("POST", "/absent", None, 404),
    ],
)
def test_a_large_body_is_refused_unread_with_flasks_own_answer(hub, method, path, token, status, chunked):
    chunks, headers = [b" " * 40_000] * 25, bearer(token) if token else {}
    from_flask = hub.client.open(path, method=method, headers=headers, data=b"".join(chunks))
    length = {"transfer-encoding": "chunked"} if chunked else {"content-length": "1000000"}
    code, fields, body = asyncio.run(exchange(limiter_of(hub), method, path, headers | length, chunks))
    assert (code, body) == (status, from_flask.data)
    assert (b"www-authenticate" in fields) == (status == 401)
    assert len(chunks) >= (23 if chunked else 25)


def test_a_large_body_from_a_reader_reaches_its_route_whole(hub):
    chunks = [b"step done\n" * 4000] * 25 + [b"RuntimeError: CUDA error: invalid device ordinal\n"]
    headers = bearer("reader") | {"transfer-encoding": "chunked"}
    status, _, body = asyncio.run(exchange(limiter_of(hub), "POST", "/api/v1/explain", headers, chunks))
    assert status == 200 and b"invalid device ordinal" in body


def test_a_wrong_token_counts_once_towards_the_lockout_whatever_the_size_of_the_body(hub):
    limiter = limiter_of(hub)
    requests = [("/api/v1/explain", bearer("wrong") | {"content-length": size}) for size in ("0", "1000000") * 6]
    answers = [asyncio.run(exchange(limiter, "POST", path, headers)) for path, headers in requests]
    assert [status for status, _, _ in answers] == [401] * 10 + [429] * 2
    assert all(int(fields[b"retry-after"]) > 5 for _, fields, _ in answers[-2:])


@pytest.mark.parametrize(
    ("headers", "status"), [({}, 401), (bearer(INGEST_TOKEN), 403), (bearer("reader"), 200), (bearer(TOKEN), 200)]
)
def test_a_cached_metrics_body_is_only_for_readers(hub, headers, status):
    hub.state.metrics.scrape()
    assert asyncio.run(exchange(limiter_of(hub), "GET", "/metrics", headers))[0] == status


def test_reports_and_charts_that_take_long_hold_up_no_live_page(hub):
    released, as_reader = threading.Event(), {"authorization": "Bearer reader"}
    slow_paths = ("/api/v1/usage", "/api/v1/history/node", "/api/v1/search")

    async def crowd(limiter):
        slow = [asyncio.create_task(exchange(limiter, "GET", path, as_reader)) for path in slow_paths * 8]
        await asyncio.sleep(0)
        live = [await exchange(limiter, "GET", f"/api/v1/{name}", as_reader) for name in ("overview", "alerts")]
        released.set()
        return {status for status, _, _ in (*live, *await asyncio.gather(*slow))}

    for path in slow_paths:
        hub.app.view_functions[f"GET {path}"] = lambda: str(released.wait(60))
    assert asyncio.run(crowd(limiter_of(hub))) == {200}


def test_each_push_in_a_group_gets_its_own_answer_whatever_becomes_of_the_others(hub, caplog):
    def on_push(body, address):
        if body == b"bug":
            raise KeyError("a bug")
        if body == b"bad":
            raise BadRequest("Not a batch.")
        return [body.decode(), address]

    async def together(limiter):
        headers = bearer(INGEST_TOKEN) | {"content-length": "3"}
        bodies = (b"one", b"bug", b"bad", b"two")
        return await asyncio.gather(*(exchange(limiter, "POST", "/api/v1/ingest", headers, [body]) for body in bodies))

    answers = asyncio.run(together(limiter_of(hub, on_push=on_push)))
    assert [status for status, _, _ in answers] == [200, 500, 400, 200]
    assert (answers[0][2], answers[3][2]) == (b'["one","192.0.2.1"]', b'["two","192.0.2.1"]')
    assert b"Not a batch." in answers[2][2] and "POST /api/v1/ingest failed" in caplog.text
