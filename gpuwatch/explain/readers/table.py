"""A pasted table of a node's GPUs, whichever tool printed it."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from gpuwatch.explain.document import Quote
from gpuwatch.explain.phrases import parse_size
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.process import Process
from gpuwatch.model.snapshot import Snapshot

SIZE = r"\d{1,7}(?:\.\d{1,3})?\s?(?:[KMG]i)?[MG]?B"
MAX_GPUS = 64
MAX_PROCESSES = 512
_COMPUTE_MODES = {
    "default": "default",
    "prohibited": "prohibited",
    "e.": "exclusive_process",
    "exclusive": "exclusive_process",
}


class PastedTable(Struct, kw_only=True):
    snapshot: Snapshot
    name_rows: dict[int, Quote] = {}  # by GPU index
    gpu_rows: dict[int, Quote] = {}
    process_rows: dict[tuple[int, int], Quote] = {}  # by GPU index and pid
    unreadable: dict[int, int] = {}  # how many of a GPU's readings are ERR!
    by_user: dict[int, list[tuple[str, int]]] = {}  # users and their memory, where a tool prints no pids
    run_hours: dict[int, float] = {}  # by pid
    drives_display: bool = False

    def rows_of(self, gpus: Iterable[int], pids: Container[int] = ()) -> list[Quote | None]:
        """The rows of these GPUs, and then those of these processes."""
        processes = (quote for (_, pid), quote in self.process_rows.items() if pid in pids)
        return [*map(self.gpu_rows.get, gpus), *processes]


@dataclass
class TableBuilder:
    """A table while it is being read."""

    readings: dict[int, dict[str, Any]] = field(default_factory=dict)  # Gpu's fields, by index
    allocations: dict[tuple[int, int], Allocation] = field(default_factory=dict)
    processes: dict[int, Process] = field(default_factory=dict)
    lists_processes: bool = False  # it has a complete list of processes
    table: PastedTable = field(default_factory=lambda: PastedTable(snapshot=Snapshot(time=0, gpus=(), processes=())))

    def add_gpu(self, index: int, quote: Quote, **readings: Any) -> None:
        if len(self.readings) < MAX_GPUS:
            self.readings[index] = readings
            self.table.gpu_rows[index] = self.table.name_rows[index] = quote

    def add_process(
        self, index: int, allocation: Allocation, quote: Quote, command: str, user: str | None = None
    ) -> None:
        if len(self.allocations) < MAX_PROCESSES and index < MAX_GPUS:
            self.allocations[index, allocation.pid] = allocation
            self.table.process_rows[index, allocation.pid] = quote
            self.processes[allocation.pid] = Process(
                pid=allocation.pid, user=user, command=tuple(command.split()) or None
            )

    def finished(self) -> PastedTable:
        indices = sorted(self.readings.keys() | {index for index, _ in self.allocations})
        gpus, processes = tuple(map(self._gpu, indices)), tuple(self.processes.values())
        self.table.snapshot = Snapshot(time=0, gpus=gpus, processes=processes)
        return self.table

    def _gpu(self, index: int) -> Gpu:
        readings = self.readings.get(index, {})
        own = tuple(allocation for (gpu, _), allocation in self.allocations.items() if gpu == index)
        total, used = readings.get("memory_total"), readings.get("memory_used")
        if total is not None and used is not None and readings.get("memory_free") is None:
            readings["memory_free"] = max(0, total - used)
        # The detectors know a GPU by its UUID, which tables do not print.
        return Gpu(
            index=index, uuid=f"pasted-{index}", allocations=own if own or self.lists_processes else None, **readings
        )


def size_in(cell: str | None) -> int | None:
    match = re.search(SIZE, cell or "")
    return parse_size("".join(match[0].split())) if match else None


def number_in(cell: str | None, unit: str = "") -> float | None:
    match = re.search(rf"(?<![\w.])(\d{{1,9}}(?:\.\d{{1,9}})?)\s?{unit}", cell or "")
    return float(match[1]) if match else None


def compute_mode_in(cell: str | None) -> str | None:
    return next((mode for word, mode in _COMPUTE_MODES.items() if word in (cell or "").lower()), None)
