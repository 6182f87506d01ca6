"""Reads how the job was started: which GPUs it could see, and which it asked for."""

import re

from msgspec import Struct

from gpuwatch.explain.document import Document
from gpuwatch.explain.readers.stack import Quoted

_DEVICES = r"-?\d{1,3}(?:, ?-?\d{1,3}){0,31}"
_VISIBLE = re.compile(
    r"""CUDA_VISIBLE_DEVICES(?:
          =(?P<shell>"[^"\n]{0,400}"|'[^'\n]{0,400}'|[^\s;&|`]{0,400})
        | ["']?\]?\s?[=:,]\s?(?P<code>"[^"\n]{0,400}"|'[^'\n]{0,400}')
        | (?:\s?[=:]\s?|\n|\sis\s|\sset\sto\s)
          \[?(?P<shown>DEVICES|NoDevFiles|(?:GPU|MIG)-[\w,-]{1,400})\]?(?![\w:-]|\.\w)
        )""".replace("DEVICES|", _DEVICES.replace(" ", r"\s") + "|"),
    re.VERBOSE,
)
_ASKED = re.compile(
    r"(?<![\w-])(?P<flag>--?(?:gpus?|gpu[_-]?(?:ids?|list|devices?)|devices?(?:[_-]ids?)?|cuda(?:[_-]device)?|main-gpu)[=\s]"
    rf"|device_ids\s?=\s?\[|--include[=\s]localhost:)(?P<scheme>cuda:)?(?P<ids>{_DEVICES})(?!\w|\.\w)"
)
_RANKS = re.compile(
    r"(?<![\w-])(?:--nproc[_-]per[_-]node|--num[_-]processes|--num[_-]gpus|--ntasks-per-node|--tensor[_-]parallel[_-]size"
    r"|-tp|(?:mpirun|mpiexec|horovodrun)\s[^\n]{0,80}?-np?)[=\s](?P<count>\d{1,3})\b"
)


class GpuFlag(Struct, frozen=True):
    flag: str  # as typed, up to the numbers
    devices: tuple[int, ...]


class LoggedLaunch(Struct, frozen=True, kw_only=True):
    visible: Quoted[str] | None  # the value of CUDA_VISIBLE_DEVICES
    asked: Quoted[GpuFlag] | None  # GPU numbers on the command line
    ranks: Quoted[int] | None  # processes on the node

    @property
    def visible_numbers(self) -> list[int] | None:
        """None unless the variable is set to a plain list of numbers."""
        if self.visible and re.fullmatch(r"\d{1,3}(?:, ?\d{1,3})*", self.visible.value):
            return [int(entry) for entry in self.visible.value.split(",")]
        return None

    def physical(self, ordinal: int) -> int:
        """The machine's number for the GPU that the job calls `ordinal`."""
        visible = self.visible_numbers or []
        return visible[ordinal] if 0 <= ordinal < len(visible) else ordinal


def read_launch(document: Document, before: int | None) -> LoggedLaunch:
    """`before` is where the first error stands. The settings that count are the last ones above it."""
    visible, asked, ranks = (_in_force(pattern, document, before) for pattern in (_VISIBLE, _ASKED, _RANKS))
    if visible and "$" in visible[0]:
        visible = None
    return LoggedLaunch(
        visible=Quoted(_value(visible), document.quote(*visible.span())) if visible else None,
        asked=Quoted(_asked(asked), document.quote(*asked.span())) if asked else None,
        ranks=Quoted(int(ranks["count"]), document.quote(*ranks.span())) if ranks else None,
    )


def _in_force(pattern: re.Pattern[str], document: Document, before: int | None) -> re.Match[str] | None:
    chosen = None
    for match in pattern.finditer(document.text):
        if chosen and before is not None and match.start() > before:
            break
        chosen = match
    return chosen


def _value(match: re.Match[str]) -> str:
    # In a sentence, punctuation may follow the value.
    value = (match["shell"] or "").rstrip(".,:!?)") or match["code"] or match["shown"] or ""
    return value[1:-1] if value[:1] in ("'", '"') and value[-1] == value[0] else value


def _asked(match: re.Match[str]) -> GpuFlag:
    return GpuFlag(
        match["flag"].replace("\n", " ") + (match["scheme"] or ""),
        tuple(int(entry) for entry in match["ids"].split(",")),
    )
