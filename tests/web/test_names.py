"""Pages name things as people know them, word their errors, and keep the keyboard's place."""

import gzip
import time

import msgspec
import pytest
from playwright.sync_api import expect

from gpuwatch.config.settings import Settings
from gpuwatch.demo import incidents
from gpuwatch.demo.cards import V100
from gpuwatch.demo.feed import SimulatedAgent
from gpuwatch.demo.node import SimulatedNode
from gpuwatch.model.batch import INGEST_PATH
from tests.support.alerts import make_alert
from tests.support.browser import visit
from tests.support.daemons import Daemon
from tests.web.helpers import forgive_failed_requests, log_in, push, serious_axe_findings


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    config = 'slack.webhook = "http://127.0.0.1:1/unused"\nnotify.preview = true\nnotify.group_wait = "1h"'
    with Daemon("hub", tmp_path_factory.mktemp("hub"), config=config) as daemon:
        push(daemon, SimulatedNode("lab", V100, "none", [incidents.darknet(V100, time.time())]))
        firing = [
            make_alert("hardware_fault", "broken", job=None, severity="critical", summary="GPU 0 fell off the bus."),
            make_alert("stalled_job", "broken"),
            *(make_alert("idle_holder", "broken", gpu=1, job=str(job), severity="info") for job in range(100, 155)),
        ]
        batch = SimulatedAgent(SimulatedNode("broken", V100, "none", []), Settings(), 300).batch([time.time()])
        body = gzip.compress(msgspec.msgpack.encode(msgspec.structs.replace(batch, firing=firing)))
        assert daemon.request("POST", INGEST_PATH, daemon.ingest_token, body=body).status == 200
        yield daemon


def test_an_alert_names_its_silence_and_its_inhibitor_and_the_focus_follows(page, hub):
    page.add_init_script("localStorage.setItem('gpuwatch.user', 'alice')")
    log_in(page, hub, "./")
    visit(page, f"{hub.url}/alerts?node=lab")
    page.get_by_role("button", name="Silence").press("Enter")
    page.get_by_label("Reason").fill("Restarting it <b>tonight</b>")
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="See silences")).to_be_focused()

    page.get_by_role("link", name="Stray context").click()
    expect(page.locator(".notice")).to_contain_text("Restarting it <b>tonight</b>")
    expect(page.locator(".steps").first).to_contain_text("Not sent: alice silenced it: Restarting it")
    assert serious_axe_findings(page) == []
    page.get_by_role("link", name="Silenced by alice").click()
    expect(page.locator("tbody tr")).to_contain_text("on lab · GPU 0 · of user1 · job darknet")
    page.locator("tbody").get_by_role("link", name="1").click()
    expect(page.get_by_role("button", name="Remove the filter GPU 0")).to_be_visible()
    page.go_back()
    page.get_by_role("button", name="End now").press("Enter")
    expect(page.locator("tbody tr")).to_contain_text("Ended by alice")
    expect(page.get_by_role("status").filter(has_text="Ended:")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="End now")).to_be_visible()
    expect(page.locator("main section")).to_be_focused()

    visit(page, f"{hub.url}/alerts/{hub.alerts('stalled_job')[0]['id']}", reload=False)
    expect(page.locator(".notice")).to_contain_text("on broken: GPU 0 fell off the bus.")
    page.locator(".notice").get_by_role("link", name="Hardware fault").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Hardware fault")


def test_paging_keeps_the_focus_and_the_top_bar_never_covers_it(page, hub):
    def is_below_the_bar():
        return page.evaluate("""document.activeElement.getBoundingClientRect().top
            >= document.querySelector(".top").getBoundingClientRect().bottom""")

    visit(page, f"{hub.url}/alerts")
    for link, count in (("Next page", 8), ("First page", 50)):
        page.get_by_role("link", name=link).press("Enter")
        expect(page.locator(".problem")).to_have_count(count)
        expect(page.locator("main section")).to_be_focused()
        assert is_below_the_bar()

    # The browser takes a control that is under the bar to be in view, so it would not scroll to it.
    buttons = page.get_by_role("button", name="Silence")
    buttons.nth(21).evaluate("button => button.focus()")
    buttons.nth(20).evaluate("button => { scrollBy(0, button.getBoundingClientRect().top - 5); button.focus(); }")
    assert is_below_the_bar()
    scrolled = page.evaluate("scrollY")
    page.keyboard.press("/")
    assert page.evaluate("scrollY") == scrolled


def test_a_bad_address_and_a_proxys_answers_are_put_in_words(page, hub, complaints):
    visit(page, f"{hub.url}/alerts?severity=bad")
    expect(page.locator(".empty")).to_contain_text("severity must be one of critical, info, warning.")
    page.get_by_role("link", name="Reset this page").click()
    expect(page.locator(".problem")).to_have_count(50)

    page.get_by_role("link", name="Explain").click()
    page.get_by_label("Log").fill("KeyError")
    for status, media_type, body, words in (
        (200, "application/json", "<html>Log in</html>", "other than gpuwatch answered. If a proxy's login"),
        (403, "application/json", '{"error": {"code": 403}}', "other than gpuwatch answered, with status 403."),
        (413, "text/html", "<html>Too large</html>", "A proxy in front of gpuwatch refused this as too large."),
    ):
        answer = {"status": status, "content_type": media_type, "body": body}
        page.route("**/api/v1/explain", lambda route, _, answer=answer: route.fulfill(**answer), times=1)
        page.get_by_role("button", name="Explain").click()
        expect(page.locator("main")).to_contain_text(words)
    forgive_failed_requests(complaints)


def test_on_a_phone_a_postmortem_keeps_its_owner_and_its_cause(page, hub):
    victim = {"name": "train_with_a_long_name.py", "user": "user7"}
    row = {"id": "1", "node": "lab", "gpu": 3, "time": time.time(), "victim": victim, "likely_cause": "growth"}
    page.route("**/api/v1/postmortems*", lambda route: route.fulfill(json={"postmortems": [row], "next": None}))
    visit(page, f"{hub.url}/alerts/postmortems")
    for width in (1440, 390):
        page.set_viewport_size({"width": width, "height": 800})
        for text in ("user7", "its memory was growing", "lab · GPU 3"):
            shown = page.get_by_text(text).filter(visible=True)
            expect(shown).to_have_count(1)
            expect(shown).to_be_in_viewport(ratio=0.99)
