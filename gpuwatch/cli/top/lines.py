"""The lines of `top`'s lists. Other people's text goes through `printable`, and is never parsed as markup."""

import textwrap
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from gpuwatch.cli.problems import Problem
from gpuwatch.cli.terminal import SEVERITY_COLOURS
from gpuwatch.cli.top.processes import ProcessRow, distinct_processes, total
from gpuwatch.model.job import Job
from gpuwatch.model.kinds import title_of
from gpuwatch.model.running import RunningJob
from gpuwatch.model.summary import GpuSummary, NodeSummary, last_used_by
from gpuwatch.text import GIB, MIB, counted, format_duration, listed, printable, shortened

StyledText = tuple[str, str]  # text and its style
Selectable = Problem | GpuSummary | NodeSummary | Job | ProcessRow

_SPARKS = "▁▂▃▄▅▆▇"  # with a full block, the sparklines of neighbouring GPUs would merge
_BAR_WARNING_FRACTION = 0.9
_NODE_MARKS = {"free": ("·", "green"), "in_use": ("■", "blue"), "reserved": ("r", ""), "faulty": ("X", "bold red")}
_COLUMNS = {"GPU": 4, "PID": 8, "USER": -10, "GPU-MEM": 8, "SM%": 4, "CPU%": 5, "RAM": 7, "AGE": 5}  # negative: left


class ScreenLine(NamedTuple):
    key: Hashable  # the same for all lines of one item, and from one update to the next
    spans: tuple[StyledText, ...]
    subject: Selectable | None = None


def note(text: str, style: str = "dim") -> ScreenLine:
    return ScreenLine(None, ((printable(text), style),))


def short_size(size: float | None) -> str:
    if size is None:
        return "-"
    return f"{size / MIB:.0f}M" if size < GIB else f"{size / GIB:.{0 if size >= 1000 * GIB else 1}f}G"


def _number(value: float | None, unit: str = "") -> str:
    return "-" if value is None else f"{value:.0f}{unit}"


def _short_age(start_time: float | None, now: float) -> str:
    if start_time is None:
        return "-"
    seconds = max(now - start_time, 0)
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s"


def problem_lines(problem: Problem, now: float, width: int, name_node: bool) -> Iterator[ScreenLine]:
    facts = [problem.node] if name_node else []
    facts += [f"for {format_duration(max(now - problem.started_at, 0))}"]
    facts += ["silenced"] * problem.silenced + ["its node is not reporting"] * problem.stale
    heading = (
        (problem.severity.upper(), f"bold {SEVERITY_COLOURS[problem.severity]}"),
        (f" {printable(title_of(problem.kind))}  ", "bold"),
        (printable(", ".join(facts)), "dim"),
    )
    yield ScreenLine(problem.id, heading, problem)
    for text, style in ((problem.summary, ""), (problem.fix and f"Fix: {problem.fix}", "cyan")):
        for part in textwrap.wrap(printable(text), max(width - 2, 20), break_on_hyphens=False):
            yield ScreenLine(problem.id, ((f"  {part}", style),), problem)


def _bar(fraction: float | None, width: int, style: str) -> list[StyledText]:
    if fraction is None:
        return [("?".center(width), "dim")]
    filled = max(min(round(fraction * width), width), fraction > 0.01)
    return [("━" * filled, style), ("─" * (width - filled), "dim")]


def sparkline(percents: Sequence[float | None], width: int) -> str:
    """The newest value is at the right edge, and an unknown one is a gap."""
    marks = (" " if value is None else _SPARKS[round(value / 100 * (len(_SPARKS) - 1))] for value in percents[-width:])
    return "".join(marks).rjust(width)


def _gpu_widths(width: int) -> tuple[int, int, int]:
    """The widths of the model's name, each bar and the sparkline, which share what the numbers leave."""
    spare = max(width - 80, 0)
    name, bar = 10 + min(spare // 4, 12), 7 + min(spare // 8, 13)
    return name, bar, max(width - name - 2 * bar - 46, 4)


def gpu_heading(width: int) -> str:
    name, bar, spark = _gpu_widths(width)
    return f" GPU {'MODEL':<{name}} {'MEMORY':<{bar + 12}} {'UTIL':<{bar + 5}} {'HISTORY':<{spark}} POWER TEMP STATE"


def gpu_line(gpu: GpuSummary, history: Sequence[float | None], width: int) -> ScreenLine:
    name, bar, spark = _gpu_widths(width)
    used = gpu.memory_used / gpu.memory_total if gpu.memory_used is not None and gpu.memory_total else None
    memory = f"{short_size(gpu.memory_used)}/{_number(gpu.memory_total and gpu.memory_total / GIB, 'G')}"
    model = printable(gpu.name or "-").removeprefix("NVIDIA ").removeprefix("GeForce ").removeprefix("Tesla ")
    has_alert = gpu.severity in ("warning", "critical")
    spans = (
        ("!" if has_alert else " ", f"bold {SEVERITY_COLOURS[gpu.severity or 'info']}"),
        (f"{gpu.index:>3} {shortened(model, name):<{name}} ", ""),
        *_bar(used, bar, "yellow" if (used or 0) >= _BAR_WARNING_FRACTION else "blue"),
        (f" {memory:>11} ", ""),
        *_bar(None if gpu.utilization is None else gpu.utilization / 100, bar, "green"),
        (f" {_number(gpu.utilization, '%'):>4} ", ""),
        (sparkline(history, spark), "green"),
        (f" {_number(gpu.power_watts, 'W'):>5} {_number(gpu.temperature_celsius, 'C'):>4} ", ""),
        (gpu.state.replace("_", " "), {"free": "green", "faulty": "bold red"}.get(gpu.state, "dim")),
    )
    return ScreenLine(gpu.uuid, spans, gpu)


def _cells(*values: str) -> str:
    widths = _COLUMNS.values()
    cells = (f"{v:>{w}}" if w > 0 else f"{shortened(v, -w):<{-w}}" for v, w in zip(values, widths, strict=True))
    return " ".join(cells) + " "


def process_heading(sort: str, reverse: bool) -> str:
    return _cells(*(name + ("↑" if reverse else "↓") if name == sort else name for name in _COLUMNS)) + "COMMAND"


def job_heading(job: Job) -> str:
    if job.kind == "slurm":
        return " ".join(filter(None, ["Slurm job", job.array_id or job.id, job.name]))
    return f"pod {job.id}" if job.kind == "kubernetes" else f"{job.kind} {job.name or job.id}"


def job_lines(job: Job, contexts: Sequence[ProcessRow], now: float, me: str) -> Iterator[ScreenLine]:
    """A plain process on one GPU is one line. Anything more gets a line for the job, with its totals."""
    is_group = len(contexts) > 1 or job.kind != "process"
    if is_group:
        processes = distinct_processes(contexts)
        memory = short_size(total(context.allocation.memory_used for context in contexts))
        cpu = _number(total(process.cpu_percent for process in processes))
        ram = short_size(total(process.resident_bytes for process in processes))
        gpus = counted(len({context.gpu for context in contexts}), "GPU")
        cells = _cells("", "", printable(processes[0].user or "?"), memory, "", cpu, ram, "")
        yield ScreenLine(job.id, ((f"{cells}{printable(job_heading(job))}", "bold"), (f"  {gpus}", "dim")), job)
    for context in contexts:
        process, allocation = context.process, context.allocation
        cells = _cells(
            f"{'*' if process.user == me else ''}{context.gpu}",
            str(process.pid),
            printable(process.user or "?"),
            short_size(allocation.memory_used),
            _number(allocation.sm_utilization),
            _number(process.cpu_percent),
            short_size(process.resident_bytes),
            _short_age(process.start_time, now),
        )
        style = "dim" if process.system else ""
        spans = (
            (cells + ("└ " if context is contexts[-1] else "├ ") * is_group, style),
            (f"{context.misplaced.upper()} " if context.misplaced else "", "bold red"),
            (printable(process.command or process.name), style),
        )
        yield ScreenLine((context.gpu, process.pid), spans, context)


def stale_job_line(last: RunningJob) -> ScreenLine:
    name = printable(f"  {last.user or '?'}  {job_heading(last.job)}")
    gpus = ",".join(str(placement.gpu) for placement in last.placements)
    return ScreenLine(last.job.id, ((name, ""), (f"  was on GPU {gpus}", "dim")))


def node_heading(name_width: int) -> str:
    return f" {'NODE':<{name_width}} {'GPUS':<8} FREE UTIL  MEMORY USERS"


def node_line(node: NodeSummary, name_width: int) -> ScreenLine:
    marks = [
        ("!", f"bold {SEVERITY_COLOURS[gpu.severity or '']}")
        if gpu.severity in ("warning", "critical") and gpu.state != "faulty"
        else _NODE_MARKS.get(gpu.state, ("?", "dim"))
        for gpu in node.gpus
    ]
    known = [gpu.utilization for gpu in node.gpus if gpu.utilization is not None]
    utilization = _number(sum(known) / len(known) if known else None, "%")
    is_known = any(gpu.state != "unknown" for gpu in node.gpus)
    free = sum(gpu.state == "free" for gpu in node.gpus) if is_known else "-"
    last_used = printable(last_used_by(node.gpus))
    users = listed(sorted({user for gpu in node.gpus for user in gpu.users}), limit=5)
    spans = (
        (f" {printable(node.name):<{name_width}} ", ""),
        *marks,
        (" " * (8 - len(marks)), ""),
        (f" {free:>4} {utilization:>4} {short_size(total(gpu.memory_used for gpu in node.gpus)):>7} ", ""),
        (printable(node.problem or users), "") if node.up else ("not reporting ", "bold red"),
        (last_used and f"({last_used})", "dim"),
    )
    return ScreenLine(node.name, spans, node)
