"""Real Chromium, and the pages that there are to look at."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.system import need_program, wait_for

PATIENCE_MS = 60_000


@contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=need_program("chromium"), args=["--disable-gpu"])
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def tab(browser, width=1440, height=900, **options):
    """A page with its own cookies and storage."""
    context = browser.new_context(viewport={"width": width, "height": height}, timezone_id="UTC", **options)
    context.set_default_timeout(PATIENCE_MS)
    try:
        yield context.new_page()
    finally:
        context.close()


def visit(page, url, reload=True):
    """Returns once the page has asked for all that it shows, and drawn it. Without `reload`, it moves as Back does."""
    pending = set()
    events = {"request": pending.add, "requestfinished": pending.discard, "requestfailed": pending.discard}
    listeners = {event: lambda request, note=note: note(request) for event, note in events.items()}
    for event, listener in listeners.items():
        page.on(event, listener)
    if reload or page.url == "about:blank":
        page.goto(url)
    else:
        page.evaluate("url => { history.pushState(null, '', url); dispatchEvent(new Event('popstate')); }", url)
    page.locator("h1").wait_for(state="attached")

    def settled():
        # A part asks for its data in an effect, a frame or two after the answer that led to it.
        before = bool(pending)
        page.wait_for_timeout(150)
        return not before and not pending and not page.locator(".loading").count()

    wait_for(settled, what=f"{url} to settle")
    for event, listener in listeners.items():
        page.remove_listener(event, listener)


def demo_pages(demo):
    """The path of one page of each sort, by name."""
    alerts = {alert["kind"]: alert for alert in reversed(demo.alerts())}
    stray, leak, stall = alerts["stray_context"], alerts["oom_risk"], alerts["stalled_job"]
    postmortem = demo.json("/api/v1/postmortems")["postmortems"][0]
    card = max(demo.json("/api/v1/cards")["cards"], key=lambda card: len(card["locations"]))
    return {
        "overview": "",
        "node": f"nodes/{stray['node']}",
        "gpu": f"nodes/{leak['node']}/gpus/{leak['gpus'][0]}?range=3h",
        "job": f"jobs/{stall['job']['id']}",
        "ended-job": f"jobs/{postmortem['victim']['job']['id']}",
        "user": f"users/{stray['users'][0]}",
        "alerts": "alerts",
        "past-alerts": "alerts?state=resolved",
        "alert": f"alerts/{stray['id']}",
        "postmortems": "alerts/postmortems",
        "postmortem": f"alerts/postmortems/{postmortem['id']}",
        "silences": "silences",
        "delivery": "alerts/delivery",
        "health": "health",
        "card": f"cards/{card['uuid']}",
        "usage": "usage",
        "explain": "explain",
        "login": "login",
    }
