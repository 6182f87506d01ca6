"""Formats sizes, durations, lists and untrusted text for display."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import PurePosixPath
from urllib.parse import unquote_to_bytes, urlsplit

MIB = 1 << 20
GIB = 1 << 30

_MAX_LABEL_CHARS = 200

# Control characters, and the invisible ones that reorder or break a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_INTERPRETER = re.compile(r"(python|pypy|julia|ruby|node|bash|sh|Rscript)[\d.]*")
_C_OPTION = re.compile(r"-[A-Za-z]{0,8}c")  # it may end a group, as in `bash -lc`
_EVAL_OPTION = re.compile(r"-[eE]|--eval")
_OPTION_WITH_VALUE = re.compile(r"-[WX]|-[a-z]{0,8}o")  # Python's, and a shell's `-euo pipefail`


def format_size(size: float) -> str:
    """410 MiB, 1952 MiB, 30.5 GiB: MiB, as nvidia-smi shows it, for as long as that is easy to read."""
    if abs(size) < 2 * GIB:
        return f"{size / MIB:.0f} MiB"
    return f"{size / GIB:.1f}".removesuffix(".0") + " GiB"


def format_duration(seconds: float) -> str:
    """45 s, 12 min, 3.5 h, 2 days."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds < 48 * 3600:
        return f"{seconds / 3600:.1f}".removesuffix(".0") + " h"
    return f"{seconds / 86400:.1f}".removesuffix(".0") + " days"


def format_amount(amount: float | None) -> str:
    """1,204.50, for GPU-hours, kWh and money. A small amount is never rounded to zero."""
    if amount is None:
        return "-"
    if 0 < amount < 0.005:
        return "<0.01"
    return f"{amount:,.2f}" if amount else "0"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """1 GPU, 3 GPUs."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def listed(items: Iterable[object], limit: int = 8) -> str:
    """`a`, `a and b`, `a, b and 5 more`."""
    names = [str(item) for item in items]
    if len(names) > limit:
        names[limit - 1 :] = [f"{len(names) - limit + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def named(noun: str, numbers: Collection[object], plural: str | None = None, limit: int = 8) -> str:
    """GPU 0; GPUs 0 and 1."""
    return f"{noun if len(numbers) == 1 else plural or noun + 's'} {listed(numbers, limit)}"


def natural_order(name: str) -> str:
    """A sort key that puts node-2 before node-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), name) + " " + name


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def printable(text: str) -> str:
    """One line that cannot move a terminal's cursor, forge a log line or fail to encode."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


@lru_cache(maxsize=512)  # /metrics asks for the same names at every sample
def label_text(text: str | None) -> str:
    """Returns text as it appears in a label's value in /metrics. A PromQL query for that label must use it too."""
    return shortened(printable(text or ""), _MAX_LABEL_CHARS)


def without_credentials(url: str) -> tuple[str, str]:
    """The URL that may be shown, and its `user:password`, which may be empty."""
    parts = urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    if credentials and ":" not in credentials:
        credentials += ":"
    # HTTP's basic scheme takes the UTF-8 bytes as they are, and urllib3 encodes its argument as Latin-1.
    return parts._replace(netloc=host).geturl(), unquote_to_bytes(credentials).decode("latin-1")


def program_name(command: Sequence[str] | None) -> str:
    """What people call a process: `darknet`, or `train.py` for `python -u train.py`."""
    if not command:
        return "a process"
    name = PurePosixPath(command[0]).name or command[0]
    if _INTERPRETER.fullmatch(name):
        name = PurePosixPath(_script_of(name, command)).name or name
    return shortened(name, 60)


def _script_of(interpreter: str, command: Sequence[str]) -> str:
    """Empty if the code is in the command itself. Everyone sees a program's name, and that code may be private."""
    inline_option = _C_OPTION if interpreter.startswith(("py", "bash", "sh")) else _EVAL_OPTION
    for before, word in pairwise(command):
        if inline_option.fullmatch(word):
            break
        if not word.startswith("-") and not _OPTION_WITH_VALUE.fullmatch(before):
            return word
    return ""
