"""Charts' figures from the tiers in SQLite."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpuwatch.model.charts import Band, Column, GpuSeries, ProcessSeries, ShareSeries
from gpuwatch.model.history import GpuRollup, Rollup, Tenant
from gpuwatch.model.readings import STORED_RESOLUTIONS
from gpuwatch.store import tiers
from gpuwatch.store.charts.grid import Grid, Stay, Whose, latest_card
from gpuwatch.store.history import History
from gpuwatch.store.merging import merge
from gpuwatch.store.upkeep import read_marks
from gpuwatch.text import MIB

_PERMILLE = 0.1


class StoredSource:
    name = "sqlite"

    def __init__(self, history: History) -> None:
        self._history = history

    def tiers(self, since: float) -> Sequence[tiers.Tier]:
        # What lies beyond retention is gone from every tier, and is no reason to take a coarser one.
        kept_from = self._history.clock() - self._history.settings.retention
        with self._history.database.reading() as db:
            return tiers.covering(max(since, kept_from), read_marks(db))

    def gpu(self, node: str, gpu: str, grid: Grid) -> tuple[GpuSeries | None, list[ProcessSeries]]:
        def only_that_gpu(piece: Rollup) -> Rollup:
            places = [place for place, card in enumerate(piece.gpus) if gpu in (card.uuid, str(card.index))]
            rows = tuple(replace(row, gpu=places.index(row.gpu)) for row in piece.processes if row.gpu in places)
            return replace(piece, gpus=tuple(piece.gpus[place] for place in places), processes=rows)

        steps = list(self._steps(Stay(node, grid.start, grid.end), grid, only_that_gpu))
        card = latest_card(_gpu_series(steps, grid), gpu)
        return card, _process_series(steps, grid, card.uuid) if card else []

    def node(self, node: str, grid: Grid) -> list[GpuSeries]:
        steps = self._steps(Stay(node, grid.start, grid.end), grid, lambda piece: replace(piece, processes=()))
        return _gpu_series(steps, grid)

    def shares(self, whose: Whose, stays: Sequence[Stay], grid: Grid) -> list[ShareSeries]:
        def is_theirs(tenant: Tenant) -> bool:
            return tenant.user == whose.user if whose.user else bool(tenant.job and tenant.job.id in whose.job_ids)

        def only_theirs(piece: Rollup) -> Rollup:
            # Every GPU stays, since a mean counts the time in which they were not on it.
            theirs = list(map(is_theirs, piece.tenants))
            gpus = tuple(replace(gpu, low=(), mean=(), high=gpu.high[:1]) for gpu in piece.gpus)
            return replace(piece, gpus=gpus, processes=tuple(row for row in piece.processes if theirs[row.tenant]))

        shares: dict[tuple[str, str], ShareSeries] = {}
        for stay in stays:
            for step, piece in self._steps(stay, grid, only_theirs):
                for process in piece.processes:
                    gpu = piece.gpus[process.gpu]
                    share = shares.get((stay.node, gpu.uuid))
                    if share is None:
                        share = shares[stay.node, gpu.uuid] = ShareSeries(
                            node=stay.node, gpu=gpu.index, uuid=gpu.uuid, **_columns(grid)
                        )
                    _add(share.memory, step, process.memory_mib, MIB)
                    _add(share.utilization, step, process.utilization_permille, _PERMILLE)
                    _add(share.peak_memory, step, process.peak_memory_mib, MIB)
                    # Processes that ran one after another never had their peaks together.
                    if (peak := share.peak_memory[step]) and gpu.high and gpu.high[0]:
                        share.peak_memory[step] = min(peak, gpu.high[0] * MIB)
        return list(shares.values())

    def _steps(self, stay: Stay, grid: Grid, narrow: Callable[[Rollup], Rollup]) -> Iterator[tuple[int, Rollup]]:
        """One rollup for each step that has data, in order. `narrow` drops what need not be merged."""
        since = tiers.floor_to(stay.since, grid.step)
        until = min(grid.end, tiers.floor_to(stay.until, grid.step) + grid.step)
        with self._history.database.reading() as db:
            node = db.conn.execute("select id from nodes where name = ?", (stay.node,)).fetchone()
            rows = tiers.read(db, grid.tier, node[0], since, until) if node else []
        within, across = defaultdict(list), {}
        for piece in map(narrow, tiers.unpack(rows)):
            within[int((piece.middle - grid.start) // grid.step)].append(piece)
            # Samples may be further apart than steps, and that is no gap.
            first, last = (math.ceil((moment - grid.start) / grid.step - 0.5) for moment in (piece.start, piece.end))
            across.update(dict.fromkeys(range(first, last), piece))
        for step in range(grid.length):
            if step in within:
                yield step, merge(within.pop(step))
            elif step in across:
                yield step, across[step]


def _columns(grid: Grid) -> dict[str, Column]:
    return {name: grid.column() for name in ("memory", "peak_memory", "utilization")}


def _add(column: Column, step: int, figure: int | None, unit: float) -> None:
    if figure is not None:
        column[step] = round((column[step] or 0) + figure * unit, 1)


def _gpu_series(steps: Iterable[tuple[int, Rollup]], grid: Grid) -> list[GpuSeries]:
    cards: dict[str, GpuSeries] = {}
    for step, piece in steps:
        for gpu in piece.gpus:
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
    for (name, unit), low, mean, high in zip(STORED_RESOLUTIONS.items(), gpu.low, gpu.mean, gpu.high, strict=False):
        if low is None or mean is None or high is None:
            continue
        band = card.readings.get(name)
        if band is None:
            band = card.readings[name] = Band(min=grid.column(), mean=grid.column(), max=grid.column())
        band.min[step], band.mean[step], band.max[step] = (round(value * unit, 1) for value in (low, mean, high))


def _process_series(steps: list[tuple[int, Rollup]], grid: Grid, uuid: str) -> list[ProcessSeries]:
    found: dict[object, ProcessSeries] = {}
    for step, piece in steps:
        for process in piece.processes:
            if piece.gpus[process.gpu].uuid != uuid:
                continue
            tenant = piece.tenants[process.tenant]
            # Its job's details may be filled in later, and it is still the same process.
            key = process.pid, process.name, tenant.user, tenant.job and tenant.job.id
            if key not in found:
                found[key] = ProcessSeries(pid=key[0], name=key[1], user=key[2], job=None, **_columns(grid))
            series = found[key]
            series.job = tenant.job
            _add(series.memory, step, process.memory_mib, MIB)
            _add(series.utilization, step, process.utilization_permille, _PERMILLE)
            if process.peak_memory_mib is not None:
                series.peak_memory[step] = max(series.peak_memory[step] or 0, process.peak_memory_mib * MIB)
    return list(found.values())
