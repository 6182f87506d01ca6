"""The silence dialog in real Chromium, on the demo."""

from playwright.sync_api import expect

from tests.support.browser import visit
from tests.web.helpers import serious_axe_findings


def test_the_dialog_shows_what_a_silence_would_cover_before_it_is_saved(page, demo):
    (stray,) = [alert for alert in demo.alerts("stray_context") if alert["job"]["name"] == "darknet"]
    visit(page, f"{demo.url}/silences")
    page.get_by_role("button", name="New silence").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Node").fill(f"{stray['node'].upper()}, typo[1-2]")
    dialog.get_by_label("Job").fill("dark*")
    expect(dialog).to_contain_text("Covers 1 firing alert")
    expect(dialog).to_contain_text(f"Stray context on {stray['node']}, GPU 0")
    expect(dialog).to_contain_text("No known node matches typo1 and typo2.")
    assert serious_axe_findings(page) == []
    assert demo.json("/api/v1/silences")["silences"] == []
