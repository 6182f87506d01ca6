"""The dashboard's files, without a browser."""

import re

from benchmarks.dashboard import TARGET_KB, first_page_kb
from tests.support.system import ROOT

WEB = ROOT / "web"


def imported_by(module):
    """Directly or not. A module fetched later with `import()` does not count."""
    found, unread = set(), [module]
    while unread:
        current = unread.pop()
        for name in re.findall(r'\bfrom ?"(\.[^"]+\.js)"', current.read_text()):
            if (path := (current.parent / name).resolve()) not in found:
                found.add(path)
                unread.append(path)
    return found


def test_the_page_preloads_exactly_the_modules_that_the_overview_needs():
    preloaded = re.findall(r'rel="modulepreload" href="static/([^"]+)"', (WEB / "index.html").read_text())
    assert sorted(preloaded) == sorted(str(path.relative_to(WEB)) for path in imported_by(WEB / "main.js"))
    assert "vendor/preact.js" in preloaded
    assert "vendor/uplot.js" not in preloaded


def test_the_first_page_stays_small():
    assert 10 < first_page_kb() < TARGET_KB
