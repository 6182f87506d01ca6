"""Remakes the README's pictures from the demo: `python -m scripts.screenshots`.

With `--all FOLDER`, it photographs every page instead, in both themes, as on a phone and on a desktop.
"""

import argparse
import html
import io
import itertools
import tempfile
import time
from pathlib import Path

from PIL import Image

from tests.support.browser import chromium, demo_pages, tab, visit
from tests.support.daemons import Daemon
from tests.support.system import GPUWATCH, ROOT
from tests.support.terminal import Terminal

IMAGES = ROOT / "docs/images"
TERMINAL_TEXT, TERMINAL_BACKGROUND = "#d8dee9", "#14171c"
TERMINAL_COLOURS = {"red": "#ff7b72", "green": "#7ee787", "brown": "#e3b341", "blue": "#79c0ff", "cyan": "#76e3ea"}


def save(screenshot, name):
    # A palette takes a third of the room, and the pictures have few colours.
    picture = Image.open(io.BytesIO(screenshot)).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=3).save(IMAGES / name, optimize=True)


def photograph_top(browser, demo):
    """Runs `top` in a pseudo-terminal on the demo's node with the stray, and has the browser draw that screen."""
    with Terminal([*GPUWATCH, "top", "--url", demo.url, "--interval", "1"], columns=118, rows=32) as top:
        top.wait_for("NODE")
        top.press("/darknet\r")
        top.wait_for("1 node,")
        top.press("\r")
        top.wait_for("STRAY")
        end = time.monotonic() + 65  # for the sparklines
        while time.monotonic() < end:
            top.read(0.2)
        cells = [[top.screen.buffer[y][x] for x in range(top.screen.columns)] for y in range(top.screen.lines)]

    def span(cell):
        colours = TERMINAL_COLOURS.get(cell.fg, TERMINAL_TEXT), TERMINAL_BACKGROUND
        colour, background = reversed(colours) if cell.reverse else colours
        style = (
            f"display:inline-block;width:1ch;color:{colour};background:{background};" + "font-weight:bold;" * cell.bold
        )
        return f'<span style="{style}{"text-decoration:underline" * cell.underscore}">{html.escape(cell.data)}</span>'

    screen = "\n".join("".join(map(span, row)) for row in cells)
    style = f"display:inline-block;padding:12px;font:15px/1.3 monospace;background:{TERMINAL_BACKGROUND}"
    with tab(browser, 1440) as page:
        page.set_content(f'<pre style="{style}">{screen}</pre>')
        save(page.locator("pre").screenshot(), "top.png")


def photograph_all(browser, demo, folder):
    for theme, width in itertools.product(["light", "dark"], [390, 1440]):
        with tab(browser, width, color_scheme=theme) as page:
            for name, path in demo_pages(demo).items():
                visit(page, f"{demo.url}/{path}", reload=False)
                page.screenshot(path=folder / f"{name}-{theme}-{width}.png", full_page=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", type=Path, metavar="FOLDER", dest="folder")
    folder = parser.parse_args().folder
    with (
        tempfile.TemporaryDirectory() as scratch,
        Daemon("demo", Path(scratch), "--nodes", 10) as demo,
        chromium() as browser,
    ):
        if folder:
            photograph_all(browser, demo, folder)
            return
        with tab(browser, 1440, 1052) as page:
            visit(page, demo.url)
            save(page.screenshot(), "overview.png")
        photograph_top(browser, demo)


if __name__ == "__main__":
    main()
