"""Finds the catalog's messages in a document."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gpuwatch.explain.catalog import by_longest_part, messages, phrases_of
from gpuwatch.explain.document import Document, Quote
from gpuwatch.explain.phrases import Capture, Phrase, captures_of

# Every rank of a job prints the same error, so a few matches of each wording are enough.
MAX_MATCHES_PER_WORDING = 64
MAX_IDENTICAL_MATCHES = 8

# People guess, deny and search for errors, and source code names them. None of that is an error.
_GUESS = (
    r"\b(?:maybe|perhaps|probably|i (?:think|guess|suspect|thought|wonder)|could (?:it|this|that) be|might be"
    r"|(?:sounds|looks) like|is (?:it|this)|(?:are|do|have|did) you (?:see|get|hit|tr|check|sure|run)\w*"
    r"|(?:if|when|in case) you (?:see|get|hit|encounter)|to (?:avoid|prevent)|no longer|no more"
    r"|(?:it's|it is|this is|that's) not|isn't|never (?:saw|see|get|got)|grep)\b(?:(?![.:!?] ).){0,60}$"
)
_NOT_AN_EVENT = re.compile(r"^(?:-+> )?(?:\d+ )?(?:if|elif|except|#|//|print\()\W|" + _GUESS)
_QUESTION = re.compile(_GUESS)
_ENDS_AS_QUESTION = re.compile(r"[a-z \n]{0,40}\?")
_CONTEXT_CHARS = 200
_NEAR_CHARS = 100  # counted in characters, since pasted lines may be wrapped anywhere


class Hit(NamedTuple):
    """One appearance of a known message."""

    name: str
    captures: dict[str, Capture]
    quote: Quote

    def number(self, field: str) -> int | None:
        value = self.captures.get(field)
        return value if isinstance(value, int) else None

    def follows(self, other: "Hit", within: int) -> bool:
        """Whether it begins after the other begins, by fewer characters than this."""
        return 0 < self.quote.position - other.quote.position < within


class Hits(list[Hit]):
    """All hits, in the order of the text."""

    def named(self, *names: str) -> list[Hit]:
        return [hit for hit in self if hit.name in names]

    def first(self, *names: str) -> Hit | None:
        return next((hit for hit in self if hit.name in names), None)

    def reading(self, field: str, *names: str) -> list[Hit]:
        """The hits that captured this field, limited to the named messages if any are given."""
        return [hit for hit in self if field in hit.captures and (not names or hit.name in names)]


def read_hits(document: Document) -> Hits:
    best: dict[tuple[str, int], Hit] = {}
    index = by_longest_part()
    for phrase, name in (one for part in filter(document.squeezed.__contains__, index) for one in index[part]):
        if phrase.may_be_in(document.squeezed):
            for hit in map(_by_code, _hits_of(phrase, name, document)):
                # Where a long wording and its own beginning both match, keep the one that captured more.
                key = hit.name, hit.quote.position
                if key not in best or len(hit.captures) > len(best[key].captures):
                    best[key] = hit
    return Hits(sorted(best.values(), key=lambda hit: hit.quote.position))


def _by_code(hit: Hit) -> Hit:
    """Many programs print only the number of CUDA's error."""
    if hit.name == "cuda_code":
        for name, message in messages().items():
            if hit.captures["code"] in message.codes:
                return Hit(name, {}, hit.quote)
    return hit


def _hits_of(phrase: Phrase, name: str, document: Document) -> Iterator[Hit]:
    identical: Counter[tuple[str, ...]] = Counter()
    found = 0
    chunks = (starts for starts, squeezed in document.chunks.items() if phrase.may_be_in(squeezed))
    for match in (match for starts in chunks for match in phrase.matches(document.lower, starts)):
        if identical[match.groups()] >= MAX_IDENTICAL_MATCHES:
            continue
        identical[match.groups()] += 1
        if _happened(document, *match.span()) and all(
            _is_near(other, document, match) for other in messages()[name].near
        ):
            yield Hit(name, captures_of(match, document.text), document.quote(*match.span()))
        if (found := found + 1) == MAX_MATCHES_PER_WORDING:
            return


def _is_near(name: str, document: Document, match: re.Match[str]) -> bool:
    around = document.lower[max(0, match.start() - _NEAR_CHARS) : match.end() + _NEAR_CHARS].replace("\n", " ")
    return any(phrase.wording.lower() in around for phrase in phrases_of(name))


def _happened(document: Document, start: int, end: int) -> bool:
    if _NOT_AN_EVENT.search(document.around(start, end, _CONTEXT_CHARS)[0].lower()):
        return False
    # Only a question is traced back across a line break, since the line above a real error may say anything.
    before = document.lower[max(0, start - _CONTEXT_CHARS) : start].replace("\n", " ")
    return not (_ENDS_AS_QUESTION.match(document.lower, end) and _QUESTION.search(before))
