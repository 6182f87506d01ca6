"""What is said once the command has ended."""

import signal
from collections.abc import Iterator, Sequence

from gpuwatch.launch.grants import Slot, slots_of
from gpuwatch.launch.leftovers import Leftover
from gpuwatch.launch.watch import Seen
from gpuwatch.text import counted, format_duration, format_size

_MAX_NAMED = 8  # leftover processes


def describe_numbers(slots: Sequence[Slot]) -> str:
    return "cuda:0" + (f" to cuda:{len(slots) - 1}" if len(slots) > 1 else "")


def describe_ending(name: str, status: int, seconds: float) -> str:
    after = f"after {format_duration(seconds)}"
    if status >= 0:
        return f"{name} {f'exited with status {status}' if status else 'finished'} {after}"
    return f"{name} was killed by signal {-status} ({signal.strsignal(-status)}) {after}"


def describe_peaks(slots: Sequence[Slot], seen: Seen) -> str:
    """For the leased GPUs, and for any other that it was seen on."""
    if not seen.peaks:
        return "peak memory unknown: no sample showed it holding any"
    others = [slot for slot in slots_of(seen.before.gpus) if slot.uuid in seen.peaks]
    parts = []
    for slot in {slot.uuid: slot for slot in [*slots, *others]}.values():
        peak, total = seen.peaks.get(slot.uuid), (slot.instance or slot.gpu).memory_total
        size = "none seen" if peak is None else format_size(peak) + (f" of {format_size(total)}" if total else "")
        parts.append(f"{size} on {slot.label}")
    return "peak memory " + ", ".join(parts)


def describe_leftovers(leftovers: Sequence[Leftover], seen: Seen) -> Iterator[str]:
    if not leftovers:
        return
    yield f"it left {counted(len(leftovers), 'process', 'processes')} running"
    holdings: dict[int, list[str]] = {}
    for gpu in seen.latest.gpus:
        for allocation in gpu.allocations or ():
            size = "memory" if allocation.memory_used is None else format_size(allocation.memory_used)
            holdings.setdefault(allocation.pid, []).append(f"{size} on GPU {gpu.index}")
    for leftover in sorted(leftovers, key=lambda one: one.pid not in holdings)[:_MAX_NAMED]:
        holding = f", holding {' and '.join(holdings[leftover.pid])}" if leftover.pid in holdings else ""
        yield f"  {leftover.name} (pid {leftover.pid}){holding}"
    yield f"  Fix: if that was not meant, `kill {' '.join(str(leftover.pid) for leftover in leftovers)}`."
