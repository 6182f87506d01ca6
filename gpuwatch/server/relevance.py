"""How well a user, job or node answers the words of a search."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, get_args

Match = Literal["exact", "prefix", "substring"]
MATCHES: tuple[Match, ...] = get_args(Match)  # the best first


class Relevance(NamedTuple):
    """The best sorts first. The first two fields count in positions of MATCHES."""

    worst: int  # of the word that matches least well
    total: int  # of all the words
    indirect_words: int  # those that match best through something related, such as a job's owner


def match_of(word: str, names: Sequence[str]) -> int:
    """A position in MATCHES, or its length if no name has the word. Both are in lower case."""
    best = len(MATCHES)
    for name in names:
        if word in name:
            best = min(best, 0 if name == word else 1 if name.startswith(word) else 2)
    return best


def relevance(words: Sequence[str], own: Iterable[str | None], related: Iterable[str | None] = ()) -> Relevance | None:
    """None unless each word is part of one of the thing's own names, or of the name of something related to it."""
    own_names, related_names = ([name.lower() for name in names if name] for names in (own, related))
    if " ".join(words) in own_names:  # a name may have spaces
        return Relevance(0, 0, 0)
    matches, indirect = [], 0
    for word in words:
        direct, other = match_of(word, own_names), match_of(word, related_names)
        matches.append(min(direct, other))
        indirect += other < direct
        if matches[-1] == len(MATCHES):
            return None
    return Relevance(max(matches), sum(matches), indirect)
