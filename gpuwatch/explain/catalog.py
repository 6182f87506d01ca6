"""The messages that gpuwatch knows, and the advice for each kind of cause. The data is in messages/ and kinds.toml.

To teach `explain` a message, add a `KnownMessage` to a file in messages/:

    [host_allocation]
    kind = "oom_host"
    weight = "proof"
    says = ["DefaultCPUAllocator: {can't allocate memory|not enough memory}: you tried to allocate {requested}"]
    summary = "A request for {requested} of the machine's RAM failed."

Each template needs a real line that it matches, in tests/cases/messages. Also add an incident that shows the finding
to tests/cases/explain, with a line in its labels.jsonl, and run `pytest tests/explain`.
"""

import functools
import tomllib
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from gpuwatch.explain.phrases import Phrase, wordings
from gpuwatch.model.finding import Severity

# proof: names its cause.  error: a failure with one usual cause.  aftermath: a failure that mostly follows another.
# vague: a failure with several causes.  warning: the job may have carried on.
Weight = Literal["proof", "error", "aftermath", "vague", "warning"]

_FOLDER = Path(__file__).parent


class KnownMessage(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One thing that programs say, in all its wordings. Without a `kind` it is a fact for the rules to use."""

    says: tuple[str, ...]  # see phrases.py
    kind: str | None = None
    weight: Weight = "error"
    severity: Severity | None = None  # if not `warning`
    summary: str = ""  # may use the `{fields}` that every wording captures
    fix: str = ""  # if the kind's own advice is not the best
    maybe: tuple[str, ...] = ()  # other kinds that could be behind it
    needs: tuple[str, ...] = ()  # it counts only if one of these messages is also in the text
    unless: tuple[str, ...] = ()  # it counts only if none of these is
    near: tuple[str, ...] = ()  # it counts only with a word from each of these lists within a line or so
    codes: tuple[int, ...] = ()  # CUDA's numbers for it, before and after release 10.1 renumbered them
    opens_table: bool = False  # the prefilter keeps the table that follows it


class Advice(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    fix: str
    candidate: str = ""  # completes "It could also be that"
    ask: str = ""  # what to paste to tell
    follows: tuple[str, ...] = ()  # kinds that cause this one, which is then not reported beside them


@functools.cache
def messages() -> dict[str, KnownMessage]:
    found: dict[str, KnownMessage] = {}
    for path in sorted((_FOLDER / "messages").glob("*.toml")):
        entries = msgspec.convert(tomllib.loads(path.read_text(encoding="utf-8")), dict[str, KnownMessage])
        if repeated := entries.keys() & found.keys():
            raise ValueError(f"{path.name} repeats {sorted(repeated)}")
        found |= entries
    return found


@functools.cache
def phrases() -> dict[Phrase, str]:
    """Every wording, with the name of its message."""
    return {
        Phrase(wording, message.opens_table): name
        for name, message in messages().items()
        for template in message.says
        for wording in wordings(template)
    }


@functools.cache
def by_longest_part() -> dict[str, list[tuple[Phrase, str]]]:
    """The wordings by their longest literal, so that one substring test rules out many.

    `_words` lists serve only `near`.
    """
    index: dict[str, list[tuple[Phrase, str]]] = {}
    for phrase, name in phrases().items():
        if not name.endswith("_words"):
            index.setdefault(phrase.longest, []).append((phrase, name))
    return index


@functools.cache
def phrases_of(name: str) -> list[Phrase]:
    return [phrase for phrase, owner in phrases().items() if owner == name]


@functools.cache
def advice() -> dict[str, Advice]:
    return msgspec.convert(tomllib.loads((_FOLDER / "kinds.toml").read_text(encoding="utf-8")), dict[str, Advice])
