"""The hub's alert about a job on several nodes, as the dashboard shows it."""

from playwright.sync_api import expect

from tests.support.browser import visit
from tests.support.daemons import Daemon
from tests.support.distributed import frames, write_recording


def test_a_stall_across_nodes_is_one_problem(page, tmp_path):
    nodes = [["spins", "spins"], ["spins", "stopped in a kernel"]]
    paths = [write_recording(tmp_path / f"{n}.jsonl", n, frames(n, (700, ranks))) for n, ranks in enumerate(nodes)]
    with Daemon("replay", tmp_path / "replay", *paths, "--serve") as replay:
        visit(page, replay.url)
        problem = page.locator(".problem")
        expect(problem).to_have_count(1)
        expect(problem).to_contain_text("rank 3 (pid 103) on node-1")
        expect(problem).to_contain_text("GPUs on 2 nodes held with no progress")
        expect(problem).not_to_contain_text("The same goes for")

        visit(page, f"{replay.url}/nodes/node-0")
        expect(problem).to_have_count(1)
        expect(problem).to_contain_text("Stalled job")
        page.goto("about:blank")
