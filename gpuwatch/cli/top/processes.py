"""A node's GPU processes, grouped by job, filtered and sorted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gpuwatch.model.finding import Alert
from gpuwatch.model.gpu import Allocation
from gpuwatch.model.job import Job
from gpuwatch.model.kinds import traits_of
from gpuwatch.model.report import NodeReport, ProcessReport


class ProcessRow(NamedTuple):
    """One process on one GPU."""

    gpu: int
    allocation: Allocation
    process: ProcessReport
    misplaced: str | None  # such as "Stray"


def total(values: Iterable[float | None]) -> float | None:
    """The sum of what is known, or None if nothing is."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def distinct_processes(contexts: Iterable[ProcessRow]) -> list[ProcessReport]:
    """A process's CPU and RAM count once, however many GPUs it is on."""
    return list({context.process.pid: context.process for context in contexts}.values())


# Each key orders a job by all its contexts, and a context within its job. Amounts sort from the largest down.
SORT_KEYS: dict[str, Callable[[Sequence[ProcessRow]], float | str]] = {
    "GPU": lambda contexts: min(context.gpu for context in contexts),
    "GPU-MEM": lambda contexts: -sum(context.allocation.memory_used or 0 for context in contexts),
    "SM%": lambda contexts: -max(context.allocation.sm_utilization or 0 for context in contexts),
    "CPU%": lambda contexts: -sum(process.cpu_percent or 0 for process in distinct_processes(contexts)),
    "RAM": lambda contexts: -sum(process.resident_bytes or 0 for process in distinct_processes(contexts)),
    "AGE": lambda contexts: min(context.process.start_time or float("inf") for context in contexts),
    "USER": lambda contexts: contexts[0].process.user or "",
    "PID": lambda contexts: min(context.process.pid for context in contexts),
}


def contexts_of(report: NodeReport, alerts: Sequence[Alert]) -> list[ProcessRow]:
    processes = {process.pid: process for process in report.processes}
    labels = {
        (uuid, pid): label
        for alert in alerts
        if (label := traits_of(alert.kind).misplaced_label)
        for uuid in alert.gpu_uuids
        for pid in alert.pids
    }
    return [
        ProcessRow(gpu.index, allocation, process, labels.get((gpu.uuid, allocation.pid)))
        for gpu in report.gpus
        for allocation in gpu.allocations or ()
        if (process := processes.get(allocation.pid))
    ]


def by_job(
    contexts: Iterable[ProcessRow], sort: str, reverse: bool, text: str, user: str | None
) -> list[tuple[Job, list[ProcessRow]]]:
    """Keeps the contexts of `user`, if one is given, in which every word of `text` occurs."""
    words, key = text.lower().split(), SORT_KEYS[sort]
    jobs: dict[Job, list[ProcessRow]] = defaultdict(list)
    for context in contexts:
        if user in (None, context.process.user) and all(word in _search_text(context) for word in words):
            jobs[context.process.job].append(context)
    for members in jobs.values():
        members.sort(key=lambda context: key([context]), reverse=reverse)
    return sorted(jobs.items(), key=lambda item: key(item[1]), reverse=reverse)


def _search_text(context: ProcessRow) -> str:
    process = context.process
    names = [process.user, str(process.pid), process.command or process.name, f"gpu{context.gpu}", context.misplaced]
    return " ".join(filter(None, [*names, *process.job.search_words])).lower()
