"""What a card's name says about it."""

import functools
import re
from collections.abc import Iterator

from msgspec import Struct, structs

from gpuwatch.knowledge.tables import read_table
from gpuwatch.knowledge.versions import Version, parse_version

_WORD = re.compile(r"[A-Za-z0-9]+")
_BRANDS = {"nvidia", "geforce", "tesla", "jetson", "agx", "grid", "quadro"}
_LAPTOP = {"laptop", "mobile", "notebook"}
_MAX_NAME_WORDS = 5
# Short names that, in a log, are more often a power state, a cache level or an ordinary word.
_NEED_A_BRAND = {"p4", "p6", "m4", "m6", "a2", "l2", "thor", "orin", "xavier"}


class CardModel(Struct, frozen=True):
    name: str
    capability: Version
    architecture: str
    memory_gib: tuple[float, ...]  # every size that it was sold with; empty if unknown, or shared with the host


class _CardFamily(Struct):
    capability: str
    architecture: str
    cards: dict[str, tuple[float, ...]]


class _CardsFile(Struct):
    sources: list[str]
    group: list[_CardFamily]


def find_card(name: str) -> CardModel | None:
    """The card that a device name stands for, also as nvidia-smi cuts it short: `GeForce GTX 108...`.

    A cut name that fits several cards counts only if they share a capability, and then has all their sizes.
    """
    whole, cut, _ = name.replace("…", "...").partition("...")
    if cut and (fitting := _starting_with(whole)):
        if len({card.capability for card in fitting}) > 1:
            return None
        sizes = tuple(sorted({size for card in fitting for size in card.memory_gib}))
        return fitting[0] if len(fitting) == 1 else structs.replace(fitting[0], name=name.strip(), memory_gib=sizes)
    return next(_scan(whole, in_prose=False), None)


def cards_in(text: str) -> list[CardModel]:
    """The cards that a line of a log or a question names, in order, each once."""
    return list(dict.fromkeys(_scan(text, in_prose=True)))


def architecture_of(capability: Version) -> str | None:
    """The architecture's name, such as Ampere for (8, 6)."""
    return next((card.architecture for card in _cards().values() if card.capability == capability), None)


def _key(name: str) -> str:
    return "".join(_WORD.findall(name)).lower()


@functools.cache
def _cards() -> dict[str, CardModel]:
    return {
        _key(name): CardModel(name, parse_version(group.capability), group.architecture, sizes)
        for group in read_table("cards.toml", _CardsFile).group
        for name, sizes in group.cards.items()
    }


def _starting_with(beginning: str) -> list[CardModel]:
    start = re.sub("^(nvidia)?(geforce|tesla)?", "", _key(beginning))
    return [card for key, card in _cards().items() if key.startswith(start)]


def _scan(text: str, in_prose: bool) -> Iterator[CardModel]:
    words = _WORD.findall(text)
    lowered = [word.lower() for word in words]
    cards, start = _cards(), 0
    while start < len(words):
        ends = range(min(start + _MAX_NAME_WORDS, len(words)), start, -1)
        end = next((end for end in ends if "".join(lowered[start:end]) in cards), None)
        branded = start > 0 and lowered[start - 1] in _BRANDS
        if end is None or (in_prose and not branded and not _stands_alone(words[start:end])):
            start += 1
            continue
        card = cards["".join(lowered[start:end])]
        # A laptop part that is not listed has its namesake's chip generation, but not its memory.
        yield structs.replace(card, memory_gib=()) if _LAPTOP.intersection(lowered[end : end + 3]) else card
        start = end


def _stands_alone(words: list[str]) -> bool:
    """Whether these words name a card even with no brand before them: not so `a100` in a hash, or `940M` of memory."""
    name = "".join(words)
    if name.lower().startswith(("gtx", "rtx", "titan", "quadro", "jetson", "tegra", "dgx")):
        return True
    is_split = len(words) > 1 and len(words[0]) == 1
    return name[0].isupper() and name.lower() not in _NEED_A_BRAND and not is_split
