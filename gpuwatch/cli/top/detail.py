"""The text of `top`'s detail pane, for whatever is selected."""

from collections.abc import Iterator, Sequence

from gpuwatch.cli.problems import Problem
from gpuwatch.cli.top.lines import Selectable, job_heading, sparkline
from gpuwatch.cli.top.processes import ProcessRow, contexts_of
from gpuwatch.cli.top.sources import Frame
from gpuwatch.model.job import Job
from gpuwatch.model.kinds import title_of
from gpuwatch.model.summary import GpuSummary
from gpuwatch.text import format_duration, format_size, named, printable

DetailRow = tuple[str, object]  # a label and its value, which is left out if it is None


def detail_of(
    subject: Selectable | None, frame: Frame, history: Sequence[float | None], width: int
) -> list[tuple[str, str]]:
    """`history` is the utilization of the GPU, if that is the subject."""
    facts: Iterator[DetailRow] = iter([("", "Nothing is selected.")])
    if isinstance(subject, Problem):
        facts = _problem(subject)
    elif isinstance(subject, GpuSummary):
        facts = _gpu(subject, frame, sparkline(history, width).strip() or None)
    elif isinstance(subject, ProcessRow):
        facts = _process(subject, frame)
    elif isinstance(subject, Job):
        facts = _job(subject, frame)
    return [(label, printable(str(value))) for label, value in facts if value not in (None, "")]


def _size(size: float | None) -> str | None:
    return None if size is None else format_size(size)


def _problem(problem: Problem) -> Iterator[DetailRow]:
    yield problem.severity.capitalize(), f"{title_of(problem.kind)} on {problem.node}"
    yield "What", problem.summary
    yield "Fix", problem.fix
    yield from (("Evidence" if number == 0 else "", line) for number, line in enumerate(problem.evidence))


def _gpu(summary: GpuSummary, frame: Frame, history: str | None) -> Iterator[DetailRow]:
    yield f"GPU {summary.index}", " ".join(filter(None, [summary.name, summary.uuid]))
    yield "State", summary.not_free_reason or summary.state.replace("_", " ")
    if summary.only_for:
        yield "Only for", summary.only_for
    yield "Last users", ", ".join(summary.last_users)
    if summary.memory_used is not None and summary.memory_free is not None:
        yield "Memory", f"{format_size(summary.memory_used)} used, {format_size(summary.memory_free)} free"
    yield "History", history
    for gpu in frame.report.gpus if frame.report else ():
        if gpu.uuid == summary.uuid:
            readings = (
                ("SM activity {:.0f}%", gpu.sm_activity),
                ("tensor activity {:.0f}%", gpu.tensor_activity),
                ("SM clock {:.0f} MHz", gpu.sm_clock_mhz),
                ("power limit {:.0f} W", gpu.power_limit_watts),
                ("fan {:.0f}%", gpu.fan_percent),
            )
            yield "Readings", ", ".join(text.format(value) for text, value in readings if value is not None)
            for instance in gpu.mig_instances:
                yield "MIG", f"{instance.profile}: {_size(instance.memory_used) or 'an unknown amount'} used"
    yield from (("Problem", problem.summary) for problem in frame.problems if summary.uuid in problem.gpu_uuids)


def _process(context: ProcessRow, frame: Frame) -> Iterator[DetailRow]:
    process = context.process
    yield f"Pid {process.pid}", process.command or process.name
    for problem in frame.problems:
        if process.pid in problem.pids:
            yield from (("Problem", problem.summary), ("Fix", problem.fix))
    yield "Owner", f"{process.user or 'unknown'}, {job_heading(process.job)}"
    yield "Rank", process.rank
    yield "Given", process.grant and process.grant.evidence
    yield "Holds", _holdings([each for each in _contexts(frame) if each.process.pid == process.pid])
    yield "RAM", _size(process.resident_bytes)
    yield "Running", process.start_time and f"for {format_duration(max(frame.now - process.start_time, 0))}"


def _job(job: Job, frame: Frame) -> Iterator[DetailRow]:
    contexts = [context for context in _contexts(frame) if context.process.job == job]
    yield "Job", f"{job_heading(job)} ({job.id})"
    for problem in frame.problems:
        if problem.job and problem.job.id == job.id:
            yield from (("Problem", problem.summary), ("Fix", problem.fix))
    yield "Account", job.payer
    yield "Processes", named("pid", sorted({context.process.pid for context in contexts}))
    yield "Holds", _holdings(contexts)


def _contexts(frame: Frame) -> list[ProcessRow]:
    return contexts_of(frame.report, frame.problems) if frame.report else []


def _holdings(contexts: Sequence[ProcessRow]) -> str:
    return ", ".join(f"{_size(c.allocation.memory_used) or 'a context'} on GPU {c.gpu}" for c in contexts)
