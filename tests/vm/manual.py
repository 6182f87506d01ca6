"""The commands of docs/deploy.md, as they are written."""

import re

from tests.support.system import ROOT


def commands(heading, replacing=None):
    """The commands of the first shell block under a heading. `replacing` fills in the page's placeholders."""
    page = (ROOT / "docs/deploy.md").read_text()
    block = re.search(rf"^#+ {re.escape(heading)}\n(?:(?!^#).)*?^```bash\n(.*?)^```", page, re.S | re.M)
    assert block, f"docs/deploy.md has no commands under {heading!r}"
    script = block[1]
    for written, ours in (replacing or {}).items():
        assert written in script, f"{written!r} is no longer under {heading!r}"
        script = script.replace(written, ours)
    return re.split(r"\n(?=\S)", script.strip())  # an indented line continues a command
