"""What `gpuwatch run` reports once the command has ended."""

import signal
from collections.abc import Collection, Iterator, Sequence

from gpuwatch.alerts.inhibition import without_symptoms
from gpuwatch.launch.grants import Leasable, slots_of
from gpuwatch.launch.leftovers import Leftover
from gpuwatch.launch.watch import Observations
from gpuwatch.model.finding import SEVERITY_RANK, Finding
from gpuwatch.model.kinds import traits_of
from gpuwatch.text import counted, format_duration, format_size

_MAX_LEFTOVERS_NAMED = 8


def describe_numbers(slots: Sequence[Leasable]) -> str:
    return "cuda:0" + (f" to cuda:{len(slots) - 1}" if len(slots) > 1 else "")


def describe_ending(name: str, status: int, seconds: float) -> str:
    after = f"after {format_duration(seconds)}"
    if status >= 0:
        return f"{name} {f'exited with status {status}' if status else 'finished'} {after}"
    return f"{name} was killed by signal {-status} ({signal.strsignal(-status)}) {after}"


def describe_peaks(slots: Sequence[Leasable], seen: Observations) -> str:
    """Covers the leased GPUs, and any other that the command was seen on."""
    if not seen.peaks:
        return "peak memory unknown: no sample showed it holding any"
    others = [slot for slot in slots_of(seen.last_active.gpus) if slot.uuid in seen.peaks]
    parts = []
    for slot in {slot.uuid: slot for slot in [*slots, *others]}.values():
        peak, total = seen.peaks.get(slot.uuid), (slot.instance or slot.gpu).memory_total
        size = "none seen" if peak is None else format_size(peak) + (f" of {format_size(total)}" if total else "")
        parts.append(f"{size} on {slot.label}")
    return "peak memory " + ", ".join(parts)


def describe_utilization(slots: Sequence[Leasable], seen: Observations) -> str | None:
    parts = [
        f"{average.weighted_sum / average.seconds:.0f}% on {slot.label}"
        for slot in slots
        if (average := seen.utilization.get(slot.uuid)) and average.seconds
    ]
    return f"mean utilization {', '.join(parts)}" if parts else None


def describe_leftovers(leftovers: Sequence[Leftover], seen: Observations) -> Iterator[str]:
    if not leftovers:
        return
    yield f"it left {counted(len(leftovers), 'process', 'processes')} running"
    holdings: dict[int, list[str]] = {}
    for gpu in seen.latest.gpus:
        for allocation in gpu.allocations or ():
            size = "memory" if allocation.memory_used is None else format_size(allocation.memory_used)
            holdings.setdefault(allocation.pid, []).append(f"{size} on GPU {gpu.index}")
    for leftover in sorted(leftovers, key=lambda one: one.pid not in holdings)[:_MAX_LEFTOVERS_NAMED]:
        holding = f", holding {' and '.join(holdings[leftover.pid])}" if leftover.pid in holdings else ""
        yield f"  {leftover.name} (pid {leftover.pid}){holding}"
    yield f"  Fix: if that was not meant, `kill {' '.join(str(leftover.pid) for leftover in leftovers)}`."


def findings_to_report(watched: Collection[Finding], fail_on: Collection[str]) -> list[Finding]:
    """Reports each problem once. A finding that fails --fail-on is dropped only for another that fails it too."""

    def preference(finding: Finding) -> tuple[bool, int, int]:
        return fails_guard(finding, fail_on), SEVERITY_RANK[finding.severity], traits_of(finding.kind).priority

    # One context can be called a stray in one sample and a use without a grant in another.
    problems: dict[tuple[str, tuple[str, ...]], Finding] = {}
    for finding in sorted(watched, key=preference, reverse=True):
        if finding.severity != "info" or finding.kind in fail_on:
            kind = "misplaced" if traits_of(finding.kind).misplaced_label else finding.kind
            problems.setdefault((kind, finding.gpu_uuids), finding)
    reported = without_symptoms(list(problems.values()))
    if any(fails_guard(finding, fail_on) for finding in reported):
        return reported
    return reported + [finding for finding in problems.values() if fails_guard(finding, fail_on)]


def fails_guard(finding: Finding, fail_on: Collection[str]) -> bool:
    return finding.kind in fail_on and finding.severity != "info"
