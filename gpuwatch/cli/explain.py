"""gpuwatch explain"""

import io
import re
import sys
from collections.abc import Iterator

import click
import msgspec

from gpuwatch.cli.options import json_option
from gpuwatch.cli.terminal import SEVERITY_COLOURS, paragraph, styled
from gpuwatch.errors import UserError
from gpuwatch.explain.diagnose import diagnose_stream
from gpuwatch.model.finding import Finding
from gpuwatch.model.kinds import title_of

NOTHING_FOUND = (
    "No failure found: this text shows no error that ended a job, and no problem with a GPU. If a job did fail, its "
    "error went elsewhere: to its other output file, another rank's log or the scheduler's record."
)
_EMPTY = "The input is empty. "
_QUOTE = re.compile(r"line (\d+): (.*)", re.DOTALL)


@click.command("explain")
@click.argument("file", metavar="FILE|-")
@json_option
def command(file: str, as_json: bool) -> None:
    """Say why a GPU job failed, from its log or a pasted table.

    Takes logs, dmesg, command lines, variables, deviceQuery, gpustat, nvitop and nvidia-smi, alone or together.
    With `-` it reads standard input. It needs no GPU and sends nothing anywhere.
    """
    if file == "-" and sys.stdin and sys.stdin.isatty():
        click.echo("Paste the text, then press Ctrl-D (on Windows, Ctrl-Z and Enter).", err=True)
    try:
        with click.open_file(file, "rb") as stream:
            is_empty = hasattr(stream, "peek") and not stream.peek(1)
            findings, _, note = diagnose_stream(io.BytesIO() if is_empty else stream)
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror or error}") from None
    if as_json:
        click.echo(msgspec.json.encode({"findings": findings} | ({"note": note} if note else {})))
        return
    blocks = ["\n".join(_lines(rank, finding)) for rank, finding in enumerate(findings, 1)]
    text = "\n\n".join([paragraph(note, ""), *blocks] if note else blocks)
    encoding = sys.stdout.encoding or "ascii"  # a legacy code page lacks some of what was pasted
    click.echo(
        (text or paragraph(_EMPTY + NOTHING_FOUND if is_empty else NOTHING_FOUND, ""))
        .encode(encoding, errors="replace")
        .decode(encoding)
    )


def _lines(rank: int, finding: Finding) -> Iterator[str]:
    title = styled(f"{rank}. {title_of(finding.kind)}", SEVERITY_COLOURS[finding.severity], bold=True)
    yield title + styled(f"  ({finding.kind}, {finding.confidence} confidence)", dim=True)
    yield paragraph(finding.summary, "   ")
    quotes = [match for line in finding.evidence if (match := _QUOTE.fullmatch(line))]
    digits = max((len(quote[1]) for quote in quotes), default=0)
    blocks = (
        [paragraph(quote[2], f"   line {quote[1]:>{digits}}  ") for quote in quotes],
        [paragraph(line, "   - ") for line in finding.evidence if not _QUOTE.fullmatch(line)],
        [paragraph(finding.fix, "   Fix: ")],
    )
    for block in filter(None, blocks):
        if finding.evidence:
            yield ""
        yield from block
