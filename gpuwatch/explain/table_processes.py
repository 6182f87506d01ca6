"""Fills in what a pasted table leaves out about its processes, so that the live rules can judge it."""

import re
from collections import Counter, defaultdict
from itertools import count

from msgspec import structs

from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.table import PastedTable
from gpuwatch.model.contexts import MAX_BARE_CONTEXT_BYTES, MAX_CONTEXT_BYTES, MIN_CONTEXT_BYTES
from gpuwatch.model.gpu import Allocation
from gpuwatch.model.process import Process
from gpuwatch.model.snapshot import Snapshot, Visibility

# A program starts its workers soon after itself, so their pids follow its own closely.
_MAX_CHILD_PID_DISTANCE = 1000
# What the tools print for the name of a process that has gone.
_GONE = re.compile(r"-|Unknown Error|\[?Not Found\]?|No Such Process|Zombie Process|.*<defunct>", re.IGNORECASE)


def completed_snapshot(facts: Facts, table: PastedTable) -> Snapshot:
    """The table, with what the rest of the text says about its processes."""
    processes = [process for process in table.snapshot.processes if not _is_gone(facts, process)]
    # If a card drives a display and no display server is listed, processes are hidden, as they are from WSL.
    shows_desktop = any(a.kind == "graphics" for gpu in table.snapshot.gpus for a in gpu.allocations or ())
    hidden = bool(facts.hits.first("container")) or (table.drives_display and not shows_desktop)
    return structs.replace(
        table.snapshot,
        processes=tuple(_with_typed_command(facts, process, table) for process in processes),
        hidden_by=Visibility(pid_namespace=hidden and not processes),
    )


def _is_gone(facts: Facts, process: Process) -> bool:
    mentions = (re.search(rf"\b{process.pid}\b", hit.quote.text) for hit in facts.hits.named("job_is_gone"))
    return bool(_GONE.fullmatch(" ".join(process.command or ()))) or any(mentions)


def _with_typed_command(facts: Facts, process: Process, table: PastedTable) -> Process:
    """Tables cut a command down to its program. The pasted command line has the flags that choose GPUs."""
    asked = facts.launch.asked
    if not asked or not asked.quote or not process.command or facts.launch.visible:
        return process
    words = asked.quote.text.removesuffix("&").split()
    held = {index for index, pid in table.process_rows if pid == process.pid}
    if process.command[0] in words and held >= set(asked.value.devices):
        return structs.replace(process, command=tuple(words[words.index(process.command[0]) :]))
    return process


def with_guessed_parents(snapshot: Snapshot) -> Snapshot:
    """Takes equal, small processes of one program that started just after a GPU's largest for its children."""
    commands = {process.pid: process.command for process in snapshot.processes}
    gpu_counts = Counter(a.pid for gpu in snapshot.gpus for a in gpu.allocations or ())
    parents: dict[int, int] = {}
    for gpu in snapshot.gpus:
        sizes = {a.pid: a.memory_used or 0 for a in gpu.allocations or () if a.kind != "graphics"}
        parent = max(sizes, key=sizes.__getitem__, default=0)
        followers = [pid for pid in sizes if 0 < pid - parent < _MAX_CHILD_PID_DISTANCE and gpu_counts[pid] == 1]
        small = [pid for pid in followers if MIN_CONTEXT_BYTES <= sizes[pid] <= MAX_BARE_CONTEXT_BYTES]
        children = [pid for pid in small if commands.get(pid) == commands.get(parent)]
        if len(children) > 1 and len({sizes[pid] for pid in children}) == 1:
            parents |= dict.fromkeys(children, parent)
    processes = tuple(structs.replace(process, ppid=parents.get(process.pid)) for process in snapshot.processes)
    return structs.replace(snapshot, processes=processes)


def with_guessed_pids(table: PastedTable) -> Snapshot:
    """gpustat may print only users. A user's small rows on a GPU are paired off with their GPUs of larger rows."""
    allocations: dict[int, list[Allocation]] = defaultdict(list)
    processes: list[Process] = []
    pids = count(2)
    for index, rows in table.by_user.items():
        for user in dict.fromkeys(name for name, _ in rows):
            small = [size for name, size in rows if name == user and MIN_CONTEXT_BYTES <= size <= MAX_CONTEXT_BYTES]
            largest = {
                gpu: max((size for name, size in theirs if name == user), default=0)
                for gpu, theirs in table.by_user.items()
            }
            homes = [gpu for gpu, size in largest.items() if gpu != index and size > 2 * max(small, default=0)]
            if len(small) == len(homes) > 1:
                for size, home, pid in zip(small, homes, pids, strict=False):
                    processes.append(Process(pid=pid, user=user))
                    allocations[index].append(Allocation(pid=pid, memory_used=size))
                    allocations[home].append(Allocation(pid=pid, memory_used=largest[home]))
    # Without the other rows, a card's own utilization would be credited to the few processes that are listed.
    gpus = (structs.replace(g, allocations=tuple(allocations[g.index]), utilization=None) for g in table.snapshot.gpus)
    return Snapshot(time=0, gpus=tuple(gpus), processes=tuple(processes))
