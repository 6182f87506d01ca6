"""Bugs in a release of the compiler or a library."""

import re
from collections.abc import Iterator

from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.stack import Quoted
from gpuwatch.knowledge.bad_releases import BadRelease, bad_releases
from gpuwatch.knowledge.versions import Version, parse_version


def release_causes(facts: Facts) -> Iterator[Cause]:
    for release in bad_releases():
        version = next((version for version in _versions(facts, release) if release.affects(version.value)), None)
        if not version or not _affects_the_cards(facts, release):
            continue
        if match := re.search(release.output_pattern, facts.document.text.replace("\n", " ")):
            yield Cause(
                kind=release.kind,
                summary=f"{release.problem}.",
                quotes=[facts.document.quote(*match.span()), version.quote],
                fix=release.fix,
            )
    wrong, cured = facts.hits.first("wrong_results"), facts.hits.first("right_without_optimizer")
    if wrong and cured:
        yield Cause(
            kind="toolchain_bug",
            weight="error",
            summary="Results are wrong only when the GPU code is optimized: a miscompilation, or a race that "
            "the optimizer exposes.",
            quotes=[wrong.quote, cured.quote],
            fix="Rule out a race with `compute-sanitizer --tool racecheck`, then build with another CUDA release.",
        )


def _versions(facts: Facts, release: BadRelease) -> list[Quoted[Version]]:
    stack = facts.stack
    driver = Quoted(parse_version(stack.driver.value), stack.driver.quote) if stack.driver else None
    stated = {
        "cuda": [stack.runtime or stack.toolkit],
        "cudnn": [stack.cudnn],
        "nccl": [stack.nccl],
        "torch": [stack.torch],
        "driver": [driver],
    }
    return [version for version in stated[release.component] if version]


def _affects_the_cards(facts: Facts, release: BadRelease) -> bool:
    cards = [(card.name, card.capability) for card, _ in facts.stack.cards]
    unnamed = [(None, capability) for capability, _ in facts.stack.capabilities]
    return not release.cards or any(release.affects_card(*card) for card in [*cards, *unnamed])
