"""The processes that a command left behind."""

import os
import time
from collections.abc import Collection
from pathlib import Path

from msgspec import Struct

from gpuwatch.collect import procfs
from gpuwatch.text import program_name

# Workers and resource trackers notice their parent's end only a moment after it, so they get this long to exit.
_EXIT_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.05


class Leftover(Struct, frozen=True):
    pid: int
    name: str


def find_leftovers(own_helpers: Collection[int]) -> list[Leftover]:
    """This process adopts the command's orphans, so the leftovers are its descendants other than `own_helpers`."""
    deadline = time.monotonic() + _EXIT_GRACE_SECONDS
    while (pids := descendants(own_helpers)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    commands = {pid: procfs.parse_command(procfs.read_raw_command(pid) or b"", hide_arguments=False) for pid in pids}
    return [Leftover(pid, program_name(command)) for pid, command in commands.items()]


def descendants(without: Collection[int] = ()) -> list[int]:
    """This process's live descendants, leaving out the branches that start at `without`."""
    children: dict[int, list[int]] = {}
    for path in Path(procfs.PROC).iterdir():
        stat = procfs.read_stat(int(path.name)) if path.name.isdigit() else None
        if stat and stat.state != "Z" and int(path.name) not in without:
            children.setdefault(stat.ppid, []).append(int(path.name))
    found, parents = [], [os.getpid()]
    while parents:
        generation = children.pop(parents.pop(), [])
        found += generation
        parents += generation
    return sorted(found)
