"""How soon the overview is usable, and how large the dashboard's files are: `python -m benchmarks.dashboard`.

Each load is the first of a new browser profile, so nothing is cached. A real agent, on the NVML stub,
serves the 8 GPUs and the demo serves the 8,000. Both keep sampling.
"""

import gzip
import re
import statistics
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.nvml_stub.node import StubNode, read_recording
from tests.support.browser import chromium, tab
from tests.support.daemons import Daemon
from tests.support.system import RECORDINGS, ROOT, wait_for

LOADS = 7
TARGET_KB = 150  # for the first page, gzipped

# Usable: the problems and every GPU are in the document, and the frame that shows them has been drawn.
WATCH = """
window.usableAfter = new Promise((resolve) => {
  const observer = new MutationObserver(() => {
    if (!document.querySelector(".problem") || document.querySelectorAll(".tile, .cells i").length < %d) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now() / 1000)));
  });
  observer.observe(document, { childList: true, subtree: true });
});
"""


@contextmanager
def agent_with_a_stray(folder):
    header, frames = read_recording(RECORDINGS / "placement/darknet.jsonl.gz")
    frame = max(frames, key=lambda frame: len(frame["gpus"][0]["allocations"]))
    with StubNode(header, [frame]) as stub:
        stub.show(frame)
        with Daemon("agent", folder, env=stub.env | {"GPUWATCH_PLACEMENT_MISPLACED_AFTER": "1"}) as agent:
            wait_for(agent.alerts, 120, "the stray's alert")
            yield agent


def large_demo(folder):
    return Daemon("demo", folder, "--nodes", 1000)


# GPUs, target in seconds, and what serves them.
CASES = ((8, 1, agent_with_a_stray), (8000, 2, large_demo))


def seconds_until_usable(browser, url, gpus):
    with tab(browser) as page:
        page.add_init_script(WATCH % gpus)
        page.goto(url, wait_until="commit")
        return page.wait_for_function("window.usableAfter").json_value()


def report(name, figure, target, unit, note):
    print(f"{name}: {figure:.3g} {unit} ({note}); target {target} {unit}{'' if figure <= target else ': MISSED'}")
    return figure <= target


def first_page_kb():
    """The page and all that it names, each gzipped as the server does. A test holds its list of modules complete."""
    page = ROOT / "web/index.html"
    names = re.findall(r'(?:href|src)="static/([^"]+)"', page.read_text())
    files = [page, *(ROOT / "web" / name for name in set(names))]
    return sum(len(gzip.compress(file.read_bytes(), compresslevel=1)) for file in files) / 1000


def main():
    met = [report("the first page's files", first_page_kb(), TARGET_KB, "KB", "gzipped")]
    with chromium() as browser:
        for gpus, target, start in CASES:
            with tempfile.TemporaryDirectory() as folder, start(Path(folder)) as server:
                times = [seconds_until_usable(browser, server.url, gpus) for _ in range(LOADS)]
            note = f"median of {LOADS}, from {min(times):.2f} to {max(times):.2f}"
            met.append(report(f"overview of {gpus:,} GPUs", statistics.median(times), target, "s", note))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
