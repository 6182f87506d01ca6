"""Pages that must not give a wrong answer, or claim what they do not know."""

import time

from playwright.sync_api import expect

from gpuwatch.demo import incidents
from gpuwatch.demo.cards import V100
from gpuwatch.demo.node import SimulatedNode
from tests.support.browser import visit
from tests.web.helpers import forgive_failed_requests, log_in, push


def test_a_restarted_hub_claims_nothing_and_a_logout_outlasts_it(page, hub, complaints):
    nodes = [SimulatedNode(name, V100, "none", []) for name in ("a", "b")]
    for node in nodes:
        push(hub, node, [0])
    log_in(page, hub, "./")
    expect(page.locator(".all-clear h2")).to_have_text("Nothing is wrong")
    (cookie,) = page.context.cookies()
    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_role("button", name="Log out")).to_be_hidden()
    hub.stop()
    hub.start()

    headers = {"Cookie": f"{cookie['name']}={cookie['value']}", "X-Requested-With": "gpuwatch"}
    silence = {"node": "a", "duration": "1h", "reason": "With the old cookie"}
    assert hub.request("POST", "/api/v1/silences", headers=headers, json=silence).status == 401

    expect(page.locator(".live-status")).to_have_text("No data")
    expect(page.locator(".all-clear h2")).to_have_text("No node is reporting, so nothing is known")
    expect(page.locator(".stats > div", has_text="Free").locator("dd")).to_have_text(["\N{EN DASH}", "16 unknown"])
    push(hub, nodes[0], [0])
    expect(page.locator(".all-clear h2")).to_have_text("Nothing is known to be wrong, but 8 GPUs are not reporting")
    expect(page.locator(".live-status")).to_have_text("Live")
    forgive_failed_requests(complaints)


def test_silences_filters_and_explain_answer_for_what_is_on_the_screen(page, hub):
    push(hub, SimulatedNode("gpu-07", V100, "none", [incidents.darknet(V100, time.time())]))
    for name in "abc":
        hub.post("/api/v1/silences", {"node": name, "duration": "1h", "reason": f"Reason {name}"})

    def in_force():
        return sorted(silence["node"] for silence in hub.json("/api/v1/silences")["silences"])

    log_in(page, hub, "silences")
    page.get_by_role("button", name="End now").first.dblclick(delay=150)
    page.get_by_role("button", name="Undo").wait_for()
    assert in_force() == ["a", "b"]
    page.get_by_role("button", name="Undo").click()
    expect(page.get_by_role("button", name="End now")).to_have_count(3)
    assert in_force() == ["a", "b", "c"]

    page.get_by_role("link", name="Explain").click()
    page.get_by_role("button", name="Try an example").click()
    expect(page.locator("main")).to_contain_text("No GPU with that number")
    page.get_by_label("Log").fill('{"text": "step 1"} was printed first\nKeyError: \'lr\'')
    expect(page.locator("main")).to_contain_text("The cause appears here")
    page.get_by_role("button", name="Explain").click()
    expect(page.locator("main ol")).to_contain_text("KeyError")

    page.go_back()
    page.get_by_role("button", name="New silence").click()
    page.go_back()
    expect(page.get_by_role("dialog")).to_be_hidden()

    visit(page, f"{hub.url}/alerts?user=someone-else")
    page.get_by_role("button", name="Remove the filter User someone-else").click()
    expect(page.locator(".problem")).to_have_count(1)
    # The counts alternate, so that each shows a new answer. The summary names GPU 7, where the program works.
    for words, count in (("GPU 7", 0), ("gpu 0 darknet", 1), ("info", 0), (hub.alerts()[0]["severity"], 1)):
        page.get_by_label("Filter alerts").fill(words)
        expect(page.locator(".problem")).to_have_count(count)


def test_inner_pages_recover_when_their_module_could_not_be_fetched(page, hub, complaints):
    page.route("**/pages/routes.js", lambda route: route.abort(), times=1)
    with page.expect_event("requestfailed"):
        page.goto(hub.url)
        page.get_by_role("link", name="Explain").click()
    expect(page.get_by_role("button", name="Try an example")).to_be_visible()
    forgive_failed_requests(complaints)
