"""Finds the catalog's messages in a document."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuwatch.explain.catalog import by_longest_part, messages, phrases_of
from gpuwatch.explain.document import Document, Quote
from gpuwatch.explain.phrases import CapturedValue, Phrase, captures_of
from gpuwatch.explain.readers.errors import is_source_code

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
# These messages report a failure though they have no kind, because a rule in causes/ decides it. This is the usual one.
_USUAL_KINDS = dict.fromkeys(
    ("torch_shortage", "pool_shortage", "library_shortage", "out_of_memory", "torch_raw_shortage", "vllm_startup"),
    "oom_capacity",
) | dict.fromkeys(("missing_library", "library_failure"), "library_mismatch")


def failure_kind(name: str) -> str:
    """The kind of failure that a message reports, or nothing if it only states a fact."""
    return messages()[name].kind or _USUAL_KINDS.get(name, "")


class Hit(NamedTuple):
    """One appearance of a known message."""

    name: str
    captures: dict[str, CapturedValue]
    quote: Quote
    end: int

    def number(self, field: str) -> int:
        """0 if the wording captures no such number."""
        value = self.captures.get(field)
        return value if isinstance(value, int) else 0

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


def read_hits(document: Document, boundaries: Sequence[int]) -> Hits:
    """Matches are limited anew after each boundary, so that many errors that a job survived never hide its last."""
    best: dict[tuple[str, int], Hit] = {}
    index = by_longest_part()
    for phrase, name in (one for part in filter(document.squeezed.__contains__, index) for one in index[part]):
        if phrase.may_be_in(document.squeezed):
            for hit in map(_by_code, _hits_of(phrase, name, document, boundaries)):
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
                return hit._replace(name=name, captures={})
    return hit


def _hits_of(phrase: Phrase, name: str, document: Document, boundaries: Sequence[int]) -> Iterator[Hit]:
    identical: Counter[tuple[int, tuple[str, ...]]] = Counter()
    found: Counter[int] = Counter()
    chunks = (starts for starts, squeezed in document.chunks.items() if phrase.may_be_in(squeezed))
    for match in (match for starts in chunks for match in phrase.matches(document.lower, starts)):
        part = bisect_right(boundaries, match.start())
        if identical[part, match.groups()] >= MAX_IDENTICAL_MATCHES or found[part] >= MAX_MATCHES_PER_WORDING:
            continue
        identical[part, match.groups()] += 1
        found[part] += 1
        is_printed = not failure_kind(name) or not _is_in_source_code(document, match)
        is_near = all(_is_near(other, document, match) for other in messages()[name].near)
        if is_printed and is_near and _happened(document, *match.span()):
            yield Hit(name, captures_of(match, document.text), document.quote(*match.span()), match.end())
        if found[len(boundaries)] == MAX_MATCHES_PER_WORDING:
            return


def _is_in_source_code(document: Document, match: re.Match[str]) -> bool:
    """A wording may begin in a traceback's source line and end in its error, so the line on which it ends decides."""
    return is_source_code(document.around(match.end(), match.end(), _CONTEXT_CHARS)[0])


def _is_near(name: str, document: Document, match: re.Match[str]) -> bool:
    around = document.lower[max(0, match.start() - _NEAR_CHARS) : match.end() + _NEAR_CHARS].replace("\n", " ")
    return any(phrase.wording.lower() in around for phrase in phrases_of(name))


def _happened(document: Document, start: int, end: int) -> bool:
    if _NOT_AN_EVENT.search(document.around(start, end, _CONTEXT_CHARS)[0].lower()):
        return False
    # Only a question is traced back across a line break, since the line above a real error may say anything.
    before = document.lower[max(0, start - _CONTEXT_CHARS) : start].replace("\n", " ")
    return not (_ENDS_AS_QUESTION.match(document.lower, end) and _QUESTION.search(before))
