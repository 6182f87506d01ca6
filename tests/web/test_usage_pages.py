"""The Usage page and a job's page, on a real database and a set clock."""

import csv
import re
import threading
from itertools import chain

import pytest
from playwright.sync_api import expect
from werkzeug.serving import make_server

from gpuwatch.config.prices import PriceSettings
from gpuwatch.config.settings import Settings
from gpuwatch.model.host_use import JobHostUse
from gpuwatch.text import GIB
from tests.store.building import DAY, HOUR, MIDNIGHT, alert, gpu, holds, job, process, steady
from tests.support.app import local_app
from tests.support.browser import visit
from tests.web.helpers import is_wider_than_its_window, serious_axe_findings

H100 = "NVIDIA H100 80GB HBM3"
THERMAL_SLOWDOWN = 0x20


def fill(local):
    """Job 1 has four ranks, one of them slow, from 29 September to 4 October, with no data on 1 October.

    On the last day 210 small jobs work for an hour each, and job 7 idles for half an hour.
    """
    local.now = MIDNIGHT + DAY
    ranks = [gpu(holds(1, 60, 35 if at == 2 else 100), index=at, name=H100, clock_event_reasons=0) for at in range(4)]
    hot = [*ranks[:2], gpu(holds(1, 60, 20), index=2, name=H100, clock_event_reasons=THERMAL_SLOWDOWN), ranks[3]]
    host = (JobHostUse(job_id="1", cpus_used=7.5, cpus_granted=16, ram_used=90 * GIB, ram_limit=256 * GIB, io_wait=4),)
    days = [(-5, ranks), (-4, ranks), (-2, ranks), (-1, hot), (0, ranks)]
    rollups = [steady(MIDNIGHT + day * DAY, DAY, cards, every=1800, host_use=host) for day, cards in days]
    for hour in range(21):
        cards = [gpu(holds(100 + 10 * hour + at), index=at, name="NVIDIA L4") for at in range(10)]
        rollups.append(steady(MIDNIGHT + hour * HOUR, HOUR, cards, every=1800, node="node2"))
    idler = [process(7, "user7", job(7, name="notebook"))]
    idle = [gpu(holds(7, utilization=0), name="NVIDIA L4")]
    rollups.append(steady(MIDNIGHT + 21 * HOUR, 1800, idle, every=300, node="node2", processes=idler))
    local.state.history.add(list(chain(*rollups)))
    slowed = alert("throttled", 1, index=2, started_at=MIDNIGHT - DAY)
    local.state.alerts.update("node1", [slowed])
    local.state.alerts.update("node2", [alert("idle_holder", 7, node="node2", fix="End it with `scancel 7`.")])


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    settings = Settings(prices=PriceSettings(gpu_hour={"H100": 2.5, "L4": 0.5}))
    with local_app(tmp_path_factory.mktemp("usage"), settings) as local:
        fill(local)
        server = make_server("127.0.0.1", 0, local.app, threaded=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def stat(page, label):
    return page.locator(".stats > div", has=page.get_by_text(label, exact=True))


def test_an_outage_shows_though_the_period_starts_before_the_records(page, url):
    visit(page, f"{url}/usage?since=365d&node=node1")
    expect(stat(page, "No data").locator(".stat")).to_have_text("96")
    expect(stat(page, "Cost")).to_contain_text("1,200.00")
    visit(page, f"{url}/usage?since=365d", reload=False)
    expect(page.locator(".chart .legend")).to_contain_text("Peak14")
    assert serious_axe_findings(page) == []
    page.get_by_label("Month", exact=True).select_option(label="August 2024")
    expect(page.get_by_text("Nothing was recorded in this period")).to_be_visible()
    assert page.locator(".stats").count() == 0


def test_the_biggest_waster_comes_first_from_beyond_the_first_page_and_in_the_next_grouping(page, url):
    visit(page, f"{url}/usage?by=job")
    first = page.locator("tbody tr").first
    assert (page.locator("tbody tr").count(), page.get_by_role("link", name="notebook").count()) == (200, 0)
    page.get_by_role("button", name="Wasted").click()
    expect(first).to_contain_text("notebook")
    page.set_viewport_size({"width": 390, "height": 800})
    expect(first.get_by_text("7 · user7")).to_be_visible()
    assert not is_wider_than_its_window(page)
    page.get_by_role("group", name="Group by").get_by_role("link", name="Node").click()
    expect(first.get_by_role("link")).to_have_text("node2")


def test_a_period_is_picked_and_follows_a_row_to_the_export_and_the_job(page, url):
    visit(page, f"{url}/usage")
    page.get_by_label("Month", exact=True).select_option(label="September 2024")
    expect(stat(page, "Held").locator(".stat")).to_have_text("192")
    for label in ("First day", "Last day"):
        page.get_by_label(label).fill("2024-09-30")
    page.get_by_role("button", name="Show").click()
    expect(stat(page, "Held").locator(".stat")).to_have_text("96")
    page.get_by_role("link", name="user1").click()
    expect(page).to_have_url(f"{url}/usage?since=2024-09-30&until=2024-10-01&by=job&user=user1")
    with page.expect_download() as download:
        page.get_by_role("link", name="Export CSV").click()
    (row,) = csv.DictReader(download.value.path().read_text(encoding="utf-8-sig").splitlines())
    assert ("user-user1" in download.value.suggested_filename, row["filter"]) == (True, "user=user1")
    page.get_by_role("link", name="train").click()
    expect(page.get_by_text(re.compile("Sep 30.* 00:00 to Oct 1"))).to_be_visible()


def test_a_jobs_page_has_a_verdict_and_each_rank_with_its_throttling(page, url):
    visit(page, f"{url}/jobs/1")
    expect(page.locator(".job-verdict")).to_contain_text("The job held 4 GPUs (H100 80GB HBM3) for 6 days")
    expect(stat(page, "CPU cores")).to_contain_text("7.5of 16 granted")
    chart = page.locator(".chart", has_text="Utilization of each GPU")
    for text in ("node1 GPU 1100%", "node1 GPU 235%", "hardware slowdown: node1 GPU 2", "Clocks held down"):
        expect(chart.locator(".legend")).to_contain_text(text)
    assert serious_axe_findings(page) == []
    visit(page, f"{url}/jobs/7?range=6h", reload=False)
    expect(page.get_by_text("Next time, let the program exit")).to_be_visible()
    assert "scancel" not in page.locator("main").inner_text()
    chosen = page.get_by_role("group", name="Time range").locator("[aria-current]")
    expect(chosen).to_have_text("6h")
    visit(page, f"{url}/jobs/7?range=90d", reload=False)
    expect(page.get_by_text("Showing 30d in place of “90d”")).to_be_visible()
