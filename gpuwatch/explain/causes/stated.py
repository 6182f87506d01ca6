"""Causes that a known message states by itself."""

from collections.abc import Iterator

from gpuwatch.explain.catalog import messages
from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.phrases import FIELDS
from gpuwatch.explain.readers.hits import Hit
from gpuwatch.text import format_size


def stated_causes(facts: Facts) -> Iterator[Cause]:
    present = {hit.name for hit in facts.hits}
    for name, message in messages().items():
        applies = (not message.needs or present.intersection(message.needs)) and present.isdisjoint(message.unless)
        if message.kind and applies and (hit := facts.hits.first(name)):
            yield Cause(
                kind=message.kind,
                weight=message.weight,
                summary=message.summary.format_map(_shown(hit)),
                quotes=[hit.quote],
                fix=message.fix.format_map(_shown(hit)),
                maybe=message.maybe,
                severity=message.severity,
                reasoned=False,
            )


def failures(facts: Facts, *kinds: str) -> list[Hit]:
    """The errors that are, or may be, of these kinds."""
    return [
        hit
        for hit in facts.hits
        if (message := messages()[hit.name]).weight != "warning" and {message.kind, *message.maybe}.intersection(kinds)
    ]


def _shown(hit: Hit) -> dict[str, object]:
    shown: dict[str, object] = dict(hit.captures)
    for name, value in hit.captures.items():
        if isinstance(value, int) and FIELDS[name] == "size":
            shown[name] = format_size(value)
        elif name in ("loaded", "wanted") and str(value).isdigit() and (packed := int(value)) >= 1000:
            # cuDNN packs 6.0.21 as 6021, and from version 9 on 9.1.0 as 90100.
            major, rest = divmod(packed, 10_000 if packed >= 90_000 else 1000)
            shown[name] = f"{major}.{rest // 100}.{rest % 100}"
    return shown
