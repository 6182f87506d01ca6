"""Finds the node's processes of some sort, such as Slurm's step daemons, reading little of /proc each time."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

from gpuwatch.collect import procfs

Result = TypeVar("Result")


class ProcessScan(Generic[Result]):
    def __init__(self, read: Callable[[int], Result | None]) -> None:
        """`read` returns what the caller wants to know of a pid, such as its job, or None for other processes."""
        self._read = read
        self._seen: set[int] = set()
        self._cached: dict[int, Result | None] = {}

    def scan(self) -> set[Result]:
        with os.scandir(procfs.PROC) as entries:
            pids = [int(entry.name) for entry in entries if entry.name.isdigit()]
        results = {pid: self._cached[pid] if pid in self._cached else self._read(pid) for pid in pids}
        # A process that was just forked may not have its title and cgroup yet, so only its second reading is cached.
        self._cached = {pid: result for pid, result in results.items() if pid in self._seen}
        self._seen = set(results)
        return {result for result in results.values() if result is not None}
