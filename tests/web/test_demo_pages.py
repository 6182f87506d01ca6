"""The dashboard in real Chromium, on the demo."""

import csv
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import demo_pages, visit
from tests.support.system import run_gpuwatch, wait_for
from tests.web.helpers import (
    forgive_failed_requests,
    is_wider_than_its_window,
    serious_axe_findings,
    words_split_across_lines,
)


@pytest.mark.parametrize(("theme", "width"), [("light", 1440), ("dark", 390)])
def test_every_page_is_marked_as_a_demo_fits_and_is_accessible(page, demo, theme, width):
    hosts = set()
    page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
    page.emulate_media(color_scheme=theme)
    page.set_viewport_size({"width": width, "height": 900})
    for name, path in demo_pages(demo).items():
        visit(page, f"{demo.url}/{path}", reload=False)
        expect(page.locator("html")).to_have_attribute("data-theme", theme)
        expect(page.get_by_text("This cluster is simulated")).to_be_visible()
        assert not is_wider_than_its_window(page), name
        assert words_split_across_lines(page) == [], name
        assert serious_axe_findings(page) == [], name
        assert not re.search(r"\b(undefined|NaN|null)\b|could not be", page.locator("main").inner_text()), name
    assert hosts == {f"127.0.0.1:{demo.port}"}


def test_from_an_alert_to_its_gpu_to_a_silence_and_back(page, demo):
    visit(page, demo.url)
    problem = page.locator(".problem", has_text="darknet")
    expect(problem).to_contain_text("410 MiB wasted")
    expect(problem.get_by_role("link", name="user1")).to_be_visible()
    problem.get_by_role("link", name="Stray context").click()

    page.get_by_role("button", name="Copy CUDA_VISIBLE_DEVICES=6,7").click()
    assert page.evaluate("navigator.clipboard.readText()").startswith("CUDA_VISIBLE_DEVICES=6,7")
    page.get_by_role("link", name="Open GPU 0").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("GPU 0")
    expect(page.locator(".legend", has_text="Capacity")).to_contain_text("Stray: darknet")

    page.get_by_role("button", name="Silence").click()
    assert serious_axe_findings(page) == []
    page.get_by_role("dialog").get_by_role("button", name="Silence").click()
    expect(page.locator(".problem")).to_contain_text("Silenced")
    assert [alert["users"] for alert in demo.alerts() if alert["silenced"]] == [["user1"]]

    page.get_by_role("link", name="See silences").click()
    page.get_by_role("button", name="End now").click()
    expect(page.get_by_text("Ended by admin")).to_be_visible()
    assert not any(alert["silenced"] for alert in demo.alerts())


def test_search_and_filters_live_in_the_url(page, demo):
    visit(page, f"{demo.url}/usage")
    page.keyboard.press("/")
    page.keyboard.type("darknet")
    expect(page.locator(".node-name strong")).to_have_text(["lab-01"])
    expect(page.get_by_role("list", name="Search results")).to_contain_text("darknet")
    page.get_by_role("link", name="Free", exact=True).click()
    expect(page).to_have_url(f"{demo.url}/?q=darknet&show=free")
    page.reload()
    expect(page.get_by_role("searchbox")).to_have_value("darknet")
    expect(page.locator(".tile.free .tile-index")).to_have_text(["4", "5"])


def test_the_remembered_user_sees_the_problem_that_puts_them_at_risk(page, demo):
    visit(page, demo.url)
    page.get_by_role("button", name="I am…").click()
    page.get_by_label("User name on the cluster").fill("user2")
    page.keyboard.press("Enter")
    visit(page, f"{demo.url}/?whose=mine")
    expect(page.locator(".problem", has_text="darknet")).to_contain_text("Puts you at risk")
    expect(page.locator(".problem", has_text="Stalled job")).to_have_count(0)


def test_a_user_whose_job_died_is_told_and_led_to_the_cause(page, demo):
    pages = demo_pages(demo)
    notice = page.locator(".notice", has_text="ppo_train.py ran out of memory")
    visit(page, demo.url)
    assert notice.count() == 0
    for path in (pages["ended-job"], "users/user6"):
        visit(page, f"{demo.url}/{path}", reload=False)
        expect(notice).to_be_visible()
    page.get_by_role("button", name="This is me").click()
    page.get_by_role("navigation", name="Pages").get_by_role("link", name="Overview").click()
    expect(page.locator(".overview")).to_be_visible()
    expect(notice).to_be_visible()
    assert serious_axe_findings(page) == []
    notice.get_by_role("link").click()
    expect(page).to_have_url(f"{demo.url}/{pages['postmortem']}")
    expect(page.locator(".legend")).to_contain_text("ppo_train.py died")
    expect(page.locator(".cause")).to_contain_text("CUDA out of memory")


def test_the_cost_spells_a_users_name_as_it_is(page, demo):
    def rename(route):
        route.fulfill(body=route.fetch().text().replace('"user2"', '"jane_doe"'), content_type="application/json")

    alert = next(alert for alert in demo.alerts() if alert.get("at_risk"))
    page.route("**/api/v1/alerts/*", rename)
    visit(page, f"{demo.url}/alerts/{alert['id']}")
    expect(page.locator(".facts")).to_contain_text("wasted, jane_doe's job at risk")
    page.unroute_all(behavior="ignoreErrors")


def test_the_matrix_shows_a_leak_onto_gpu_0_and_processes_sort(page, demo):
    visit(page, f"{demo.url}/nodes/lab-01")
    cells = page.locator(".matrix tbody tr", has_text="darknet").locator("td")
    expect(cells).to_have_text([re.compile("410.MiB.*Stray"), *[""] * 5, *[re.compile("GiB.*busy")] * 2])
    table = page.get_by_role("group", name="Processes")
    table.get_by_role("button", name="Memory").click()
    expect(table.locator("tbody tr").last).to_contain_text("410")
    table.get_by_role("button", name="Memory").click()
    page.reload()
    expect(table.locator("tbody tr").first).to_contain_text("410")


def test_an_empty_cards_memory_is_drawn_with_its_alert(page, demo):
    visit(page, f"{demo.url}/nodes/hpc-02/gpus/7")
    legend = page.locator(".chart", has_text="Memory by process").locator(".legend")
    expect(legend).to_contain_text(re.compile("In use.*Capacity.*Hardware fault"))


def test_charts_share_a_cursor_and_zoom_by_dragging(page, demo):
    visit(page, f"{demo.url}/{demo_pages(demo)['gpu']}")
    expect(page.get_by_text("Forecast: full in")).to_be_visible()
    plot = page.locator(".u-over").first
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    y = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + 0.3 * box["width"], y)
    expect(page.locator(".chart-time")).to_have_text([re.compile(r"\d\d:\d\d:\d\d")] * 5)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.5 * box["width"], y, steps=4)
    page.mouse.up()
    page.wait_for_url(re.compile("from="))
    since, until = map(int, re.search(r"from=(\d+)&to=(\d+)", page.url).groups())
    assert 30 * 60 < until - since < 55 * 60  # a fifth of three hours and the forecast

    page.get_by_role("link", name="GPU 4").click()
    expect(page).to_have_url(re.compile(f"/gpus/4\\?from={since}&to={until}$"))
    page.go_back()
    page.go_back()
    expect(page.get_by_role("link", name="3h", exact=True)).to_have_attribute("aria-current", "true")


def test_updates_keep_scroll_focus_and_selection_and_rest_while_hidden(page, demo):
    page.set_viewport_size({"width": 1440, "height": 500})
    page.clock.install()
    visit(page, demo.url)
    tile = page.locator(".tile").nth(44)
    tile.focus()
    scrolled = page.evaluate("scrollY")
    readings = page.locator(".cluster").inner_text()
    expect(page.locator(".cluster")).not_to_have_text(readings, use_inner_text=True)
    expect(tile).to_be_focused()
    assert page.evaluate("scrollY") == scrolled > 0

    def requests_over_several_polls():
        page.wait_for_timeout(500)  # for those already under way
        asked = []
        listener = lambda request: asked.append(request.url.rpartition("/")[2])  # noqa: E731
        page.on("request", listener)
        page.clock.run_for(15_000)
        page.wait_for_timeout(500)
        page.remove_listener("request", listener)
        return set(asked)

    page.evaluate("getSelection().selectAllChildren(document.querySelector('.stats'))")
    expect(page.locator(".live-status")).to_have_text("Paused")
    assert "overview" not in requests_over_several_polls()
    assert "Utilization" in page.evaluate("getSelection().toString()")
    page.evaluate("getSelection().empty()")

    set_hidden = """hidden => {
        Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(set_hidden, True)
    assert requests_over_several_polls() == set()
    with page.expect_request("**/api/v1/overview"):
        page.evaluate(set_hidden, False)


def test_downloads_are_a_csv_and_a_recording_that_replays(page, demo, tmp_path):
    visit(page, f"{demo.url}/usage")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    rows = list(csv.reader(download.value.path().read_text(encoding="utf-8-sig").splitlines()))
    assert "user5" in [row[0] for row in rows]

    visit(page, f"{demo.url}/{demo_pages(demo)['postmortem']}")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the recording").click()
    download.value.save_as(saved := tmp_path / download.value.suggested_filename)
    assert run_gpuwatch("replay", saved).returncode == 0


def test_explain_names_a_cause_or_says_that_it_has_none(page, demo):
    visit(page, f"{demo.url}/explain")
    page.get_by_role("button", name="Try an example").click()
    expect(page.locator(".cause h2").first).to_have_text("No GPU with that number")
    assert serious_axe_findings(page) == []
    page.get_by_label("Log").fill("All 12 tests passed.")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_text("No failure found")).to_be_visible()


def test_bad_addresses_say_what_is_missing(page, demo, complaints):
    for path, words in [
        ("nodes/nowhere", "No node is called"),
        ("nodes/lab-01/gpus/99", "reports no GPU 99"),
        ("nodes/lab-01/elsewhere", "There is no such page"),
        ("alerts/0000", "There is no such alert"),
        ("jobs/no/such:job", "Not found"),
        ("nodes/lab-01/gpus/0?range=constructor&from=x&to=1e99", "Memory by process"),
    ]:
        visit(page, f"{demo.url}/{path}", reload=False)
        expect(page.locator("main")).to_contain_text(words)
    forgive_failed_requests(complaints)


def test_back_and_forward_return_to_where_each_page_was_left(page, demo):
    page.set_viewport_size({"width": 390, "height": 700})
    visit(page, demo.url)
    tile = page.locator(".tile").nth(20)
    tile.scroll_into_view_if_needed()
    left_at = page.evaluate("scrollY")
    assert left_at > 700
    tile.dispatch_event("click")
    expect(page.locator(".chart canvas")).to_have_count(5)
    assert page.evaluate("scrollY") == 0
    page.evaluate("scrollTo(0, 600)")

    for move, shown, position in [(page.go_back, ".problem", left_at), (page.go_forward, ".chart canvas", 600)]:
        move()
        expect(page.locator(shown).first).to_be_attached()
        wait_for(lambda position=position: page.evaluate("scrollY") == position, what="the scroll position")


def test_the_search_box_follows_a_url_that_changes_by_other_means(page, demo):
    visit(page, f"{demo.url}/?q=first")
    visit(page, f"{demo.url}/?q=second", reload=False)
    expect(page.locator("#search")).to_have_value("second")
