"""The facts that the readers find in a text, for the rules in causes/ to use."""

from collections.abc import Collection
from itertools import chain, islice

from msgspec import Struct, structs

from gpuwatch.explain.catalog import messages
from gpuwatch.explain.document import Document
from gpuwatch.explain.ending import Timeline
from gpuwatch.explain.readers.errors import LoggedError
from gpuwatch.explain.readers.growth import Series, read_series
from gpuwatch.explain.readers.hits import Hits, read_hits
from gpuwatch.explain.readers.launch import LoggedLaunch, read_launch
from gpuwatch.explain.readers.listings import read_csv, read_gpustat, read_query_report
from gpuwatch.explain.readers.shortages import Shortage, read_shortages
from gpuwatch.explain.readers.smi import read_boxed_tables
from gpuwatch.explain.readers.stack import Stack, read_stack
from gpuwatch.explain.readers.table import PastedTable
from gpuwatch.model.snapshot import Snapshot

_MAX_TABLES = 500


class Facts(Struct, frozen=True, kw_only=True):
    document: Document
    timeline: Timeline
    errors: list[LoggedError]  # those that may have ended the job
    hits: Hits
    stack: Stack
    launch: LoggedLaunch
    shortages: list[Shortage]
    series: list[Series]
    tables: list[PastedTable]  # those in the text
    observed: PastedTable | None  # what `gpuwatch run` saw
    own_pids: frozenset[int]  # the pids of the command that `gpuwatch run` ran

    @property
    def has_errors(self) -> bool:
        return bool(self.shortages) or any(messages()[hit.name].kind for hit in self.hits)

    @property
    def all_tables(self) -> list[PastedTable]:
        """The table that `gpuwatch run` observed, which is the most reliable, and then the pasted ones."""
        return [self.observed, *self.tables] if self.observed else self.tables


def read_facts(document: Document, timeline: Timeline, seen: Snapshot | None, pids: Collection[int]) -> Facts:
    """The facts of the whole text, with the failures that the job survived among them."""
    hits = read_hits(document, (timeline.before_outlived, timeline.last_advance))
    readers = (read_boxed_tables, read_gpustat, read_query_report, read_csv)
    tables = list(islice(chain.from_iterable(read(document) for read in readers), _MAX_TABLES))
    observed = PastedTable(snapshot=seen) if seen else None
    return Facts(
        document=document,
        timeline=timeline,
        errors=[],
        hits=hits,
        stack=read_stack(document, hits, [observed, *tables] if observed else tables),
        launch=read_launch(document, _first_error(hits)),
        shortages=read_shortages(hits),
        series=list(read_series(document, tables)),
        tables=tables,
        observed=observed,
        own_pids=frozenset(pids),
    )


def narrowed(facts: Facts, start: int) -> Facts:
    """The facts with only those failures that may have ended the job, from `start` on."""
    errors, hits = facts.timeline.failures_from(start, facts.hits)
    if len(hits) == len(facts.hits):
        return structs.replace(facts, errors=errors)
    launch = read_launch(facts.document, _first_error(hits))
    return structs.replace(facts, errors=errors, hits=hits, launch=launch, shortages=read_shortages(hits))


def _first_error(hits: Hits) -> int | None:
    return next((hit.quote.position for hit in hits if messages()[hit.name].kind), None)
