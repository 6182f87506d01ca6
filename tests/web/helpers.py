"""Checks that several of the dashboard's tests share, and a way to put nodes on a real hub."""

import gzip
import time

import msgspec
import pytest
from playwright.sync_api import expect

from gpuwatch.config.settings import Settings
from gpuwatch.demo.feed import SimulatedAgent
from gpuwatch.model.batch import INGEST_PATH
from tests.support.browser import visit
from tests.support.system import ROOT

AXE = ROOT / "node_modules/axe-core/axe.min.js"


def serious_axe_findings(page):
    if not AXE.exists():
        pytest.skip("axe-core is not installed: run npm ci")
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE.read_text())
    violations = page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]
    return [
        f"{violation['id']}: {node['html'][:200]}"
        for violation in violations
        if violation["impact"] in ("serious", "critical")
        for node in violation["nodes"]
    ]


def is_wider_than_its_window(page):
    return page.evaluate("document.documentElement.scrollWidth > document.documentElement.clientWidth")


def words_split_across_lines(page):
    """Long names may break anywhere, so a column too narrow for the font breaks a plain word too."""
    return page.evaluate("""() => {
        const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
        const range = new Range(), split = [];
        for (let text; (text = texts.nextNode()); ) {
            for (const word of text.data.matchAll(/(?<!\\S)[A-Za-z]{2,15}(?!\\S)/g)) {
                range.setStart(text, word.index);
                range.setEnd(text, word.index + word[0].length);
                const lines = new Set([...range.getClientRects()].map(box => box.top));
                if (lines.size > 1 && text.parentElement.offsetWidth > 1) split.push(word[0]);
            }
        }
        return split;
    }""")


def forgive_failed_requests(complaints):
    """Chromium logs every refused or unanswered request, whatever the page makes of it."""
    complaints[:] = [text for text in complaints if not text.startswith("Failed to load resource")]


def log_in(page, hub, path):
    visit(page, f"{hub.url}/login?next={path}")
    page.get_by_label("Token").fill(hub.token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Log out")).to_be_visible()


def push(hub, node, ages=range(600, -1, -20), interval=300):
    """Reports a simulated node as its agent would, sampled that many seconds ago."""
    now = time.time()
    batch = SimulatedAgent(node, Settings(), interval).batch([now - age for age in ages])
    body = gzip.compress(msgspec.msgpack.encode(batch))
    response = hub.request("POST", INGEST_PATH, hub.ingest_token, body=body)
    assert response.status == 200, response.data
