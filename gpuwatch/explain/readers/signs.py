"""Finds the catalog's messages in a page."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gpuwatch.explain.catalog import by_longest_part, messages, phrases_of
from gpuwatch.explain.page import Page, Quote
from gpuwatch.explain.phrases import Figure, Phrase, figures_of

# Every rank of a job prints the same error, so a few of each wording say all there is to know.
MAX_OF_A_WORDING = 64
MAX_ALIKE = 8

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
_REACH = 200
_NEAR = 100  # characters, not lines: those are wrapped in any way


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
    """In the order of the text."""

    def named(self, *names: str) -> list[Sign]:
        return [sign for sign in self if sign.name in names]

    def first(self, *names: str) -> Sign | None:
        return next((sign for sign in self if sign.name in names), None)

    def reading(self, field: str, *names: str) -> list[Sign]:
        """Those that read this figure; of these messages, if any are named."""
        return [sign for sign in self if field in sign.figures and (not names or sign.name in names)]


def read_signs(page: Page) -> Signs:
    best: dict[tuple[str, int], Sign] = {}
    index = by_longest_part()
    for phrase, name in (one for part in filter(page.squeezed.__contains__, index) for one in index[part]):
        if phrase.may_be_in(page.squeezed):
            for sign in map(_by_code, _signs_of(phrase, name, page)):
                # Where a long wording and its own beginning both match, the long one knows more.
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
    alike: Counter[tuple[str, ...]] = Counter()
    found = 0
    stretches = (starts for starts, squeezed in page.stretches.items() if phrase.may_be_in(squeezed))
    for match in (match for starts in stretches for match in phrase.matches(page.lower, starts)):
        if alike[match.groups()] >= MAX_ALIKE:
            continue
        alike[match.groups()] += 1
        if _happened(page, *match.span()) and all(_is_near(other, page, match) for other in messages()[name].near):
            yield Sign(name, figures_of(match, page.text), page.quote(*match.span()))
        if (found := found + 1) == MAX_OF_A_WORDING:
            return


def _is_near(name: str, page: Page, match: re.Match[str]) -> bool:
    around = page.lower[max(0, match.start() - _NEAR) : match.end() + _NEAR].replace("\n", " ")
    return any(phrase.wording.lower() in around for phrase in phrases_of(name))


def _happened(page: Page, start: int, end: int) -> bool:
    if _NOT_AN_EVENT.search(page.around(start, end, _REACH)[0].lower()):
        return False
    # Only a question is followed back over a line break: the line above an error may say anything.
    before = page.lower[max(0, start - _REACH) : start].replace("\n", " ")
    return not (_ENDS_AS_QUESTION.match(page.lower, end) and _QUESTION.search(before))
