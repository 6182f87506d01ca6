"""The cleaned text, and the mapping from its positions to the lines that were pasted."""

import io
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from gpuwatch.explain.intake.cleaning import Excerpt, clean_lines
from gpuwatch.explain.phrases import MAX_MATCH_CHARS
from gpuwatch.text import shortened

MAX_QUOTE_CHARS = 300  # holds PyTorch's out-of-memory sizes, without the advice that follows them
_CHARS_BEFORE_MATCH = 60  # how much of a line that is too long is quoted before the match
_CHUNK_CHARS = 16 * 1024


class Quote(NamedTuple):
    position: int  # in the document; quotes sort in the order of the text
    line: int
    text: str

    def __str__(self) -> str:
        return f"line {self.line}: {self.text}"


class Document:
    def __init__(self, excerpts: Iterable[Excerpt]) -> None:
        # Arrays take less memory than lists, and a log may have very many short lines.
        self._starts, self._numbers = array("q"), array("q")
        self._prefixes: dict[int, str] = {}
        text = io.StringIO()
        for line in chain.from_iterable(map(clean_lines, excerpts)):
            if line.prefix:
                self._prefixes[len(self._starts)] = line.prefix
            self._starts.append(text.tell())
            self._numbers.append(line.number)
            text.write(line.text if line.runs_on else line.text + "\n")
        self.text = text.getvalue()  # single spaces, no prefixes and no empty lines
        self.lower = self.text.lower()  # of the same length, so positions hold in both
        self.squeezed = _squeezed(self.lower)
        # A long document is searched only in the chunks that hold a phrase's literal parts.
        self.chunks = {
            range(start, start + _CHUNK_CHARS): _squeezed(self.lower[start : start + _CHUNK_CHARS + MAX_MATCH_CHARS])
            for start in range(0, len(self.lower), _CHUNK_CHARS)
        }

    def prefix_at(self, position: int) -> str:
        """The time or rank that was taken off the start of this line."""
        return self._prefixes.get(bisect_right(self._starts, self.text.rfind("\n", 0, position) + 1) - 1, "")

    def lines_after(self, quote: Quote) -> int:
        """How many lines of the original text follow this one."""
        return self._numbers[-1] - quote.line

    def around(self, start: int, end: int, reach: int) -> tuple[str, str]:
        """What stands before and after a match on its own lines, up to `reach` characters of each."""
        before = self.text[max(0, start - reach) : start].rpartition("\n")[2]
        return before, self.text[end : end + reach].partition("\n")[0]

    def quote(self, start: int, end: int) -> Quote:
        before, after = self.around(start, end, MAX_QUOTE_CHARS)
        matched = self.text[start:end].replace("\n", " ")
        if len(before) > _CHARS_BEFORE_MATCH and len(before + matched + after) > MAX_QUOTE_CHARS:
            before = "…" + before[-_CHARS_BEFORE_MATCH:]
        text = shortened(before + matched + after, MAX_QUOTE_CHARS)
        return Quote(start, self._numbers[bisect_right(self._starts, start) - 1], text.strip())


def _squeezed(text: str) -> str:
    return text.replace(" ", "").replace("\n", "")
