"""Findings, tables and warnings in a terminal. Colour goes only to a terminal, and never with NO_COLOR."""

import getpass
import os
import shutil
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

import click

from gpuwatch.model.finding import Alert, Finding
from gpuwatch.model.kinds import title_of
from gpuwatch.text import listed, natural_order, printable

SEVERITY_COLOURS = {"critical": "red", "warning": "yellow", "info": "blue"}
_MAX_LINE_COLUMNS = 110  # longer lines are hard to read on a wide terminal
_MAX_NODES_NAMED = 3


def styled(text: str, colour: str | None = None, *, bold: bool = False, dim: bool = False) -> str:
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return click.style(text, fg=colour, bold=bold or None, dim=dim or None)


def paragraph(text: str, indent: str = "  ") -> str:
    """Wrapped for a terminal; one line for a pipe, so that grep finds it whole."""
    if not sys.stdout.isatty():
        return indent + printable(text)
    width = min(shutil.get_terminal_size().columns, _MAX_LINE_COLUMNS)
    return textwrap.fill(
        printable(text),
        max(width, 40),
        initial_indent=indent,
        subsequent_indent=" " * len(indent),
        break_long_words=False,
        break_on_hyphens=False,
    )


def finding_lines(finding: Finding, where: str = "", *, evidence: bool = False) -> list[str]:
    severity = styled(finding.severity.upper(), SEVERITY_COLOURS[finding.severity], bold=True)
    title = styled(printable(title_of(finding.kind)), bold=True)
    lines = [f"{severity} {title}  {styled(printable(where), dim=True)}".rstrip(), paragraph(finding.summary)]
    if evidence:
        lines += [paragraph(line, "  - ") for line in finding.evidence]
    return [*lines, paragraph(finding.fix, "  Fix: ")]


def notice_texts(alerts: Iterable[Alert], name_nodes: bool) -> list[str]:
    """The alerts that are only notices, each said once however many nodes it is true of."""
    nodes = defaultdict(list)
    for alert in sorted(alerts, key=lambda alert: natural_order(alert.node)):
        if alert.is_notice:
            nodes[f"{alert.summary} {alert.fix}"].append(alert.node)
    if not name_nodes:
        return list(nodes)
    # `top` fetches only the first page of alerts, so the other nodes are not counted.
    return [
        f"On {listed(names) if len(names) <= _MAX_NODES_NAMED else f'{names[0]} and other nodes'}: {text}"
        for text, names in nodes.items()
    ]


def table_lines(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    cells = [header, *(list(map(printable, row)) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def local_time(seconds: float, layout: str = "%Y-%m-%d %H:%M %Z") -> str:
    return time.strftime(layout, time.localtime(seconds))


def warn(text: str) -> None:
    click.echo(f"gpuwatch: warning: {printable(text)}", err=True)


def current_user() -> str | None:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's uid may have no name
        return None
