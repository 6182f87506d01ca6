import asyncio
import threading
import time

import pytest

from gpuwatch.config.daemon import ServerSettings
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Secret
from gpuwatch.server.auth import Guard
from gpuwatch.server.limiter import RequestLimiter
from gpuwatch.server.metrics.family import family
from tests.support.app import INGEST_TOKEN, TOKEN, local_app


async def exchange(limiter, method, path, headers):
    scope = {
        "type": "http",
        "http_version": "1.1",
        "method": method,
        "path": path,
        "query_string": b"",
        "headers": [(name.encode(), value.encode()) for name, value in ({"host": "localhost"} | headers).items()],
    }
    messages = []

    async def receive():
        return {"type": "http.request", "body": b""}

    async def send(message):
        messages.append(message)

    await limiter(scope, receive, send)
    return messages[0]["status"], dict(messages[0]["headers"]), messages[1]["body"]


async def ask(limiter, method, path):
    status, headers, _ = await exchange(limiter, method, path, {"authorization": f"Bearer {INGEST_TOKEN}"})
    return status, headers.get(b"retry-after")


def test_a_batch_that_waits_too_long_is_refused_before_its_sender_gives_up(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuwatch.server.limiter._MAX_WAIT_SECONDS", 0.05)
    released = threading.Event()

    async def queue_up(limiter):
        first, second = (asyncio.create_task(ask(limiter, "POST", "/api/v1/ingest")) for _ in range(2))
        assert await second == (429, b"5")
        released.set()
        return [await first, await ask(limiter, "POST", "/api/v1/ingest")]

    with local_app(tmp_path, role="hub") as local:
        local.app.view_functions["POST /api/v1/ingest"] = lambda: str(released.wait(60))
        guard = Guard(local.state.settings.value.server, Secret(TOKEN), Secret(INGEST_TOKEN))
        assert (
            asyncio.run(queue_up(RequestLimiter(local.app, guard, local.state.metrics, lambda: None)))
            == [(200, None)] * 2
        )


def test_an_overloaded_hub_answers_429_with_retry_after_and_still_answers_probes(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuwatch.server.limiter._MAX_WAIT_SECONDS", 600)
    released = threading.Event()

    async def flood(limiter):
        pushes = [asyncio.create_task(ask(limiter, "POST", "/api/v1/ingest")) for _ in range(300)]
        assert await pushes[-1] == (429, b"5")
        assert await ask(limiter, "GET", "/healthz") == (200, None)
        released.set()
        return [status for status, _ in await asyncio.gather(*pushes)]

    with local_app(tmp_path, role="hub") as local:
        local.app.view_functions["POST /api/v1/ingest"] = lambda: str(released.wait(60))
        guard = Guard(local.state.settings.value.server, Secret(TOKEN), Secret(INGEST_TOKEN))
        overloads = []
        statuses = asyncio.run(
            flood(RequestLimiter(local.app, guard, local.state.metrics, lambda: overloads.append(1)))
        )
        assert (statuses.count(200), statuses.count(429)) == (256, 44)
        assert overloads


def bearer(token):
    return {"authorization": f"Bearer {token}"}


@pytest.mark.parametrize(
    ("read_token", "headers", "status", "at_once"),
    [
        (None, {}, 200, True),
        (None, {"accept-encoding": "gzip"}, 200, True),
        (None, {"accept-encoding": "gzip;q=0"}, 200, True),
        (None, {"host": "rebound.example.com"}, 403, False),
        (None, bearer("a-wrong-token-that-is-long"), 401, False),
        ("short", {}, 401, False),
        ("short", bearer("short"), 200, False),
        ("short", bearer(TOKEN), 200, True),
        ("short", bearer(INGEST_TOKEN), 403, False),
    ],
)
def test_a_page_rendered_ahead_is_answered_at_once_as_flask_would(tmp_path, read_token, headers, status, at_once):
    server = ServerSettings(read_token=read_token and Secret(read_token))
    with local_app(tmp_path, Settings(server=server)) as local:
        metrics, through_flask = local.state.metrics, []
        metrics.sources[:] = [lambda: [family("many", "Many.", (({"n": str(n)}, n) for n in range(500)))]]
        local.app.before_request(lambda: through_flask.append(1))
        limiter = RequestLimiter(
            local.app, Guard(server, Secret(TOKEN), Secret(INGEST_TOKEN)), local.state.metrics, lambda: None
        )
        usual = asyncio.run(exchange(limiter, "GET", "/metrics", headers))
        metrics._next_scrape = time.monotonic() + 60
        metrics.outdate(next_change_in=120)
        assert asyncio.run(exchange(limiter, "GET", "/metrics", headers)) == usual
        assert (usual[0], len(through_flask)) == (status, 1 if at_once else 2)
        metrics.outdate()
        assert metrics.scrape_if_ready(compressed=True) is None
