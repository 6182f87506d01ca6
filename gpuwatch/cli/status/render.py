"""The overview as text: problems, then totals, then the GPUs."""

import shutil
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

import msgspec

from gpuwatch.cli.problems import Problem, without_listed_symptoms
from gpuwatch.cli.status.view import FreeFilter, Status
from gpuwatch.cli.terminal import SEVERITY_COLOURS, current_user, finding_lines, notice_texts, paragraph, styled
from gpuwatch.model.overview import FreeNode
from gpuwatch.model.summary import GpuSummary, NodeSummary, Tenant, last_used_by
from gpuwatch.text import GIB, counted, format_duration, format_size, listed, printable, shortened

_MAX_PROBLEMS_SHOWN = 12
_MAX_GPUS_AS_ROWS = 32
_MAX_FREE_NODES_SHOWN = 10
_MARKS = {"free": ".", "in_use": "#", "reserved": "r", "faulty": "X", "unknown": "?"}
_LEGEND = ". free   # in use   r reserved   ! alert   X faulty   ? unknown"


def render(status: Status, user: str | None = None) -> str:
    as_rows = status.totals.gpus <= _MAX_GPUS_AS_ROWS
    blocks = [_table(node, status.now) for node in status.nodes] if as_rows else [_node_map(status)]
    nodes = ["\n".join(block) for block in blocks]
    free = _free_lines(status.free[:_MAX_FREE_NODES_SHOWN], "Free: ") or [_none_free(status)]
    if len(status.free) > _MAX_FREE_NODES_SHOWN:
        free.append(f"      and on {counted(len(status.free) - _MAX_FREE_NODES_SHOWN, 'more node')}")
    closing = [_totals(status), *free] if status.totals.gpus else []
    if not status.nodes:
        closing = [f"{printable(user)} has nothing on any GPU." if user else "No node has reported yet."]
    parts = [*_notes(status), *_problems(status), *nodes, "\n".join(closing)]
    return "\n\n".join(filter(None, parts))


def render_free(status: Status, wanted: FreeFilter) -> str:
    what = counted(wanted.gpus, f"free {printable(wanted.model)} GPU" if wanted.model else "free GPU")
    what += f" with {format_size(wanted.memory)}{' each' if wanted.gpus > 1 else ''}" if wanted.memory else ""
    answer = [f"{counted(len(status.free), 'node has', 'nodes have')} {what}:", *_free_lines(status.free, "  ")]
    return "\n\n".join([*_notes(status), "\n".join(answer) if status.free else f"No node has {what}."])


def _notes(status: Status) -> list[str]:
    warning = styled(f"{printable(status.mode).upper()}: this is not live data.", bold=True)
    mode = [] if status.mode == "live" else [warning]
    return [*mode, *(styled(paragraph(notice, ""), dim=True) for notice in status.notices)]


def _problems(status: Status) -> Iterator[str]:
    states = {gpu.state for node in status.nodes for gpu in node.gpus}
    alerts = msgspec.convert(status.alerts, list[Problem])
    unsilenced = (alert for alert in alerts if not alert.silenced and not alert.stale)
    for notice in notice_texts(unsilenced, name_nodes=status.source == "hub"):
        yield styled(paragraph(notice, ""), dim=True)
    if all(alert.is_notice for alert in alerts) and states - {"unknown"} and "faulty" not in states:
        is_partial = "unknown" in states
        yield "No problems found on the GPUs that report." if is_partial else styled("No problems found.", "green")
    # One job's alerts of one kind on a node, such as a stall on each of its GPUs, are one problem.
    problems = defaultdict(list)
    for alert in without_listed_symptoms(alerts):
        if not alert.is_notice:
            problems[alert.node, alert.kind, alert.job.id if alert.job else alert.id].append(alert)
    for alert, *alike in islice(problems.values(), _MAX_PROBLEMS_SHOWN):
        age = "" if status.source == "local" else f"for {format_duration(max(status.now - alert.started_at, 0))}"
        flags = ["silenced"] * alert.silenced + ["stale"] * alert.stale
        if alike:
            flags.append(f"and likewise on {counted(len(alike), 'more GPU')}")
        yield "\n".join(finding_lines(alert, ", ".join(filter(None, [alert.node, age, *flags]))))
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        yield f"And {counted(len(problems) - _MAX_PROBLEMS_SHOWN, 'more problem')}; --json has them all."


def _none_free(status: Status) -> str:
    return "No GPU is known to be free." if status.totals.gpus_by_state.get("unknown") else "No GPU is free."


def _totals(status: Status) -> str:
    totals = status.totals
    states = [f"{count} {state.replace('_', ' ')}" for state, count in totals.gpus_by_state.items() if count]
    where = f" on {counted(totals.nodes, 'node')}" if totals.nodes > 1 else ""
    down = f"; {counted(totals.nodes_down, 'node')} down" if totals.nodes_down else ""
    return f"{counted(totals.gpus, 'GPU')}{where}: {', '.join(states)}{down}."


def _free_lines(nodes: Sequence[FreeNode], label: str) -> list[str]:
    lines: list[str] = []
    for node in nodes:
        counts = Counter((gpu.name, gpu.memory_free and gpu.memory_free // GIB) for gpu in node.gpus)
        cards = ", ".join(
            f"{count} x {name or 'GPU'}" + (f" with {gib} GiB" if gib else "") for (name, gib), count in counts.items()
        )
        indices = sorted({gpu.index for gpu in node.gpus})
        where = f"{node.node} GPU {','.join(map(str, indices))}"
        for people in dict.fromkeys(gpu.only_for for gpu in node.gpus if gpu.only_for):
            kept = sorted({gpu.index for gpu in node.gpus if gpu.only_for == people})
            where += f" ({'' if kept == indices else ','.join(map(str, kept)) + ' '}only for {people})"
        lines.append(f"{' ' * len(label) if lines else label}{printable(where)}  {styled(printable(cards), dim=True)}")
    return lines


def _node_note(node: NodeSummary, now: float) -> str:
    if node.up:
        window, drain = node.maintenance, node.scheduler_drain
        notes = [
            node.problem,
            f"to be drained (next: {node.verdict.next_action})"
            if node.verdict.health == "drain" and not drain
            else None,
            window and f"maintenance {'planned' if window.state == 'planned' else 'in force'}: {window.reason}",
            drain and drain.describe(),
        ]
        return printable("; ".join(note for note in notes if note))
    return "down" + (f", last seen {format_duration(max(now - node.last_seen, 0))} ago" if node.last_seen else "")


def _table(node: NodeSummary, now: float) -> Iterator[str]:
    driver = f"driver {node.driver_version}" if node.driver_version else ""
    facts = [listed(dict.fromkeys(gpu.name for gpu in node.gpus if gpu.name)), driver, _node_note(node, now)]
    yield f"{styled(printable(node.name), bold=True)}  {printable(', '.join(filter(None, facts)))}"
    if node.gpus:
        yield styled(f"  GPU  {'Memory':>17}  Util  Power  Temp  Who", dim=True)
    for gpu in node.gpus:
        memory = "-"
        if gpu.memory_used is not None and gpu.memory_total:
            memory = f"{gpu.memory_used / GIB:.1f} / {gpu.memory_total / GIB:.1f} GiB"
        utilization, power, temperature = (
            "-" if value is None else f"{value:.0f}{unit}"
            for value, unit in ((gpu.utilization, "%"), (gpu.power_watts, " W"), (gpu.temperature_celsius, " C"))
        )
        row = f" {gpu.index:>3}  {memory:>17}  {utilization:>4}  {power:>5}  {temperature:>4}  "
        room = max(shutil.get_terminal_size().columns - len(row) - 1, 20) if sys.stdout.isatty() else 1000
        who = shortened(_occupants(gpu), room)
        mark = _mark(gpu) if gpu.severity in ("warning", "critical") else " "
        yield mark + row + (styled(who, "green") if gpu.state == "free" else who)


def _occupants(gpu: GpuSummary) -> str:
    tenants = []
    for tenant in sorted(gpu.tenants, key=lambda tenant: not tenant.misplaced):
        size = format_size(tenant.memory_used) if tenant.memory_used else ""
        if not tenant.system and tenant.memory_used != 0:
            words = [_owner(tenant), tenant.name, size, "(misplaced)" * tenant.misplaced]
            words.append("(yours)" if tenant.user and tenant.user == current_user() else "")
            tenants.append(" ".join(filter(None, words)))
    tenants = [f"{text} x {count}" if count > 1 else text for text, count in Counter(tenants).items()]
    state = gpu.state.replace("_", " ")
    if gpu.not_free_reason:
        state = gpu.not_free_reason if gpu.state == "in_use" else f"{state} ({gpu.not_free_reason})"
    elif gpu.state == "in_use" and tenants:
        state = ""
    elif gpu.state == "free" and gpu.only_for:
        state = f"free, only for {gpu.only_for}"
    return printable(", ".join(filter(None, [state, *tenants, last_used_by([gpu])])))


def _owner(tenant: Tenant) -> str | None:
    """The user, and the pod if there is one. Only a pod's job has an id like NAMESPACE/NAME."""
    namespace, _, name = (tenant.job_id or "").partition("/")
    if not name or name != tenant.job_name:
        return tenant.user
    return f"pod {tenant.job_id}" if tenant.user in (None, namespace) else f"{tenant.user} pod {tenant.job_id}"


def _mark(gpu: GpuSummary) -> str:
    if gpu.severity in ("warning", "critical"):
        return styled("X" if gpu.state == "faulty" else "!", SEVERITY_COLOURS[gpu.severity or ""], bold=True)
    return styled(_MARKS[gpu.state], "green" if gpu.state == "free" else None)


def _node_map(status: Status) -> Iterator[str]:
    width = max(len(node.name) for node in status.nodes)
    for node in status.nodes:
        users = listed(sorted({user for gpu in node.gpus for user in gpu.users}), limit=4)
        note = ", ".join(filter(None, [_node_note(node, status.now), printable(last_used_by(node.gpus))]))
        marks = "".join(map(_mark, node.gpus)) + " " * (8 - len(node.gpus))
        yield f"{printable(node.name):<{width}}  {marks}  {note or printable(users)}".rstrip()
    yield styled(_LEGEND, dim=True)
