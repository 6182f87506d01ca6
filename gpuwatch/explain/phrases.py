"""The small language in which messages are described.

    Tried to allocate {requested} (GPU {gpu}; * {cached|reserved}

Case and spacing do not matter, and a line may break anywhere. `{name}` captures a value, `{a|b}` is either
wording, `~` skips a few words and `*` a line or two, and `^` and `$` tie the phrase to the start and end of a line.
No part is unbounded, so matching takes linear time.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from string import ascii_letters

from gpuwatch.text import GIB, MIB

CapturedValue = int | str

_NUMBER = r"-?\d(?:\n?[\d,]){0,26}(?:\n?\.(?:\n?\d){1,12})?(?:e\+?\d\d?)?"
_SIZE = _NUMBER + r"(?:\s?(?:[kmgtpe](?:\n?i)?\n?b(?:ytes)?|bytes?|[kmgtb](?![a-z]{2})))?"
_VERSION = r"\d{1,5}(?:\.\d{1,5}){0,3}"
_PATTERNS = {
    "size": _SIZE,  # bytes, unless a unit follows
    "mib": _NUMBER,
    "gib": _NUMBER,
    "integer": r"-?\d{1,12}",
    "decimal": r"(?:\d{1,9}(?:\.\d{1,12})?|\.\d{1,12})",
    "version": _VERSION,
    "release": r"\d\d?\.\d\d?(?:\.\d{1,4})?(?!\d)",  # of CUDA
    "driver": r"\d{3}\.\d{1,3}(?:\.\d{1,3})?",
    "packed": r"\d{2,5}(?!\d)",  # CUDA 12.1 as 121 or 12010
    "arch": r"(?:\d\d?[.,] ?\d|\d{2,3})(?!\d)",
    "hash": r"[0-9a-f]{12}",
    "word": r"[\w.+:/\\-]{1,160}",
    "address": r"[\w:.\n]{1,24}",
    "library": r"(?:lib(?:torch_|c10_)?)?(?:cu(?!rl|ps)|nv|nccl|npp)[\w+-]{1,40}\.(?:so|dll|dylib)(?:\.\d{1,4}){0,3}",
}
_FIELDS_BY_TYPE = {
    "size": "requested total free used allocated reserved unused own held allowed pool size",
    "integer": "gpu count ordinal pid rank peer seq milliseconds code threads registers needed limit x y z n",
    "decimal": "fraction number",
    "version": "loaded wanted version cudnn",
    "release": "runtime toolkit mentioned driver_cuda",
    "driver": "driver module userland",
    "packed": "runtime_tag runtime_code driver_code",
    "arch": "arch built_for",
    "hash": "container",
    "word": "operation device",
    "address": "bus",
    "library": "library",
}
FIELDS = {name: kind for kind, names in _FIELDS_BY_TYPE.items() for name in names.split()}
# `{total_gib}` is `total` in a message that prints the unit elsewhere.
FIELDS |= {f"{name}_{unit}": unit for name in _FIELDS_BY_TYPE["size"].split() for unit in ("mib", "gib")}

MAX_MATCH_CHARS = 1024
_GAPS = {"~": r"[\s\S]{0,30}?", "*": r"[\s\S]{0,140}?"}
# A phrase that opens with fewer letters must not start inside a word, except as in `ValueError`.
_MIN_MID_WORD_LETTERS = 10
_CHOICE = re.compile(r"\{([^{}]*\|[^{}]*)\}")
_PART = re.compile(r"(\{\w+\}|[*~])")
_SIZE_PARTS = re.compile(r"(-?[\d.]+(?:e\+?\d+)?)([kmgtpe]?)")
_LETTERS = bytes(ord(chr(byte).lower()) if chr(byte) in ascii_letters else ord(" ") for byte in range(256))


def words_of(data: bytes) -> set[bytes]:
    return set(data.translate(_LETTERS).split())


def wordings(template: str) -> Iterator[str]:
    """The template with each `{a|b}` decided, in every way."""
    parts = _CHOICE.split(template)
    for choice in product(*(part.split("|") if index % 2 else [part] for index, part in enumerate(parts))):
        yield "".join(choice)


class Phrase:
    def __init__(self, wording: str, opens_table: bool = False) -> None:
        self.wording = wording
        self.opens_table = opens_table
        self._parts = _PART.split(wording.lower().removeprefix("^").removesuffix("$"))
        self._literals = ["".join(part.split()) for part in self._parts[0::2]]
        self.longest = max(self._literals, key=len)
        self._is_short_word = wording.isalpha() and len(wording) < _MIN_MID_WORD_LETTERS

    @cached_property
    def words(self) -> set[bytes]:
        return words_of(" ".join(self._parts[0::2]).encode())

    def may_be_in(self, squeezed: str) -> bool:
        """A quick test on lower-case text without white space. It spares compiling most phrases."""
        return self.longest in squeezed and all(literal in squeezed for literal in self._literals)

    def matches(self, lower: str, starts: range | None = None) -> Iterator[re.Match[str]]:
        starts = starts or range(len(lower))
        for match in self._regex.finditer(lower, starts.start, starts.stop + MAX_MATCH_CHARS):
            if match.start() not in starts:
                return
            before = lower[match.start() - 1] if match.start() else "\n"
            if self.wording.startswith("^") and before != "\n":
                continue
            # A phrase of one short word must be the whole word: "hung" is not in "Hungarian".
            if self._is_short_word and lower[match.end() : match.end() + 1].isalpha():
                continue
            inside_a_word = before.isalnum() and match[0][0].isalnum()
            if not inside_a_word or len(self._literals[0]) >= _MIN_MID_WORD_LETTERS or self._literals[0] == "error":
                yield match

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        pieces = []
        for index, part in enumerate(self._parts):
            if index % 2 == 0:
                pieces.append(r"\s{0,4}".join(map(_breakable, part.split())))
            else:
                pieces.append(_GAPS.get(part) or f"(?P<{part[1:-1]}>{_PATTERNS[FIELDS[part[1:-1]]]})")
        end = r"(?=\r?\n|$)" if self.wording.endswith("$") else ""
        return re.compile(r"\s{0,16}".join(filter(None, pieces)) + end)


def _breakable(word: str) -> str:
    """A line may break between any two of its letters, and a space may stand before a colon."""
    return r"\n?".join(map(re.escape, word)).replace(r"\n?:", r"\s?:")


def captures_of(match: re.Match[str], text: str) -> dict[str, CapturedValue]:
    """What a match in `text.lower()` read: sizes in bytes, counts as integers, the rest as written."""
    captures: dict[str, CapturedValue] = {}
    for name in match.groupdict():
        kind, written = FIELDS[name], text[match.start(name) : match.end(name)].replace("\n", "")
        if kind in ("mib", "gib"):
            captures[name.rpartition("_")[0]] = int(float(written.replace(",", "")) * (MIB if kind == "mib" else GIB))
        elif kind == "size":
            captures[name] = parse_size(written)
        elif kind == "arch":
            digits = int(re.sub(r"\D", "", written))
            captures[name] = digits // 10 if digits >= 200 else digits  # darknet writes 8.6 as 860
        else:
            captures[name] = int(written) if kind in ("integer", "packed") else written.rstrip(".:")
    return captures


def parse_size(written: str) -> int:
    """Frameworks mean powers of two whether they write GB or GiB."""
    match = _SIZE_PARTS.match(written.lower().replace(",", "").replace(" ", ""))
    assert match, written
    return int(float(match[1]) * 1024 ** " kmgtpe".index(match[2] or " "))
