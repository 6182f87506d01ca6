"""Finds the node's processes of some sort, such as Slurm's step daemons, reading little of /proc each time."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

from gpuwatch.collect import procfs

Mark = TypeVar("Mark")


class ProcessScan(Generic[Mark]):
    def __init__(self, read: Callable[[int], Mark | None]) -> None:
        """`read` says what marks the process with a pid, if anything."""
        self._read = read
        self._seen: set[int] = set()
        self._settled: dict[int, Mark | None] = {}

    def take(self) -> set[Mark]:
        with os.scandir(procfs.PROC) as entries:
            pids = [int(entry.name) for entry in entries if entry.name.isdigit()]
        marks = {pid: self._settled[pid] if pid in self._settled else self._read(pid) for pid in pids}
        # A process that was just forked has yet to take its title and cgroup, so each is read twice.
        self._settled = {pid: mark for pid, mark in marks.items() if pid in self._seen}
        self._seen = set(marks)
        return {mark for mark in marks.values() if mark is not None}
