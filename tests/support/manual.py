"""The commands of the manual's pages, as they are written."""

import re

from tests.support.system import ROOT


def commands(heading, replacing=None, page="deploy.md"):
    """The commands of the first shell block under a heading. `replacing` fills in the page's placeholders."""
    text = (ROOT / "docs" / page).read_text()
    block = re.search(rf"^#+ {re.escape(heading)}\n(?:(?!^#).)*?^```bash\n(.*?)^```", text, re.S | re.M)
    assert block, f"docs/{page} has no commands under {heading!r}"
    script = block[1]
    for written, ours in (replacing or {}).items():
        assert written in script, f"{written!r} is no longer under {heading!r}"
        script = script.replace(written, ours)
    return re.split(r"\n(?=\S)", script.strip())  # an indented line continues a command
