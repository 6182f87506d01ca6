"""The facts that the readers find in a text, for the rules in causes/ to use."""

from collections.abc import Collection
from itertools import chain, islice

from msgspec import Struct

from gpuwatch.explain.catalog import messages
from gpuwatch.explain.document import Document
from gpuwatch.explain.readers.growth import Series, read_series
from gpuwatch.explain.readers.hits import Hits, read_hits
from gpuwatch.explain.readers.launch import Launch, read_launch
from gpuwatch.explain.readers.listings import read_csv, read_gpustat, read_query_report
from gpuwatch.explain.readers.shortages import Shortage, read_shortages
from gpuwatch.explain.readers.smi import read_boxed_tables
from gpuwatch.explain.readers.stack import Stack, read_stack
from gpuwatch.explain.readers.table import Table
from gpuwatch.model.snapshot import Snapshot

_MAX_TABLES = 500


class Facts(Struct, frozen=True, kw_only=True):
    document: Document
    hits: Hits
    stack: Stack
    launch: Launch
    shortages: list[Shortage]
    series: list[Series]
    tables: list[Table]  # those in the text
    observed: Table | None  # what `gpuwatch run` saw
    own_pids: frozenset[int]  # the pids of the command that `gpuwatch run` ran

    @property
    def has_errors(self) -> bool:
        return bool(self.shortages) or any(messages()[hit.name].kind for hit in self.hits)

    @property
    def all_tables(self) -> list[Table]:
        """The table that `gpuwatch run` observed, which is the most reliable, and then the pasted ones."""
        return [self.observed, *self.tables] if self.observed else self.tables


def read_facts(document: Document, seen: Snapshot | None, pids: Collection[int]) -> Facts:
    hits = read_hits(document)
    readers = (read_boxed_tables, read_gpustat, read_query_report, read_csv)
    tables = list(islice(chain.from_iterable(read(document) for read in readers), _MAX_TABLES))
    observed = Table(snapshot=seen) if seen else None
    first_error = next((hit.quote.position for hit in hits if messages()[hit.name].kind), None)
    return Facts(
        document=document,
        hits=hits,
        stack=read_stack(document, hits, [observed, *tables] if observed else tables),
        launch=read_launch(document, first_error),
        shortages=read_shortages(hits),
        series=list(read_series(document, tables)),
        tables=tables,
        observed=observed,
        own_pids=frozenset(pids),
    )
