"""The facts that the readers find in a text, for the rules in causes/ to use."""

from collections.abc import Collection
from itertools import chain, islice

from msgspec import Struct

from gpuwatch.explain.catalog import messages
from gpuwatch.explain.page import Page
from gpuwatch.explain.readers.growth import Series, read_series
from gpuwatch.explain.readers.launch import Launch, read_launch
from gpuwatch.explain.readers.listings import read_csv, read_gpustat, read_query_report
from gpuwatch.explain.readers.shortages import Shortage, read_shortages
from gpuwatch.explain.readers.signs import Signs, read_signs
from gpuwatch.explain.readers.smi import read_boxed_tables
from gpuwatch.explain.readers.stack import Stack, read_stack
from gpuwatch.explain.readers.table import Table
from gpuwatch.model.snapshot import Snapshot

_MAX_TABLES = 500


class Facts(Struct, frozen=True, kw_only=True):
    page: Page
    signs: Signs
    stack: Stack
    launch: Launch
    shortages: list[Shortage]
    series: list[Series]
    tables: list[Table]  # those in the text
    witnessed: Table | None  # what `gpuwatch run` saw
    own_pids: frozenset[int]  # the pids of the command that `gpuwatch run` ran

    @property
    def has_errors(self) -> bool:
        return bool(self.shortages) or any(messages()[sign.name].kind for sign in self.signs)

    @property
    def looks(self) -> list[Table]:
        """The table that `gpuwatch run` observed, which is the most reliable, and then the pasted ones."""
        return [self.witnessed, *self.tables] if self.witnessed else self.tables


def read_facts(page: Page, seen: Snapshot | None, pids: Collection[int]) -> Facts:
    signs = read_signs(page)
    readers = (read_boxed_tables, read_gpustat, read_query_report, read_csv)
    tables = list(islice(chain.from_iterable(read(page) for read in readers), _MAX_TABLES))
    witnessed = Table(snapshot=seen) if seen else None
    first_error = next((sign.quote.position for sign in signs if messages()[sign.name].kind), None)
    return Facts(
        page=page,
        signs=signs,
        stack=read_stack(page, signs, [witnessed, *tables] if witnessed else tables),
        launch=read_launch(page, first_error),
        shortages=read_shortages(signs),
        series=list(read_series(page, tables)),
        tables=tables,
        witnessed=witnessed,
        own_pids=frozenset(pids),
    )
