"""Releases with a known bug."""

import functools
from typing import Literal

from msgspec import Struct

from gpuwatch.knowledge.cards import find_card
from gpuwatch.knowledge.tables import read_table
from gpuwatch.knowledge.versions import Version, dotted, parse_version

Component = Literal["cuda", "cudnn", "nccl", "driver", "torch"]


class BadRelease(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    component: Component
    first: str
    fixed: str
    kind: str  # the finding's kind, when the output matches
    problem: str  # a sentence without its full stop
    fix: str
    output_pattern: str  # a regular expression for the output that the bug causes
    source: str
    cards: tuple[str, ...] = ()  # names in cards.toml, or capabilities; empty if it affects every card

    def affects(self, version: Version) -> bool:
        return parse_version(self.first) <= version < parse_version(self.fixed)

    def affects_card(self, card_name: str | None, capability: Version) -> bool:
        card = find_card(card_name or "")
        return not self.cards or dotted(capability) in self.cards or (card is not None and card.name in self.cards)


class _BadReleasesFile(Struct):
    release: tuple[BadRelease, ...]


@functools.cache
def bad_releases() -> tuple[BadRelease, ...]:
    return read_table("bad_releases.toml", _BadReleasesFile).release


def bugs_in(component: Component, version: Version) -> list[BadRelease]:
    return [release for release in bad_releases() if release.component == component and release.affects(version)]
