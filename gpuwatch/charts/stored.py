"""Chart data from the tiers in SQLite."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpuwatch.charts.grid import Grid, OwnerFilter, Shares, latest_card
from gpuwatch.charts.hosts import HostColumns
from gpuwatch.model.charts import Band, Column, GpuSeries, ProcessSeries, ShareSeries
from gpuwatch.model.history import GpuRollup, Rollup
from gpuwatch.model.host_use import HOST_READINGS
from gpuwatch.model.readings import STORED_RESOLUTIONS
from gpuwatch.priority import priority
from gpuwatch.store import tiers
from gpuwatch.store.history import History
from gpuwatch.store.merging import job_shares, merge
from gpuwatch.store.retention import read_marks
from gpuwatch.store.user_jobs import NodeSpan
from gpuwatch.text import MIB

_PERMILLE = 0.1
# Python runs one thread at a time, so charts gain nothing from merging side by side, and each one that does slows the
# live pages and agents' pushes.
_merging = threading.Lock()


class StoredSource:
    name = "sqlite"

    def __init__(self, history: History) -> None:
        self._history = history

    def tiers(self, since: float) -> Sequence[tiers.Tier]:
        # No tier has data older than the retention, so a range that starts earlier gains nothing from a coarser one.
        kept_from = self._history.clock() - self._history.settings.retention
        with self._history.database.reading() as db:
            return tiers.covering(max(since, kept_from), read_marks(db))

    def gpu(self, node: str, gpu: str, grid: Grid) -> tuple[GpuSeries | None, list[ProcessSeries]]:
        def only_that_gpu(rollup: Rollup) -> Rollup:
            places = [place for place, card in enumerate(rollup.gpus) if gpu in (card.uuid, str(card.index))]
            rows = tuple(replace(row, gpu=places.index(row.gpu)) for row in rollup.processes if row.gpu in places)
            return replace(rollup, gpus=tuple(rollup.gpus[place] for place in places), processes=rows, hosts=())

        steps = self._steps(NodeSpan(node, grid.start, grid.end), grid, only_that_gpu)
        card = latest_card(_gpu_series(steps, grid), gpu)
        return card, _process_series(steps, grid, card.uuid) if card else []

    def node(self, node: str, grid: Grid) -> list[GpuSeries]:
        steps = self._steps(
            NodeSpan(node, grid.start, grid.end), grid, lambda rollup: replace(rollup, processes=(), hosts=())
        )
        return _gpu_series(steps, grid)

    def shares(self, owner: OwnerFilter, spans: Sequence[NodeSpan], grid: Grid) -> Shares:
        def only_selected(rollup: Rollup) -> Rollup:
            # Every GPU is kept, since a process's mean also counts the time in which it was absent. Of the readings,
            # only the first, the peak of memory_used, is needed.
            selected = list(map(owner.matches, rollup.user_jobs))
            gpus = tuple(replace(gpu, low=(), mean=(), high=gpu.high[:1]) for gpu in rollup.gpus)
            return replace(
                rollup, gpus=gpus, hosts=(), processes=tuple(row for row in rollup.processes if selected[row.user_job])
            )

        shares: dict[tuple[str, str], ShareSeries] = {}
        reported: dict[str, set[int]] = defaultdict(set)
        for span in spans:
            for step, rollup in self._steps(span, grid, only_selected):
                reported[span.node].add(step)
                for place in dict.fromkeys(process.gpu for process in rollup.processes):
                    gpu = rollup.gpus[place]
                    share = shares.get((span.node, gpu.uuid))
                    if share is None:
                        share = shares[span.node, gpu.uuid] = ShareSeries(
                            node=span.node,
                            gpu=gpu.index,
                            uuid=gpu.uuid,
                            clock_event_reasons=[None] * grid.length,
                            **_columns(grid),
                        )
                    _fill_share(share, step, rollup, place)
        return Shares(list(shares.values()), reported)

    def hosts(self, owner: OwnerFilter, spans: Sequence[NodeSpan], grid: Grid) -> list[HostColumns]:
        def only_selected(rollup: Rollup) -> Rollup:
            rows = tuple(row for row in rollup.hosts if owner.matches(rollup.user_jobs[row.user_job]))
            return replace(rollup, gpus=(), processes=(), hosts=rows)

        found: dict[tuple[str, str, str], HostColumns] = {}
        for span in spans:
            for step, rollup in self._steps(span, grid, only_selected):
                for row in rollup.hosts:
                    job = rollup.user_jobs[row.user_job].job
                    for field, mean, high in zip(HOST_READINGS, row.mean, row.high, strict=False):
                        if job and mean is not None and high is not None:
                            key = span.node, job.id, field.name
                            if key not in found:
                                found[key] = HostColumns(field.name, grid.column(), grid.column())
                            found[key].mean[step] = mean * field.resolution
                            found[key].max[step] = high * field.resolution
        return list(found.values())

    def _steps(self, span: NodeSpan, grid: Grid, narrow: Callable[[Rollup], Rollup]) -> list[tuple[int, Rollup]]:
        """One rollup for each step that has data, in order. `narrow` drops what need not be merged."""
        since = tiers.floor_to(span.since, grid.step)
        until = min(grid.end, tiers.floor_to(span.until, grid.step) + grid.step)
        with self._history.database.reading() as db:
            node = db.conn.execute("select id from nodes where name = ?", (span.node,)).fetchone()
            rows = tiers.read(db, grid.tier, node[0], since, until) if node else []
        with _merging:
            return list(_merged(map(narrow, tiers.unpack(rows)), grid))


def _merged(rollups: Iterable[Rollup], grid: Grid) -> Iterator[tuple[int, Rollup]]:
    by_middle, covering = defaultdict(list), {}
    for rollup in rollups:
        priority.give_way()
        by_middle[int((rollup.middle - grid.start) // grid.step)].append(rollup)
        # A rollup that is longer than a step fills each step whose middle it covers, so the chart has no gaps.
        first, last = (math.ceil((moment - grid.start) / grid.step - 0.5) for moment in (rollup.start, rollup.end))
        covering.update(dict.fromkeys(range(first, last), rollup))
    for step in range(grid.length):
        priority.give_way()
        if step in by_middle:
            yield step, merge(by_middle.pop(step))
        elif step in covering:
            yield step, covering[step]


def _columns(grid: Grid) -> dict[str, Column]:
    return {name: grid.column() for name in ("memory", "peak_memory", "utilization")}


def _add(column: Column, step: int, value: int | None, unit: float) -> None:
    if value is not None:
        column[step] = round((column[step] or 0) + value * unit, 1)


def _fill_share(share: ShareSeries, step: int, rollup: Rollup, place: int) -> None:
    """`place` is the GPU's position in the rollup, which has only the owner's processes."""
    gpu, rows = rollup.gpus[place], tuple(row for row in rollup.processes if row.gpu == place)
    jobs = job_shares(replace(rollup, processes=rows)).values()
    share.clock_event_reasons[step] = gpu.clock_event_reasons
    for row in rows:
        _add(share.memory, step, row.memory_mib, MIB)
        _add(share.utilization, step, row.utilization_permille, _PERMILLE)
    # The stored means count 0 while the owner was absent. A user's jobs are taken to have followed one another.
    present = sum(job.milliseconds for job in jobs)
    if (mean := share.utilization[step]) and present < gpu.milliseconds:
        share.utilization[step] = round(max(mean, min(mean * gpu.milliseconds / present, 100)), 1)
    if peaks := [job.peak_memory_mib for job in jobs if job.peak_memory_mib is not None]:
        # A user's jobs may have peaked at different times, so the card's own peak caps their sum.
        card = gpu.high[0] if gpu.high and gpu.high[0] else math.inf
        largest = max(row.peak_memory_mib or 0 for row in rows)
        share.peak_memory[step] = max(largest, min(sum(peaks), card)) * MIB


def _gpu_series(steps: Iterable[tuple[int, Rollup]], grid: Grid) -> list[GpuSeries]:
    cards: dict[str, GpuSeries] = {}
    for step, rollup in steps:
        for gpu in rollup.gpus:
            if gpu.uuid not in cards:
                cards[gpu.uuid] = GpuSeries(uuid=gpu.uuid, index=gpu.index, clock_event_reasons=[None] * grid.length)
            _fill(cards[gpu.uuid], step, gpu, grid)
    return list(cards.values())


def _fill(card: GpuSeries, step: int, gpu: GpuRollup, grid: Grid) -> None:
    card.index = gpu.index
    card.memory_total = gpu.memory_total_mib * MIB if gpu.memory_total_mib else card.memory_total
    card.power_limit_watts = gpu.power_limit_watts or card.power_limit_watts
    card.clock_event_reasons[step] = gpu.clock_event_reasons
    # An older agent has fewer readings, and a newer one more.
    for (name, resolution), low, mean, high in zip(
        STORED_RESOLUTIONS.items(), gpu.low, gpu.mean, gpu.high, strict=False
    ):
        if low is None or mean is None or high is None:
            continue
        band = card.readings.get(name)
        if band is None:
            band = card.readings[name] = Band(min=grid.column(), mean=grid.column(), max=grid.column())
        band.min[step], band.mean[step], band.max[step] = (round(value * resolution, 1) for value in (low, mean, high))


def _process_series(steps: list[tuple[int, Rollup]], grid: Grid, uuid: str) -> list[ProcessSeries]:
    found: dict[object, ProcessSeries] = {}
    for step, rollup in steps:
        for process in rollup.processes:
            if rollup.gpus[process.gpu].uuid != uuid:
                continue
            user_job = rollup.user_jobs[process.user_job]
            # The key has only the job's id, since the scheduler may supply the job's other details later.
            key = process.pid, process.name, user_job.user, user_job.job and user_job.job.id
            if key not in found:
                found[key] = ProcessSeries(pid=key[0], name=key[1], user=key[2], job=None, **_columns(grid))
            series = found[key]
            series.job = user_job.job
            _add(series.memory, step, process.memory_mib, MIB)
            _add(series.utilization, step, process.utilization_permille, _PERMILLE)
            if process.peak_memory_mib is not None:
                series.peak_memory[step] = max(series.peak_memory[step] or 0, process.peak_memory_mib * MIB)
    return list(found.values())
