"""Finds the catalog's messages in a page."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gpuwatch.explain.catalog import by_longest_part, messages, phrases_of
from gpuwatch.explain.page import Page, Quote
from gpuwatch.explain.phrases import Figure, Phrase, figures_of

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


class Sign(NamedTuple):
    """One appearance of a known message."""

    name: str
    figures: dict[str, Figure]
    quote: Quote

    def number(self, field: str) -> int | None:
        value = self.figures.get(field)
        return value if isinstance(value, int) else None

    def follows(self, other: "Sign", within: int) -> bool:
        """Whether it begins after the other begins, by fewer characters than this."""
        return 0 < self.quote.position - other.quote.position < within


class Signs(list[Sign]):
    """All hits, in the order of the text."""

    def named(self, *names: str) -> list[Sign]:
        return [sign for sign in self if sign.name in names]

    def first(self, *names: str) -> Sign | None:
        return next((sign for sign in self if sign.name in names), None)

    def reading(self, field: str, *names: str) -> list[Sign]:
        """The hits that captured this field, limited to the named messages if any are given."""
        return [sign for sign in self if field in sign.figures and (not names or sign.name in names)]


def read_signs(page: Page) -> Signs:
    best: dict[tuple[str, int], Sign] = {}
    index = by_longest_part()
    for phrase, name in (one for part in filter(page.squeezed.__contains__, index) for one in index[part]):
        if phrase.may_be_in(page.squeezed):
            for sign in map(_by_code, _signs_of(phrase, name, page)):
                # Where a long wording and its own beginning both match, keep the one that captured more.
                key = sign.name, sign.quote.position
                if key not in best or len(sign.figures) > len(best[key].figures):
                    best[key] = sign
    return Signs(sorted(best.values(), key=lambda sign: sign.quote.position))


def _by_code(sign: Sign) -> Sign:
    """Many programs print only the number of CUDA's error."""
    if sign.name == "cuda_code":
        for name, message in messages().items():
            if sign.figures["code"] in message.codes:
                return Sign(name, {}, sign.quote)
    return sign


def _signs_of(phrase: Phrase, name: str, page: Page) -> Iterator[Sign]:
    identical: Counter[tuple[str, ...]] = Counter()
    found = 0
    chunks = (starts for starts, squeezed in page.chunks.items() if phrase.may_be_in(squeezed))
    for match in (match for starts in chunks for match in phrase.matches(page.lower, starts)):
        if identical[match.groups()] >= MAX_IDENTICAL_MATCHES:
            continue
        identical[match.groups()] += 1
        if _happened(page, *match.span()) and all(_is_near(other, page, match) for other in messages()[name].near):
            yield Sign(name, figures_of(match, page.text), page.quote(*match.span()))
        if (found := found + 1) == MAX_MATCHES_PER_WORDING:
            return


def _is_near(name: str, page: Page, match: re.Match[str]) -> bool:
    around = page.lower[max(0, match.start() - _NEAR_CHARS) : match.end() + _NEAR_CHARS].replace("\n", " ")
    return any(phrase.wording.lower() in around for phrase in phrases_of(name))


def _happened(page: Page, start: int, end: int) -> bool:
    if _NOT_AN_EVENT.search(page.around(start, end, _CONTEXT_CHARS)[0].lower()):
        return False
    # Only a question is traced back across a line break, since the line above a real error may say anything.
    before = page.lower[max(0, start - _CONTEXT_CHARS) : start].replace("\n", " ")
    return not (_ENDS_AS_QUESTION.match(page.lower, end) and _QUESTION.search(before))
