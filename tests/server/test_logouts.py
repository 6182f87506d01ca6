import time

import pytest

from gpuwatch.config.daemon import ServerSettings
from gpuwatch.config.settings import Settings
from gpuwatch.daemon.serve import _open_logouts
from gpuwatch.server import logouts
from gpuwatch.server.logouts import Logouts
from tests.support.app import TOKEN, local_app

BROWSER = {"X-Requested-With": "gpuwatch"}


def test_logging_out_ends_every_cookie_that_came_along_and_no_other_login(tmp_path):
    settings = Settings(server=ServerSettings(external_url="http://localhost/gpuwatch"))
    with local_app(tmp_path, settings) as local:
        client = local.app.test_client(use_cookies=False)
        logins = [client.post("/api/v1/session", json={"token": TOKEN}, headers=BROWSER) for _ in range(3)]
        cookies = [login.headers["Set-Cookie"].partition(";")[0] for login in logins]
        # A browser sends two cookies of one name if the first was set before the URL gained a sub-path.
        answer = client.delete("/api/v1/session", headers=BROWSER | {"Cookie": "; ".join(cookies[:2])})
        paths = {line.partition("Path=")[2].partition(";")[0] for line in answer.headers.getlist("Set-Cookie")}
        assert paths == {"/", "/gpuwatch/"}
        sessions = [client.get("/api/v1/session", headers={"Cookie": cookie}).json for cookie in cookies]
    assert [(each["is_admin"], each["logged_in"]) for each in sessions] == [(False, False)] * 2 + [(True, True)]


def test_no_cookie_comes_back_when_the_list_overflows(monkeypatch):
    monkeypatch.setattr(logouts, "_MAX_LOGOUTS", 2)
    now, saved = time.time(), []
    ended = Logouts(save=saved.append)
    for age in (30, 20, 10):
        ended.add(f"cookie-{age}", now - age)
    restored = Logouts(saved[-1])
    assert [restored.has(f"cookie-{age}", now - age) for age in (30, 20, 10, 5)] == [True, True, True, False]


@pytest.mark.parametrize("content", [b"{damaged", b"", b'{"issued_at": {"\xff": 1}}'])
def test_a_damaged_list_is_set_aside_and_logs_everyone_out_for_good(tmp_path, content):
    (tmp_path / "logouts.json").write_bytes(content)
    for _ in range(2):
        assert _open_logouts(tmp_path / "logouts.json").has("any", time.time() - 60)
    assert [path.read_bytes() for path in tmp_path.glob("logouts.json.corrupt-*")] == [content]


def test_a_logout_with_the_clock_ahead_brings_no_cookie_back(monkeypatch):
    now, ended = time.time(), Logouts()
    ended.add("earlier", now)
    monkeypatch.setattr(time, "time", lambda: now + 60 * 86400)
    ended.add("later", time.time())
    assert ended.has("earlier", now)
