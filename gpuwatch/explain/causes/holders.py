"""Memory that a table shows held by dead or idle processes, or on a GPU that was not granted."""

import re
from collections.abc import Collection, Iterator

from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.document import Quote
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.table import PastedTable
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.model.unaccounted import unaccounted
from gpuwatch.text import GIB, format_size, named

# A desktop alone makes a card read a few percent.
_MAX_IDLE_UTILIZATION_PERCENT = 5
# One table cannot show that the power draw is flat, so the draw must be lower than the live rule asks.
_MAX_SPINNING_POWER_FRACTION = 0.3
# A process that reads 0% after running this long has more likely been forgotten than caught between two steps.
_MIN_FORGOTTEN_HOURS = 12
_MIN_IDLE_HOLDER_BYTES = GIB
# Rows of `ps`: for a process that is stopped, and for one that is a notebook's kernel or has run for days.
_STOPPED = r"[^\n|]{0,160}?\bT[sl+]{0,3} "
_FORGOTTEN = r"[^\n|]{0,160}?(?:ipykernel|\b\d{1,3}-\d\d:\d\d:\d\d|\b[A-Z][a-z]{2}\d\d\b)"


def is_spinning(gpu: Gpu) -> bool:
    max_power = _MAX_SPINNING_POWER_FRACTION * (gpu.power_limit_watts or 0)
    return gpu.utilization == 100 and 0 < (gpu.power_watts or 0) <= max_power


def holder_causes(facts: Facts, table: PastedTable, snapshot: Snapshot, stray_pids: Collection[int]) -> Iterator[Cause]:
    yield from _orphans(facts, table, snapshot)
    yield from _idle(facts, table)
    # A process that is already reported as a stray is not reported again for its grant.
    yield from (cause for cause in _outside_grant(facts, table) if cause.pids[0] not in stray_pids)


def _orphans(facts: Facts, table: PastedTable, snapshot: Snapshot) -> Iterator[Cause]:
    if snapshot.hidden_by.pid_namespace:
        return
    sizes, dead = {}, set[int]()
    shows_others = any(a.kind != "graphics" for gpu in table.snapshot.gpus for a in gpu.allocations or ())
    for item in unaccounted(snapshot):
        gpu = item.gpu
        # On a working card, memory may be allocated or freed between the printing of the table's two halves.
        is_idle = gpu.utilization is not None and gpu.utilization <= _MAX_IDLE_UTILIZATION_PERCENT
        # A list that shows other cards' processes would show this one's, and a dead job's kernel may go on spinning.
        has_no_process = not gpu.allocations and (shows_others or is_spinning(gpu))
        is_mostly_unlisted = item.unlisted > (gpu.memory_used or 0) / 2
        if item.unseen or (is_mostly_unlisted and (is_idle or has_no_process or facts.hits.first("job_is_gone"))):
            sizes[gpu.index] = item.size
            dead.update(allocation.pid for allocation in item.unseen)
    if sizes:
        yield Cause(
            kind="orphan_memory",
            weight="state",
            summary=f"{format_size(sum(sizes.values()))} is in use on {named('GPU', sizes)} with no live process "
            "to account for it.",
            quotes=table.rows_of(sizes, dead),
            reasoning=["If the table was taken in a container, look again on the host: it hides others' processes."],
            underlies=["oom_neighbour"],
            gpus=tuple(sizes),
            pids=tuple(sorted(dead)),
        )


def _idle(facts: Facts, table: PastedTable) -> Iterator[Cause]:
    """One reading of 0% proves nothing, so something else in the text must show that the process has long been idle."""
    idle = [gpu for gpu in table.snapshot.gpus if not gpu.utilization]
    working = {a.pid for gpu in table.snapshot.gpus if gpu.utilization for a in gpu.allocations or ()}
    for gpu in idle:
        for held in gpu.allocations or ():
            if held.kind == "graphics" or held.pid in working or (held.memory_used or 0) < _MIN_IDLE_HOLDER_BYTES:
                continue
            row = table.process_rows.get((gpu.index, held.pid))
            stopped = _ps_row(facts, held.pid, _STOPPED)
            if why := stopped or (gpu.utilization == 0 and _long_idle(facts, table, held.pid, row)):
                yield Cause(
                    kind="idle_holder",
                    weight="state",
                    summary=f"Process {held.pid} holds {format_size(held.memory_used or 0)} on GPU {gpu.index} "
                    "and does no work there.",
                    quotes=[table.gpu_rows.get(gpu.index), row, why],
                    gpus=(gpu.index,),
                    pids=(held.pid,),
                )
                return


def _ps_row(facts: Facts, pid: int, rest: str) -> Quote | None:
    # The digit before the pid is ruled out after it, since a pattern that opens with plain text is far faster.
    match = re.search(rf"{pid}(?<!\d{pid})\b{rest}", facts.document.text)
    return facts.document.quote(*match.span()) if match else None


def _long_idle(facts: Facts, table: PastedTable, pid: int, row: Quote | None) -> Quote | None:
    if table.run_hours.get(pid, 0) >= _MIN_FORGOTTEN_HOURS or (row and "ipykernel" in row.text):
        return row
    if listed := _ps_row(facts, pid, _FORGOTTEN):
        return listed
    return hit.quote if (hit := facts.hits.first("left_running")) else None


def _outside_grant(facts: Facts, table: PastedTable) -> Iterator[Cause]:
    """The job was confined to some GPUs, they are empty, and the node's only compute process is elsewhere."""
    granted, gpus = facts.launch.visible_numbers, table.snapshot.gpus
    using = {(gpu.index, a.pid) for gpu in gpus for a in gpu.allocations or () if a.kind != "graphics"}
    pids, used = {pid for _, pid in using}, sorted({index for index, _ in using})
    if not granted or not facts.launch.visible or len(pids) != 1 or facts.has_errors:
        return
    if set(granted) <= {gpu.index for gpu in gpus} and set(granted).isdisjoint(used):
        mixed = len({gpu.name for gpu in gpus}) > 1
        yield Cause(
            kind="unassigned_gpu",
            weight="state",
            confidence="low",
            summary=f"The job was given {named('GPU', granted)}, and the only process on the node runs on "
            f"{named('GPU', used)}.",
            quotes=[facts.launch.visible.quote, *(table.process_rows.get(key) for key in sorted(using))],
            fix="Set `CUDA_DEVICE_ORDER=PCI_BUS_ID`: CUDA numbers mixed cards by their speed." if mixed else "",
            gpus=tuple(used),
            pids=tuple(pids),
        )
