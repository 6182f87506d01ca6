"""One long replay: a flapping card, then a leak that fills it, and then a driver that is gone."""

import gzip
import json
import re

import pytest
from playwright.sync_api import expect

from gpuwatch.text import GIB
from tests.support.browser import visit
from tests.support.daemons import Daemon
from tests.support.system import RECORDINGS, run_gpuwatch

LEAK = RECORDINGS / "memory/card-leak.jsonl.gz"
DAY = 86400
FLAPS = 110
PEAK = r"139\.8\sGiB"


def write_recording(path):
    header, *leak = map(json.loads, gzip.decompress(LEAK.read_bytes()).splitlines())
    # The recording ends more than a year ago, and its first alerts are older than a daemon would keep.
    shift = 1_700_000_000 - leak[0]["time"]
    for snapshot in leak:
        snapshot["time"] += shift
        for process in snapshot["processes"]:
            process["start_time"] += shift
    empty, (card,) = leak[-1], leak[-1]["gpus"]
    lost = {key: card[key] for key in ("index", "uuid", "name", "pci_bus_id")} | {"fault": "lost"}
    states = ([lost] * 3 + [card] * 5) * FLAPS
    flaps = [empty | {"time": leak[0]["time"] - 40 * DAY + 30 * n, "gpus": [gpu]} for n, gpu in enumerate(states)]
    problem = {"reason": "no_driver", "message": "The driver is not loaded."}
    gone = [{"time": empty["time"] + 10 * n, "gpus": [], "processes": [], "driver_problem": problem} for n in (1, 2)]
    path.write_text("".join(json.dumps(line) + "\n" for line in (header, *flaps, *leak, *gone)))
    return path


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    with Daemon("replay", folder, write_recording(folder / "long.jsonl"), "--serve") as daemon:
        yield daemon


def drawn_areas(page, history):
    """The top edge of each process's area, in bytes, as the chart is given it."""
    return page.evaluate(
        """async (history) => {
            const module = (name) => import(new URL(name, document.querySelector("link[href$='lib/ui.js']").href));
            const [{ memorySeries }, { layers }] = await Promise.all(
                ["../charts/process-memory.js", "../charts/options.js"].map(module));
            const drawn = layers({ history, series: memorySeries({ history, alerts: [] }) });
            return Object.fromEntries(drawn.map((layer) => [layer.series.label, layer.values]));
        }""",
        history,
    )


def test_a_process_that_filled_its_card_is_drawn_and_stated_at_its_peak(page, replay):
    (death,) = replay.json("/api/v1/postmortems")["postmortems"]
    job, gpu = death["victim"]["job"]["id"], "nodes/node-01/gpus/0"
    for path in (f"alerts/postmortems/{death['id']}", f"{gpu}?range=1h", f"{gpu}?range=30d", f"jobs/{job}?range=7d"):
        visit(page, f"{replay.url}/{path}", reload=False)
        expect(page.locator("figcaption:has-text('Memory') ~ .legend li").first).to_contain_text(re.compile(PEAK))
    expect(page.locator(".stats", has_text="Peak memory")).to_contain_text(re.compile(PEAK))
    visit(page, f"{replay.url}/nodes/node-01?range=7d", reload=False)
    expect(page.locator(".legend").first).to_contain_text(re.compile(PEAK))

    for since in ("1h", "30d"):
        (edge,) = drawn_areas(page, replay.json("/api/v1/history/gpu", node="node-01", gpu=0, since=since)).values()
        assert [height for height in edge if height][-1] / GIB == pytest.approx(139.8, abs=0.05)

    # Two processes took turns within one step, beside a steady one. Together they never held more than 70.
    turns = [("first", 20, 50), ("second", 30, 60), ("steady", 10, 10)]
    history = {
        "times": [0],
        "gpu": {"memory_total": 80, "readings": {"memory_used": {"mean": [60], "max": [70]}}},
        "processes": [{"name": name, "memory": [mean], "peak_memory": [peak]} for name, mean, peak in turns],
    }
    assert drawn_areas(page, history) == {"first": [0], "second": [60], "steady": [70]}


def test_a_replay_that_ends_with_no_gpu_leads_to_all_its_alerts_and_to_the_gpus_page(page, replay):
    visit(page, replay.url)
    expect(page.get_by_text("No GPU can be read at the end of the recording")).to_be_visible()
    expect(page.get_by_text("The agent keeps trying")).to_have_count(0)
    recorded = page.locator("section", has_text="Earlier in the recording")
    expect(recorded).to_contain_text("only the latest 100")
    recorded.get_by_role("link", name="node-01 · GPU 0").first.click()
    expect(page.locator("h1")).to_have_text("GPU 0")
    expect(page.locator("main")).to_contain_text("node-01 no longer reports this GPU")
    expect(page.get_by_role("group", name="Post-mortems")).to_contain_text("job.py")

    page.go_back()
    page.get_by_role("link", name="Earlier alerts").click()
    expect(page.locator("h1")).to_have_text("Alerts")
    expect(page.locator("tbody tr")).to_have_count(FLAPS + 1 - 100)  # the other one is the leak's

    visit(page, f"{replay.url}/nodes/node-01/gpus/5", reload=False)
    expect(page.get_by_text("No such GPU")).to_be_visible()


def test_report_counts_back_from_the_end_of_a_replay(replay):
    def report(*arguments):
        result = run_gpuwatch("report", "--url", replay.url, "--json", *arguments)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    week = report()
    assert week["until"] == pytest.approx(replay.json("/api/v1/session")["now"], abs=3600)
    assert week["rows"][0]["held_hours"] > 0
    assert report("--since", "1h")["rows"][0]["held_hours"] == week["rows"][0]["held_hours"]
