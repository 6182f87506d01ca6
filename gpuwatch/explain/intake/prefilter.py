"""Cuts a log of any size down to the parts worth reading, in one pass and bounded memory.

The start says how the job was launched and the end how it died, so both are kept whole. Of the middle,
only the surroundings of the first appearance of each known phrase are kept.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, islice
from typing import NamedTuple

from gpuwatch.explain.intake.cleaning import ESCAPES, Excerpt
from gpuwatch.explain.phrases import Phrase, words_of

HEAD = 128 * 1024
TAIL = 256 * 1024
MIDDLE = 512 * 1024
BEFORE, AFTER = 512, 1536  # bytes kept around a phrase
AFTER_TABLE = 12 * 1024  # nvidia-smi for 16 GPUs and their processes

# A phrase is searched for only in blocks that hold all its words. A log could hold every word and no phrase, so
# repeated searches share a budget, which keeps the time linear.
FIRST_SEARCHES = 2000
SEARCHES_PER_BLOCK = 2
ESCAPES_PER_SEARCH = 1000  # removing this many colour codes takes as long as one search

_WHITE_SPACE = b" \t\r\n\xa0"


class _Block(NamedTuple):
    first_line: int
    data: bytes


def select_excerpts(blocks: Iterable[bytes], phrases: Sequence[Phrase]) -> Iterator[Excerpt]:
    """The excerpts, in order. A text of up to HEAD + TAIL bytes comes back whole, as one."""
    search: _BlockSearch | None = None
    head, tail, tail_size, line = b"", deque[_Block](), 0, 1
    for data in blocks:
        if len(head) < HEAD:
            head += data
        else:
            tail.append(_Block(line, data))
            tail_size += len(data)
        line += data.count(b"\n")
        while tail and tail_size - len(tail[0].data) >= TAIL:
            if not search:
                yield _excerpt(1, head + tail[0].data[:AFTER])
                search = _BlockSearch(phrases)
            block = tail.popleft()
            tail_size -= len(block.data)
            yield from search.excerpts(block, following=tail[0].data)
    rest = b"".join(block.data for block in tail)
    yield _excerpt(tail[0].first_line, rest) if search else _excerpt(1, head + rest)


def _excerpt(first_line: int, data: bytes) -> Excerpt:
    return Excerpt(first_line, data.decode(errors="replace"))


class _BlockSearch:
    def __init__(self, phrases: Sequence[Phrase]) -> None:
        self._untried = {phrase: phrase.words for phrase in phrases if phrase.words}
        self._missed: dict[Phrase, set[bytes]] = {}  # in order of their last search, oldest first
        self._searches = FIRST_SEARCHES
        self._bytes_left = MIDDLE

    def excerpts(self, block: _Block, following: bytes) -> Iterator[Excerpt]:
        """The text around each phrase that first appears in this block. It may continue into the following block."""
        if self._bytes_left <= 0:
            return
        data = block.data + following[:AFTER]
        words = words_of(data)
        if escapes := data.count(b"\x1b"):  # a colour code ends in `m`, which sticks to the next word
            words |= {word.removeprefix(b"m") for word in words}
        self._searches += SEARCHES_PER_BLOCK
        again = list(islice(_possible(self._missed, words), max(0, self._searches)))
        if not (candidates := [*_possible(self._untried, words), *again]):
            return
        self._searches -= len(again) + escapes // ESCAPES_PER_SEARCH
        data = _without_escapes(block.data + following[:AFTER_TABLE])
        for start, end in _merged(self._windows(candidates, data.lower())):
            self._bytes_left -= end - start
            yield _excerpt(block.first_line + data.count(b"\n", 0, start), data[start:end])

    def _windows(self, candidates: list[Phrase], lower: bytes) -> Iterator[tuple[int, int]]:
        text, squeezed = lower.decode("latin-1"), lower.translate(None, _WHITE_SPACE).decode("latin-1")
        for phrase in candidates:
            del (self._untried if phrase in self._untried else self._missed)[phrase]
            if phrase.may_be_in(squeezed) and (match := next(phrase.matches(text), None)):
                yield max(0, match.start() - BEFORE), match.end() + (AFTER_TABLE if phrase.opens_table else AFTER)
            else:
                self._missed[phrase] = phrase.words


def _possible(phrases: dict[Phrase, set[bytes]], words: set[bytes]) -> Iterator[Phrase]:
    return compress(phrases, map(words.issuperset, phrases.values()))


def _without_escapes(data: bytes) -> bytes:
    return ESCAPES.sub("", data.decode("latin-1")).encode("latin-1") if b"\x1b" in data else data


def _merged(windows: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(windows):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
