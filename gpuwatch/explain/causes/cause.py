"""What a rule concludes."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from gpuwatch.explain.catalog import Weight
from gpuwatch.explain.document import Quote
from gpuwatch.model.finding import Confidence, Finding, Severity


class Cause(Struct, frozen=True, kw_only=True):
    kind: str
    summary: str
    quotes: Sequence[Quote | None]  # the first is where it happened
    # state: a problem that is not known to have failed a job.  survived: the job went on after it.
    # last_resort: an error of unknown meaning, which is reported only if nothing else is.
    weight: Weight | Literal["state", "survived", "last_resort"] = "proof"
    reasoning: Sequence[str] = ()  # the arithmetic, a sentence at a time; empty ones are left out
    fix: str = ""  # if the kind's own advice is not the best
    maybe: Sequence[str] = ()  # other kinds that could be behind the same lines
    replaces: Sequence[str] = ()  # kinds that the same lines would be mistaken for, which are dropped
    underlies: Sequence[str] = ()  # kinds that this one is the reason for, and comes before
    confidence: Confidence | None = None  # overrides the confidence that the weight implies
    severity: Severity | None = None
    gpus: tuple[int, ...] = ()
    pids: tuple[int, ...] = ()
    reasoned: bool = True  # False if a message was merely recognised
    detected: Finding | None = None  # the finding, if a live detector made it from a table

    @property
    def position(self) -> int:
        return next((quote.position for quote in self.quotes if quote), 0)
