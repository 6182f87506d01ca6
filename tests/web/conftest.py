import pytest

from tests.support.browser import chromium, tab
from tests.support.daemons import Daemon


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Daemon("demo", tmp_path_factory.mktemp("demo"), "--nodes", 6) as daemon:
        yield daemon


@pytest.fixture
def hub(tmp_path, page):
    with Daemon("hub", tmp_path) as daemon:
        yield daemon
        page.goto("about:blank")  # or it would go on asking a hub that is gone


@pytest.fixture
def complaints():
    """What the browser's console shows. A test that provokes some takes them out."""
    return []


@pytest.fixture
def page(browser, complaints):
    """Fails its test on any uncaught error, console error or breach of the CSP."""
    with tab(browser, permissions=["clipboard-read", "clipboard-write"]) as opened:
        opened.on("pageerror", lambda error: complaints.append(f"uncaught: {error}"))
        opened.on("console", lambda message: message.type in ("error", "warning") and complaints.append(message.text))
        yield opened
    assert complaints == []
