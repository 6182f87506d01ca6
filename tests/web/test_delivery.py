"""The Delivery page and an alert's page, on a real hub whose Slack refuses."""

import time

from playwright.sync_api import expect

from gpuwatch.demo import incidents
from gpuwatch.demo.cards import V100
from gpuwatch.demo.node import SimulatedNode
from tests.support.browser import visit
from tests.support.daemons import Daemon
from tests.support.receivers import OK, Reply
from tests.support.system import wait_for
from tests.web.helpers import push, serious_axe_findings


def test_a_refusal_shows_its_times_and_the_admin_can_retry(page, tmp_path, slack):
    slack.default = Reply(404, "no_service")
    with Daemon("hub", tmp_path, config=f'slack.webhook = "{slack.url}"\nnotify.group_wait = "0.1s"') as hub:
        push(hub, SimulatedNode("lab", V100, "none", [incidents.darknet(V100, time.time())]))
        wait_for(lambda: hub.json("/api/v1/notifications")["messages"])
        visit(page, f"{hub.url}/alerts/{hub.alerts()[0]['id']}")
        expect(page.locator(".steps").first).to_contain_text("Next try")
        visit(page, f"{hub.url}/alerts/delivery")
        page.get_by_role("link", name="Log in to retry").click()
        page.get_by_label("Token").fill(hub.token)
        page.keyboard.press("Enter")
        receivers = page.get_by_role("table").first
        expect(receivers).to_contain_text("Slack answered 404 (no_service)Failed")
        assert serious_axe_findings(page) == []
        slack.default = OK
        page.get_by_role("button", name="Retry").click()
        slack.wait_for(1, timeout=10)
        expect(receivers).to_contain_text("Working")
        page.goto("about:blank")
        hub.stop()
        hub.start()
        visit(page, f"{hub.url}/alerts/delivery")
        expect(receivers).to_contain_text("Working")
