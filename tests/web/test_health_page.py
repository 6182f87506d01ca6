"""The Health page and a card's page, in real Chromium, on the demo."""

from playwright.sync_api import expect

from tests.support.browser import visit


def test_from_the_health_page_to_a_card_that_has_moved_and_its_record(page, demo):
    visit(page, f"{demo.url}/health")
    expect(page.get_by_role("group", name="Nodes to drain")).to_contain_text("fallen off the bus")
    cards = page.get_by_role("group", name="Cards", exact=True)
    expect(cards).to_contain_text("Xid 94 (7\u00a0times)")

    page.get_by_role("searchbox", name="Find a card").fill("old-07")
    expect(cards.locator("tbody tr")).to_have_count(1)
    link = cards.get_by_role("link").first
    serial = link.inner_text()
    link.click()
    expect(page.get_by_role("group", name="Locations").locator("tbody tr")).to_contain_text(["old-07", "k8s-01"])
    with page.expect_download() as download:
        page.get_by_role("link", name="Record for an RMA").click()
    assert download.value.suggested_filename == f"gpu-{serial}.txt"
    assert "Xid 48" in download.value.path().read_text()
