"""What is cut off can be read in full, names stay apart, and only problems are counted as problems."""

import os
import time

import pytest
from msgspec import structs
from playwright.sync_api import expect

from gpuwatch.demo import incidents
from gpuwatch.demo.cards import V100
from gpuwatch.demo.healthy import healthy_schedule
from gpuwatch.demo.node import SimulatedNode
from gpuwatch.model.snapshot import Visibility
from tests.support.browser import tab, visit
from tests.support.daemons import Daemon
from tests.support.system import GPUWATCH, run_gpuwatch
from tests.support.terminal import Terminal
from tests.web.helpers import is_wider_than_its_window, push

LONG_NAME = "ip-10-120-{}-34.us-west-2.compute.internal"

# Whether some text of the page that contains a word is cut off by an element around it.
IS_CUT_OFF = """word => {
    const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT), range = new Range();
    const found = [];
    for (let text; (text = texts.nextNode()); ) {
        if (!text.data.includes(word) || !text.parentElement.checkVisibility()) continue;
        if (text.parentElement.closest(".spoken")) continue;
        range.selectNode(text);
        const box = range.getBoundingClientRect();
        let isCut = false;
        for (let around = text.parentElement; around; around = around.parentElement) {
            const { right, bottom } = around.getBoundingClientRect();
            const isOutside = box.right > right + 1 || box.bottom > bottom + 1;
            isCut ||= isOutside && getComputedStyle(around).overflow === "hidden";
        }
        found.push(isCut);
    }
    return found.length ? found.includes(true) : "not on the page";
}"""


class NodeWithoutRoot(SimulatedNode):
    def snapshot(self, time, since):
        snapshot = super().snapshot(time, since)
        processes = tuple(structs.replace(process, env=None) for process in snapshot.processes)
        return structs.replace(snapshot, processes=processes, hidden_by=Visibility(environments=True))


def stray_until(end):
    schedule = incidents.darknet(V100, time.time() - 600)
    return lambda moment: schedule(moment) if moment < end else None


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """One node has a stray, and the other had one until five minutes ago."""
    with Daemon("hub", tmp_path_factory.mktemp("hub")) as daemon:
        for number, end in ((17, time.time() + 600), (18, time.time() - 300)):
            push(daemon, SimulatedNode(LONG_NAME.format(number), V100, "none", [stray_until(end)]))
        yield daemon


def test_a_fix_that_is_cut_off_opens_by_touch_mouse_and_keyboard(browser, hub):
    last_words = hub.alerts()[0]["fix"].rpartition("`")[2][-12:]
    with tab(browser, width=320, has_touch=True) as page:
        visit(page, hub.url)
        button = page.locator(".problem-fix").get_by_role("button", name="Show")
        for press in (button.tap, button.click, lambda: button.press("Enter")):
            assert page.evaluate(IS_CUT_OFF, last_words) is True
            press()
            expect(button).to_have_attribute("aria-expanded", "true")
            assert page.evaluate(IS_CUT_OFF, last_words) is False
            press()
            expect(button).to_have_attribute("aria-expanded", "false")
        expect(button).to_be_focused()
        page.set_viewport_size({"width": 1200, "height": 900})
        expect(button).to_have_count(0)


@pytest.mark.parametrize(
    ("width", "paths"), [(390, ["alerts?state=resolved", "usage?by=node"]), (1440, ["health?show=all"])]
)
def test_a_long_node_name_is_never_cut_off(page, hub, width, paths):
    page.set_viewport_size({"width": width, "height": 900})
    (alert,) = hub.alerts()
    for path in ("", f"users/{alert['users'][0]}", *paths):
        visit(page, f"{hub.url}/{path}", reload=False)
        assert page.evaluate(IS_CUT_OFF, "compute.internal") is False, path
        assert not is_wider_than_its_window(page), path


def test_a_resolved_alert_stays_on_the_charts_of_its_node_gpu_and_job(page, hub):
    (alert,) = hub.json("/api/v1/alerts?state=resolved")["alerts"]
    node = f"nodes/{alert['node']}"
    for path in (node, f"{node}/gpus/{alert['gpus'][0]}", f"jobs/{alert['job']['id']}"):
        visit(page, f"{hub.url}/{path}", reload=False)
        marker = page.locator(".chart-markers").get_by_role("link", name="Stray context (resolved)").first
        expect(marker).to_have_attribute("href", f"alerts/{alert['id']}")


def test_short_names_keep_what_tells_nodes_apart(page, hub):
    visit(page, hub.url)
    for expected in (
        {"gpu-01": "gpu-01", "login": "login"},
        {"gpu-node-0017.hpc.example.org": "…0017…", "gpu-node-0018.hpc.example.org": "…0018…", "lab": "lab"},
        {"researchclusternode017": "…017", "researchclusternode018": "…018"},
        {"gke-prod-pool-3f9a1c2b-x7kq": "…x7kq", "gke-prod-pool-3f9a1c2b-b2zz": "…b2zz"},
        {f"r{rack}-gpu-node-hgx-{slot}": f"r{rack}…{slot}" for rack in (1, 2) for slot in ("01", "02", "03")},
        # Without their first parts these would be two pairs of one name, so they stay too long.
        {f"{row}-node-{slot}": f"{row}…{slot}" for row in ("eastern", "western") for slot in (101, 102, 103)},
    ):
        shorten = "async names => (await import('./static/lib/short-names.js')).shortNames(names, 9)"
        assert page.evaluate(shorten, list(expected)) == list(expected.values())


def test_a_large_heat_map_names_every_node_and_fills_the_page(page, tmp_path):
    with Daemon("hub", tmp_path) as hub:
        push(hub, SimulatedNode(LONG_NAME.format(0), V100, "none", [stray_until(time.time() + 600)]), ages=[60, 30, 0])
        for number in range(1, 170):
            push(hub, SimulatedNode(LONG_NAME.format(number), V100, "none", []), ages=[0])
        visit(page, hub.url)
        expect(page.locator(".problem")).to_have_count(1)
        expect(page.locator(".heat-map a")).to_have_text([f"…{number}…" for number in range(170)])
        box = page.locator(".heat-map").bounding_box()
        assert box["width"] > 1300 and box["height"] > 350
        page.close()


def test_agents_without_root_are_one_notice_and_no_problem(page, tmp_path):
    unseen = "may not read other users' environments"
    with Daemon("hub", tmp_path) as hub:
        for name in ("a", "b"):
            schedule = healthy_schedule(name, V100, (0,), time.time(), always_busy=True)
            push(hub, NodeWithoutRoot(name, V100, "none", [schedule]), ages=[60, 30, 0])
        assert [alert["kind"] for alert in hub.alerts()] == ["monitor_blind"] * 2
        assert [node["severity"] for node in hub.json("/api/v1/nodes")["nodes"]] == [None, None]

        for path, beginning in (("", "On 2 nodes: gpuwatch"), ("nodes/a", "gpuwatch")):
            visit(page, f"{hub.url}/{path}")
            expect(page.locator(".notice")).to_contain_text(f"{beginning} {unseen}")
            assert page.locator("main").inner_text().count(unseen) == 1
            expect(page.locator(".problem")).to_have_count(0)

        status = run_gpuwatch("status", "--url", hub.url).stdout
        assert "No problems found." in status and status.count(unseen) == 1 and "On a and b:" in status
        with Terminal([*GPUWATCH, "top", "--url", hub.url], os.environ.copy()) as top:
            assert top.wait_for("None found.", "On a and b:", "CAP_SYS_PTRACE").count("may not read") == 1

        hub.post("/api/v1/silences", {"kind": "monitor_blind", "duration": "1h", "reason": "No root here"})
        visit(page, hub.url)
        expect(page.get_by_text("Nothing is wrong")).to_be_visible()
        expect(page.locator(".notice")).to_have_count(0)
        page.close()
