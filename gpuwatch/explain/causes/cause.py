"""What a rule concludes."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from gpuwatch.explain.catalog import Weight
from gpuwatch.explain.page import Quote
from gpuwatch.model.finding import Confidence, Finding, Severity


class Cause(Struct, frozen=True, kw_only=True):
    kind: str
    summary: str
    quotes: Sequence[Quote | None]  # the first is where it happened
    weight: Weight | Literal["state"] = "proof"  # a state is something amiss that is not known to have failed a job
    reasoning: Sequence[str] = ()  # the arithmetic, a sentence at a time; empty ones are left out
    fix: str = ""  # if the kind's own advice is not the best
    maybe: Sequence[str] = ()  # other kinds that could be behind the same lines
    replaces: Sequence[str] = ()  # kinds that the same lines would be taken for
    underlies: Sequence[str] = ()  # kinds that this one is the reason for, and comes before
    confidence: Confidence | None = None  # if the weight's own does not fit
    severity: Severity | None = None
    gpus: tuple[int, ...] = ()
    pids: tuple[int, ...] = ()
    reasoned: bool = True  # False if a message was merely recognised
    detected: Finding | None = None  # by a live detector, which may know more

    @property
    def position(self) -> int:
        return next((quote.position for quote in self.quotes if quote), 0)
