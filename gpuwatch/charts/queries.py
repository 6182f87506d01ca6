"""The charts that the API offers, the same from either source."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from gpuwatch.charts.gaps import find_coverage
from gpuwatch.charts.grid import ChartSource, Grid, OwnerFilter, Unavailable, add_up, check_range, plan
from gpuwatch.charts.hosts import HostColumns, host_series
from gpuwatch.charts.stored import StoredSource
from gpuwatch.config.history import HistorySettings
from gpuwatch.model.charts import Chart, Column, GpuHistory, NodeHistory, OwnerHistory, ProcessSeries, ShareSeries
from gpuwatch.store import user_jobs
from gpuwatch.store.history import History
from gpuwatch.store.merging import OTHER_PROCESSES
from gpuwatch.store.stays import find_stays

# A reader cannot tell more lines than this apart in one chart.
MAX_PROCESSES = 24
MAX_GPUS = 32

# Says whether a node has been retired. Totals wait for a silent node only until then.
IsRetired = Callable[[str], bool]


class Window(NamedTuple):
    since: float
    until: float
    points: int = 400


def gpu_history(history: History, node: str, gpu: str, window: Window) -> GpuHistory:
    source, grid = _prepare(history, window, window.until - window.since)
    chart = GpuHistory(times=grid.times, step=grid.step, source=source.name, node=node)
    with _noting_unavailable(chart):
        chart.gpu, processes = source.gpu(node, gpu, grid)
        chart.processes = _largest(processes)
    return chart


def node_history(history: History, node: str, window: Window) -> NodeHistory:
    source, grid = _prepare(history, window, window.until - window.since)
    chart = NodeHistory(times=grid.times, step=grid.step, source=source.name, node=node)
    with _noting_unavailable(chart):
        chart.gpus = sorted(source.node(node, grid), key=lambda card: card.index)
    return chart


def job_history(history: History, job_id: str, window: Window, is_retired: IsRetired | None = None) -> OwnerHistory:
    with history.database.reading() as db:
        rows = user_jobs.find_job(db, job_id)
    owner = OwnerFilter(job_ids=frozenset(row.job.id for row in rows))
    return _owner_history(history, owner, [row.id for row in rows], window, is_retired)


def user_history(history: History, user: str, window: Window, is_retired: IsRetired | None = None) -> OwnerHistory:
    with history.database.reading() as db:
        row_ids = user_jobs.find_user(db, user)
    return _owner_history(history, OwnerFilter(user=user), row_ids, window, is_retired)


def _owner_history(
    history: History, owner: OwnerFilter, row_ids: Sequence[int], window: Window, is_retired: IsRetired | None
) -> OwnerHistory:
    check_range(window.since, window.until)
    with history.database.reading() as db:
        spans = user_jobs.node_spans(db, row_ids, window.since, window.until)
        stays = find_stays(db, row_ids, window.since, window.until)
    stays = [stay for stay in stays if not (is_retired and is_retired(stay.node))]
    source, grid = _prepare(history, window, sum(span.until - span.since for span in spans))
    chart = OwnerHistory(times=grid.times, step=grid.step, source=source.name)
    with _noting_unavailable(chart):
        shares, reported = source.shares(owner, spans, grid)
        shares.sort(key=lambda share: -_area(share.memory))
        coverage = find_coverage(stays, reported, grid)
        known, chart.gaps, chart.nodes_left_out = coverage.known, coverage.gaps, coverage.nodes_left_out
        chart.memory = known(add_up([grid.column(), *(share.memory for share in shares)]))
        chart.peak_memory = known(add_up([grid.column(), *(share.peak_memory for share in shares)]))
        chart.utilization, chart.gpu_count = grid.column(), [None] * grid.length
        for step in set(range(grid.length)) - coverage.unknown_steps:
            busy = [value for share in shares if (value := share.utilization[step]) is not None]
            present = sum(share.memory[step] is not None or share.utilization[step] is not None for share in shares)
            chart.utilization[step] = round(sum(busy) / len(busy), 1) if busy else None
            chart.gpu_count[step] = present or None
        if owner.job_ids and len(shares) > MAX_GPUS:
            shares = _unusual_first(shares)
        chart.gpus = sorted(shares[:MAX_GPUS], key=lambda share: (share.node, share.gpu))
        chart.gpus_left_out = len(shares) - len(chart.gpus)
        if owner.job_ids:
            parts = source.hosts(owner, spans, grid)
            chart.host = host_series([HostColumns(name, known(mean), known(high)) for name, mean, high in parts])
    return chart


def _unusual_first(shares: list[ShareSeries]) -> list[ShareSeries]:
    """A large job's ranks have about the same memory, and the ones to see are those whose work is unlike the rest."""
    steps = zip(*(share.utilization for share in shares), strict=True)
    ordered = (sorted(value for value in step if value is not None) or [0] for step in steps)
    medians = [step[len(step) // 2] for step in ordered]

    def distance(share: ShareSeries) -> float:
        return sum(abs(own - usual) for own, usual in zip(share.utilization, medians, strict=True) if own is not None)

    return sorted(shares, key=distance, reverse=True)


def _prepare(history: History, window: Window, node_seconds: float) -> tuple[ChartSource, Grid]:
    check_range(window.since, window.until)
    source = _promql_source(history.settings) if history.settings.prometheus else StoredSource(history)
    return source, plan(*window, source.tiers(window.since), node_seconds)


@lru_cache(maxsize=1)
def _promql_source(settings: HistorySettings) -> ChartSource:
    """Cached to reuse its connections. The imports are late, since an agent should not pay for loading urllib3."""
    from gpuwatch.charts.prometheus import Prometheus
    from gpuwatch.charts.promql import PromqlSource

    return PromqlSource(Prometheus(settings))


@contextmanager
def _noting_unavailable(chart: Chart) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        chart.unavailable = str(error)


def _area(column: Column) -> float:
    return sum(filter(None, column))


def _largest(processes: list[ProcessSeries]) -> list[ProcessSeries]:
    """The largest processes in order of appearance, which keeps a stacked chart stable, and then the rest as one."""

    # A process that filled the card and died at once has little area, and is the one that people look for.
    highest = max(processes, key=lambda series: max(filter(None, series.peak_memory), default=0), default=None)

    def rank(series: ProcessSeries) -> tuple[bool, bool, float]:
        is_already_a_sum_of_others = series.pid is None and not series.job
        return is_already_a_sum_of_others, series is not highest, -_area(series.memory)

    by_size = sorted(processes, key=rank)
    room = MAX_PROCESSES if len(by_size) <= MAX_PROCESSES else MAX_PROCESSES - 1
    kept, rest = sorted(by_size[:room], key=_appearance), by_size[room:]
    if rest:
        memory = add_up([series.memory for series in rest])
        peaks = zip(memory, *(series.peak_memory for series in rest), strict=True)
        others = ProcessSeries(
            pid=None,
            name=OTHER_PROCESSES,
            user=None,
            job=None,
            memory=memory,
            peak_memory=[max(filter(None, step), default=step[0]) for step in peaks],
            utilization=add_up([series.utilization for series in rest]),
        )
        kept.append(others)
    return kept


def _appearance(series: ProcessSeries) -> tuple[int, int]:
    steps = enumerate(zip(series.memory, series.utilization, strict=True))
    return next((step for step, values in steps if values != (None, None)), 0), series.pid or 0
