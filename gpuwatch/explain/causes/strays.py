"""Stray contexts that the live rules would wait to confirm.

An alert must not cry wolf. A table is pasted because someone is asking about it, so a likely stray is worth naming.
"""

from collections import Counter
from collections.abc import Iterator

from gpuwatch.detect.placement.footprint import LARGEST_CONTEXT
from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.table import Table
from gpuwatch.model.gpu import Gpu
from gpuwatch.text import GIB, MIB, counted, format_size, named

SMALLEST_CONTEXT = 50 * MIB
BARE_CONTEXT = GIB
NEARBY_PIDS = 1000
LARGER = 1.5  # times the context: where the process works
FAR_LARGER = 4
EQUAL = 1.05  # the largest of one job's contexts to the smallest


def stray_causes(facts: Facts, table: Table) -> Iterator[Cause]:
    yield from _by_user(table)
    yield from _in_helpers(table)
    sizes: dict[int, dict[int, int]] = {}  # by pid, then by GPU
    for gpu in table.snapshot.gpus:
        for held in gpu.allocations or ():
            if held.kind != "graphics" and (held.memory_used or 0) >= SMALLEST_CONTEXT:
                sizes.setdefault(held.pid, {})[gpu.index] = held.memory_used or 0
    found: dict[tuple[int, ...], list[int]] = {}  # GPUs, by the pids that stray onto them
    for gpu in table.snapshot.gpus:
        if pids := tuple(pid for pid in sizes if _is_stray(facts, gpu, pid, sizes)):
            found.setdefault(pids, []).append(gpu.index)
    for pids, gpus in found.items():
        homes = sorted({index for pid in pids for index in _homes(sizes[pid])} - set(gpus))
        who = f"Process {pids[0]} holds" if len(pids) == 1 else f"{len(pids)} processes hold"
        size = format_size(sum(sizes[pid][index] for pid in pids for index in gpus))
        contexts = "a bare context takes" if len(pids) * len(gpus) == 1 else "bare contexts take"
        yield Cause(
            kind="stray_context",
            weight="state",
            confidence="low",
            summary=f"{who} {size} on {named('GPU', gpus)}, about what {contexts}, though the work is on "
            f"{named('GPU', homes)}.",
            quotes=[quote for (_, pid), quote in table.process_rows.items() if pid in pids],
            gpus=tuple(gpus),
            pids=pids,
        )


def _homes(own: dict[int, int]) -> list[int]:
    return [index for index, size in own.items() if FAR_LARGER * size > max(own.values())]


def _is_stray(facts: Facts, gpu: Gpu, pid: int, sizes: dict[int, dict[int, int]]) -> bool:
    own = sizes[pid]
    size, home = own.get(gpu.index), max(own.values())
    if not size or size > LARGEST_CONTEXT or size == home:
        return False
    sharers = [theirs[gpu.index] for other, theirs in sizes.items() if other != pid and gpu.index in theirs]
    # Some libraries open every card that they can see.
    if size <= BARE_CONTEXT and home >= FAR_LARGER * size and (gpu.utilization == 0 or sharers):
        return True
    # Otherwise only the first is suspected, where calls that name no device land.
    if gpu.index != min(own):
        return False
    if any(theirs >= LARGER * size for theirs in sharers):
        return len(own) == 2 and home >= LARGER * size  # it is on another rank's GPU
    if gpu.utilization or size > BARE_CONTEXT:
        return False
    asked = facts.launch.asked.value.devices if facts.launch.asked and not facts.launch.visible else ()
    return set(asked) == own.keys() - {gpu.index} or (
        len(own) == 2 and (home >= LARGER * size or max(own) > min(own) + 1)
    )


def _in_helpers(table: Table) -> Iterator[Cause]:
    """Equal contexts in processes that were started just after a large one of the same program."""
    commands = {process.pid: process.command for process in table.snapshot.processes}
    on_gpus = Counter(pid for _, pid in table.process_rows)
    for gpu in table.snapshot.gpus:
        sizes = {held.pid: held.memory_used or 0 for held in gpu.allocations or () if held.kind != "graphics"}
        if not sizes:
            continue
        main = max(sizes, key=sizes.__getitem__)
        helpers = [
            pid
            for pid, size in sizes.items()
            if SMALLEST_CONTEXT <= size <= min(BARE_CONTEXT, sizes[main] / 3)
            and 0 < pid - main < NEARBY_PIDS
            and (commands[pid], on_gpus[pid]) == (commands[main], 1)
        ]
        if len(helpers) > 1 and len({sizes[pid] for pid in helpers}) == 1:
            yield Cause(
                kind="stray_context",
                weight="state",
                confidence="low",
                summary=f"{len(helpers)} processes that started just after process {main} each hold a bare context of "
                f"{format_size(sizes[helpers[0]])} on GPU {gpu.index}, as its data loaders or other ranks would.",
                quotes=[table.process_rows[gpu.index, pid] for pid in (main, *helpers)],
                fix="Keep CUDA calls out of data loader workers, and call `torch.cuda.set_device(local_rank)` first "
                "in every rank.",
                gpus=(gpu.index,),
                pids=tuple(helpers),
            )


def _by_user(table: Table) -> Iterator[Cause]:
    """gpustat prints users without pids. A user's small, equal shares of one GPU, one for each other rank, tell."""
    for index, holders in table.by_user.items():
        for user in dict.fromkeys(name for name, _ in holders):
            small = [size for name, size in holders if name == user and SMALLEST_CONTEXT <= size <= LARGEST_CONTEXT]
            homes = [
                other
                for other, theirs in table.by_user.items()
                if other != index and any(name == user and size > 2 * max(small, default=0) for name, size in theirs)
            ]
            if len(small) == len(homes) > 1 and max(small) <= EQUAL * min(small):
                yield Cause(
                    kind="stray_context",
                    weight="state",
                    summary=f"{user} has {counted(len(small), 'context')} of {format_size(small[0])} on GPU {index}, "
                    f"one for each rank that works on {named('GPU', homes)}.",
                    quotes=[table.gpu_rows.get(gpu) for gpu in (index, *homes)],
                    gpus=(index,),
                )
