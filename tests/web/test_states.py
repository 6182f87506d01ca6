"""The dashboard in real Chromium, on real hubs and agents that are locked, empty, restarted or fed hostile text."""

import re
import time
from types import SimpleNamespace

import msgspec
import pytest
from playwright.sync_api import expect

from gpuwatch.alerts.silences import belongs_to
from gpuwatch.demo import incidents
from gpuwatch.demo.cards import V100
from gpuwatch.demo.cluster import build_cluster
from gpuwatch.demo.healthy import working
from gpuwatch.demo.node import SimulatedNode
from gpuwatch.demo.runs import SimulatedRun, Use, constant
from gpuwatch.model.kinds import LIVE_KINDS
from gpuwatch.text import GIB
from tests.nvml_stub.node import StubNode, read_recording
from tests.support.browser import visit
from tests.support.daemons import HURRIED, Daemon
from tests.support.system import RECORDINGS, free_port, run_gpuwatch
from tests.web.helpers import forgive_failed_requests, is_wider_than_its_window, push, serious_axe_findings

DARKNET = RECORDINGS / "placement/darknet.jsonl.gz"
READ_TOKEN = "read-token-for-the-dashboard-test"
PROXY_SECRET = "secret-that-the-proxy-shares"
BEHIND_A_PROXY = f"""
[server]
trusted_proxies = ["127.0.0.1"]
user_header = "X-Forwarded-User"
proxy_secret = "{PROXY_SECRET}"
admins = ["root"]
"""


def sign_in(page, user):
    page.set_extra_http_headers({"X-Forwarded-User": user, "X-Gpuwatch-Proxy-Secret": PROXY_SECRET})


def darknet_node(name="lab"):
    return SimulatedNode(name, V100, "none", [incidents.darknet(V100, time.time())])


def test_a_link_survives_logging_in_and_the_login_survives_a_restart(page, tmp_path, complaints):
    config = '[server]\nexternal_url = "http://127.0.0.1/tools/gpus"'
    with Daemon("hub", tmp_path, env={"GPUWATCH_READ_TOKEN": READ_TOKEN}, token=READ_TOKEN, config=config) as hub:
        push(hub, darknet_node())
        visit(page, f"{hub.url}/tools/gpus/alerts/{hub.alerts()[0]['id']}")
        assert serious_axe_findings(page) == []
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("form").get_by_role("alert")).to_contain_text("not valid")
        page.get_by_label("Token").fill(READ_TOKEN)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("Stray context")

        page.get_by_role("link", name="Overview").click()
        expect(page).to_have_url(f"{hub.url}/tools/gpus/")
        expect(page.locator(".tile")).to_have_count(8)
        page.evaluate("window.neverReloaded = true")
        hub.stop()
        expect(page.get_by_text("The server does not answer.")).to_be_visible()
        expect(page.locator(".problem")).to_contain_text("darknet")
        assert serious_axe_findings(page) == []

        hub.start()
        push(hub, darknet_node("second"))
        expect(page.locator(".node-name strong")).to_have_text(["lab", "second"])
        expect(page.get_by_text("The server does not answer.")).to_have_count(0)
        assert page.evaluate("window.neverReloaded")

        page.get_by_role("button", name="Log out").click()
        expect(page.get_by_role("heading", name="Log in")).to_be_visible()
        expect(page.locator("main")).not_to_contain_text("darknet")
        page.close()
    forgive_failed_requests(complaints)


def test_hostile_names_and_command_lines_stay_text(page, tmp_path):
    markup = "<img/src=x/onerror=window.hacked=1>`<b>`\"'&amp;"
    name = markup.replace("/", "\t") + "W" * 200
    uses = (Use(0, constant(V100.context)), working(3, 9 * GIB))
    command = f"./<marquee> <script>window.hacked=1</script> {markup} {'W' * 300}"
    run = SimulatedRun(1, name, command, (3,), (uses,), time.time() - 3600, 4242)
    node = SimulatedNode("<i>lab #1?%41", V100, "slurm", [lambda _: run])
    with Daemon("hub", tmp_path) as hub:
        push(hub, node)
        page.set_viewport_size({"width": 390, "height": 900})

        def check(words):
            expect(page.locator("main")).to_contain_text(words)
            assert page.locator("main").locator("img, script, marquee").count() == 0
            assert page.evaluate("window.hacked") is None
            assert not is_wider_than_its_window(page)

        visit(page, hub.url)
        check("<marquee>")
        page.locator(".problem h3 a").click()
        check("Evidence")
        page.get_by_role("link", name="Open GPU 0").click()
        check("Stray: <marquee>")
        page.get_by_role("link", name="<i>lab #1?%41", exact=True).click()
        check("Jobs and GPUs")
        check("<script>window.hacked=1</script>")
        page.locator(".matrix tbody th a").first.click()
        check("Slurm job 4242")
        check("<script>window.hacked=1</script>")
        visit(page, f"{hub.url}/usage?by=job")
        check("onerror=window.hacked=1>")
        page.close()


def test_a_hub_goes_from_empty_to_a_heat_map_with_a_node_down(page, tmp_path):
    with Daemon("hub", tmp_path, config='[hub]\nnode_down_after = "1s"') as hub:
        visit(page, hub.url)
        expect(page.get_by_text(f"gpuwatch agent --hub {hub.url}")).to_be_visible()
        expect(page.get_by_text("Nothing is wrong")).to_have_count(0)
        assert serious_axe_findings(page) == []

        nodes = build_cluster(40, time.time())[4:]
        for node in nodes:
            push(hub, node, ages=[0])
        page.reload()
        expect(page.get_by_text("Nothing is wrong")).to_be_visible()
        expect(page.locator(".cells i")).to_have_count(8 * len(nodes))
        push(hub, darknet_node("a-silent"), ages=[0], interval=0.2)
        expect(page.locator(".problem")).to_contain_text("Node not reporting")
        run_gpuwatch("maintenance", "add", "hpc-03", "--reason", "Fans", "--url", hub.url, "--data-dir", hub.data_dir)
        page.reload()
        expect(page.locator(".cells i.unknown")).to_have_count(8)
        expect(page.locator(".heat-map a[title*='In maintenance'] .mark")).to_have_count(1)
        assert serious_axe_findings(page) == []

        page.locator(".heat-map a").first.focus()
        page.keyboard.press("ArrowRight")
        expect(page.locator(".heat-readout")).to_contain_text(re.compile("hpc-03: 8 . H200"))
        page.keyboard.press("Home")
        page.keyboard.press("Enter")
        expect(page.get_by_text("This node has not reported")).to_be_visible()
        page.close()


def test_missing_samples_are_drawn_as_a_gap(page, tmp_path):
    full = SimulatedNode("lab", V100, "none", [incidents.nearly_full(V100, 0, time.time())])
    are_painted = """shares => {
        const canvas = document.querySelector(".chart canvas"), plot = document.querySelector(".u-over");
        const y = plot.offsetTop + plot.offsetHeight - 8;
        const row = canvas.getContext("2d").getImageData(plot.offsetLeft, y, plot.offsetWidth, 1).data;
        return shares.map(share => row[4 * Math.round(share * plot.offsetWidth) + 3] > 0);
    }"""
    with Daemon("hub", tmp_path) as hub:
        push(hub, full, ages=[*range(3600, 2400, -30), *range(1200, -1, -30)])
        visit(page, f"{hub.url}/nodes/lab/gpus/0?range=1h")
        expect(page.locator(".chart canvas")).to_have_count(5)
        assert page.evaluate(are_painted, [0.15, 0.5, 0.85]) == [True, False, True]
        page.close()


def test_an_agent_says_why_it_has_no_gpus_then_asks_for_its_token_to_silence(page, tmp_path):
    header, frames = read_recording(DARKNET)
    with_stray = max(frames, key=lambda frame: len(frame["gpus"][0]["allocations"]))
    with StubNode(header, [with_stray]) as stub:
        stub.show(with_stray, init_error=9)
        hub = f"127.0.0.1:{free_port()}"
        with Daemon("agent", tmp_path, "--hub", f"http://user1:s3cret@{hub}", env=stub.env | HURRIED) as agent:
            visit(page, agent.url)
            expect(page.get_by_text("No GPU can be read")).to_be_visible()
            expect(page.get_by_text("Nothing is wrong")).to_have_count(0)
            assert serious_axe_findings(page) == []

            stub.show(with_stray)
            expect(page.locator(".tile")).to_have_count(8)
            problem = page.locator(".problem", has_text="darknet")
            problem.get_by_role("button", name="Silence").click()
            expect(page.get_by_role("link", name="Its hub", exact=True)).to_have_attribute("href", f"http://{hub}")
            page.get_by_label("Token").fill(agent.token)
            page.keyboard.press("Enter")
            expect(problem).to_contain_text("Silenced")
            page.close()


def test_a_replay_is_marked_and_tells_time_by_the_recording(page, tmp_path):
    page.clock.set_system_time("2040-01-01")
    with Daemon("replay", tmp_path, RECORDINGS / "placement/ddp-strays.jsonl.gz", "--serve") as replay:
        visit(page, replay.url)
        expect(page.get_by_text("This is a recording")).to_be_visible()
        expect(page.locator(".problem-head")).to_contain_text(re.compile(r"for \d+\s(s|min)"))
        page.locator(".tile").first.click()
        expect(page.locator(".legend", has_text="Capacity")).to_contain_text("Stray: 7 processes")
        page.close()


@pytest.mark.parametrize("minutes", [3, 200])
def test_a_replays_charts_open_on_the_whole_recording(page, tmp_path, minutes):
    end, step = 1_800_000_000, minutes
    node = SimulatedNode("lab", V100, "none", [incidents.darknet(V100, end - 4 * 3600)])
    snapshots = [node.snapshot(moment, moment - step) for moment in range(end - 60 * minutes, end + 1, step)]
    header = {"format": "gpuwatch-recording", "version": 1, "node": "lab"}
    (file := tmp_path / "lab.jsonl").write_bytes(msgspec.json.Encoder().encode_lines([header, *snapshots]))
    with Daemon("replay", tmp_path, file, "--serve") as replay:
        asked = []
        page.on("request", lambda request: "/history/" in request.url and asked.append(request.url))
        for path in ("nodes/lab", "nodes/lab/gpus/0", "users/user1", f"alerts/{replay.alerts()[0]['id']}"):
            visit(page, f"{replay.url}/{path}")
            expect(page.locator(".chart canvas").first).to_be_visible()
        assert len(asked) >= 4
        for url in asked:
            times = page.request.get(url).json()["times"]
            assert (times[0], times[-1]) == pytest.approx((end - 60 * minutes, end), abs=max(60, 2 * step)), url
        page.close()


def test_a_replay_shows_the_alert_and_the_death_that_were_over_by_its_end(page, tmp_path):
    with Daemon("replay", tmp_path, RECORDINGS / "memory/card-leak.jsonl.gz", "--serve") as replay:
        visit(page, replay.url)
        expect(page.locator("section", has_text="Earlier in the recording")).to_contain_text("Memory about to run out")
        expect(page.get_by_text("Nothing is wrong")).to_have_count(0)
        expect(page.get_by_role("group", name="Post-mortems")).to_contain_text("job.py")
        page.locator(".tile").click()
        legend = page.locator(".legend", has_text="Capacity")
        expect(legend).to_contain_text(re.compile(r"pid 1152\s*reached 139\.8"))
        expect(page.get_by_role("group", name="Post-mortems")).to_contain_text("job.py")
        page.close()


def test_a_user_named_by_a_proxy_sees_what_is_theirs_and_why_charts_are_missing(page, tmp_path):
    config = f'{BEHIND_A_PROXY}\n[history]\nprometheus = "http://127.0.0.1:{free_port()}"'
    with Daemon("hub", tmp_path, config=config) as hub:
        push(hub, darknet_node())
        (owner,) = hub.alerts()[0]["users"]
        sign_in(page, owner)
        visit(page, hub.url)
        expect(page.get_by_text("Yours: 1")).to_be_visible()
        page.locator(".problem").get_by_role("button", name="Silence").click()
        page.get_by_label("Every alert of yours on lab").check()
        page.get_by_role("dialog").get_by_role("button", name="Silence").click()
        expect(page.locator(".problem")).to_contain_text("Silenced")
        assert [silence["author"] for silence in hub.json("/api/v1/silences")["silences"]] == [owner]

        page.get_by_role("banner").get_by_role("link", name=owner).click()
        expect(page.locator(".notice", has_text="Prometheus")).to_be_visible()
        visit(page, f"{hub.url}/nodes/lab/gpus/0")
        expect(page.locator(".notice", has_text="Prometheus")).to_be_visible()
        page.close()


def test_silence_is_offered_only_where_the_server_would_allow_it(page, tmp_path):
    with Daemon("hub", tmp_path, config=BEHIND_A_PROXY) as hub:
        push(hub, darknet_node())
        (alert,) = hub.alerts()
        for user, offers in [(alert["users"][0], 1), ("someone-else", 0), ("root", 1)]:
            sign_in(page, user)
            for path in ("", f"alerts/{alert['id']}"):
                visit(page, f"{hub.url}/{path}")
                expect(page.locator("main")).to_contain_text("Stray context")
                assert page.get_by_role("button", name="Silence").count() == offers, (user, path)

        sign_in(page, "someone-else")
        visit(page, f"{hub.url}/silences")
        page.get_by_role("button", name="New silence").click()
        expect(page.get_by_role("dialog").get_by_label("User")).to_be_disabled()

        alerts = [{"kind": kind, "users": users} for kind in LIVE_KINDS for users in ((), ("a",), ("b",), ("a", "b"))]
        judge = """async alerts => {
            const { belongsTo } = await import("/static/lib/findings.js");
            return alerts.map(alert => belongsTo(alert, "a"));
        }"""
        assert page.evaluate(judge, alerts) == [belongs_to(SimpleNamespace(**alert), "a") for alert in alerts]
        page.close()
