"""A job on two nodes, one of which is late, then silent, and then back without it."""

import gzip
import re
import time

import msgspec
from playwright.sync_api import expect

from gpuwatch.model.batch import INGEST_PATH, Batch, Sender, SpoolRecord
from tests.store.building import gpu, holds, report, steady
from tests.support.browser import visit
from tests.support.daemons import Daemon
from tests.support.system import GPUWATCH, run_gpuwatch, wait_for
from tests.support.terminal import Terminal
from tests.web.helpers import serious_axe_findings


def push(hub, node, pids, since, until, interval=300):
    """Each pid is a job of user1's, with 10 GiB of a GPU of its own. A pid of None leaves the GPU empty."""
    cards = [gpu(*[holds(pid)] * bool(pid), index=at, uuid=f"GPU-{node}{at}") for at, pid in enumerate(pids)]
    record = SpoolRecord(rollups=tuple(steady(since, until - since, cards, node=node)))
    batch = Batch(
        sender=Sender(node=node, agent_id=node, version="0", push_interval=interval),
        sent_at=time.time(),
        report=report(until, cards, node=node),
        firing=(),
        spool_records=(msgspec.Raw(msgspec.msgpack.encode(record)),),
    )
    body = gzip.compress(msgspec.msgpack.encode(batch))
    assert hub.request("POST", INGEST_PATH, hub.ingest_token, body=body).status == 200


def test_what_is_on_a_silent_node_is_unknown_on_every_screen(page, tmp_path):
    now = int(time.time()) // 20 * 20
    with Daemon("hub", tmp_path, config='[hub]\nnode_down_after = "1s"') as hub:
        push(hub, "alive", [1] * 8, now - 1800, now)
        push(hub, "silent", [1] * 7 + [2], now - 1800, now - 600, interval=0.2)
        wait_for(lambda: not hub.json("/api/v1/nodes/silent")["up"])
        main, memory = page.locator("main"), page.locator(".chart", has_text="The peak of").locator(".legend")

        visit(page, f"{hub.url}/jobs/1?from={now - 1800}&to={now}")
        expect(page.locator(".notice")).to_contain_text("1 node is not reporting: silent (last report")
        expect(main).to_contain_text("15 on 2 nodes")
        expect(memory).to_contain_text(re.compile(r"summed\s*reached 150\sGiB by \d\d:\d\d"))
        expect(memory).to_contain_text("Unknown: no readings from silent")
        ranks = page.locator(".chart", has_text="Utilization of each GPU").locator(".legend li")
        expect(ranks.filter(has_text="alive GPU 0").locator("b")).to_have_text("90%")
        expect(ranks.filter(has_text="silent GPU 0").locator("b")).to_have_text(re.compile(r"^90% at \d\d:\d\d$"))
        assert serious_axe_findings(page) == []

        visit(page, f"{hub.url}/users/user1?from={now - 300}&to={now}", reload=False)
        expect(page.locator(".stats").first).to_contain_text(re.compile(r"8 to 16.*Unknown\s*at least 80\sGiB"))
        expect(memory).to_contain_text("Without silent: no readings in this range")

        visit(page, f"{hub.url}/", reload=False)
        page.get_by_role("link", name=re.compile("silent GPU ?7.*was user1")).click()
        expect(page.get_by_role("group", name="Jobs at the last report").locator("tbody tr")).to_have_count(1)
        expect(page.locator(".chart", has_text="Temperature")).to_contain_text(re.compile(r"60\s°C at \d\d:\d\d"))
        page.get_by_role("link", name="silent", exact=True).first.click()
        jobs = page.get_by_role("group", name="Jobs at the last report").locator("tbody tr")
        expect(jobs).to_have_count(2)
        jobs.filter(has_text="GPU 7").get_by_role("link").first.click()
        expect(page.locator("h1 .tag")).to_have_text("Unknown")
        expect(main).not_to_contain_text("running for")

        status = run_gpuwatch("status", "--url", hub.url, "--user", "user1").stdout
        assert "unknown, last used by user1" in status and "No problems found." not in status
        with Terminal([*GPUWATCH, "top", "--url", hub.url], {}) as top:
            top.wait_for("not reporting (last used by user1)")
            top.press("j\r")
            top.wait_for("The processes are unknown", "Slurm job 2 train  was on GPU 7")

        # The node was only cut off, and its job 1 went on for a while. This fall is real.
        push(hub, "silent", [1] * 7 + [None], now - 600, now - 300)
        push(hub, "silent", [None] * 8, now - 300, now)
        page.reload()
        expect(page.locator("h1 .tag")).to_have_text("Ended")
        visit(page, f"{hub.url}/jobs/1?from={now - 1800}&to={now}", reload=False)
        expect(memory).to_contain_text(re.compile(r"summed\s*80\sGiB"))
        expect(main).not_to_contain_text(re.compile("no readings from|not reporting:"))
        page.close()


def test_the_latest_step_waits_for_the_node_that_has_not_pushed_it(page, hub):
    now = int(time.time()) // 10 * 10
    for user_gpus, legend in ((2, r"late GPU 1\s*10\sGiB"), (8, r"summed\s*160\sGiB")):
        start = now - 1000 * user_gpus
        push(hub, "early", [1] * user_gpus, start, start + 300)
        push(hub, "late", [1] * user_gpus, start, start + 290)
        visit(page, f"{hub.url}/users/user1?from={start}&to={start + 300}", reload=False)
        chart = page.locator(".chart", has_text="Memory")
        expect(chart.locator(".legend")).to_contain_text(re.compile(legend))
        expect(chart).not_to_contain_text("Unknown")
        plot = chart.locator(".u-over")
        plot.hover(position={"x": plot.bounding_box()["width"] - 2, "y": 20})
        expect(chart.locator(".legend")).not_to_contain_text("GiB")
