"""idle_holder: a process holds memory and does no work."""

from collections import defaultdict

from msgspec import Struct, field

from gpuwatch.config.placement import PlacementSettings
from gpuwatch.detect.base import Detector, subject
from gpuwatch.detect.commands import end_job, end_pod, process_command
from gpuwatch.detect.placement.activity import Activity, Context, ContextIndex
from gpuwatch.detect.placement.conditions import holding, unreadable
from gpuwatch.detect.placement.neighbours import bystander, is_nearly_full, neighbours_of, total_memory
from gpuwatch.detect.placement.wording import sharing_evidence, who
from gpuwatch.detect.wording import sentence
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Evaluation
from gpuwatch.model.finding import Finding
from gpuwatch.model.process import Process
from gpuwatch.ownership.launchers import worker_kind
from gpuwatch.text import format_duration, format_size

KIND = "idle_holder"
# NVML misses light work. An idle PyTorch process uses 0.1% of a core, and a server with a request every 2 s 0.6%.
MAX_IDLE_CPU_FRACTION = 0.003
# CPU use is judged in several windows, so a working process is seen to work well before it would be reported.
_CPU_WINDOWS_PER_IDLE_AFTER = 3
_MIN_CPU_SECONDS = 0.05  # the kernel counts in hundredths of a second, so less than this is noise
_MAX_REMEMBERED_PROCESSES = 4096  # bounds the state while a GPU stays unreadable

_STATE_PHRASE = {
    "idle": "holds {held} and has been idle for {duration}",
    "stopped": "is stopped, and has held {held} for {duration} without working",
    "left": "was left behind by a dead parent, and has held {held} for {duration} without working",
}
_STATE_EVIDENCE = {
    "idle": [],
    "stopped": ["It was suspended, as by Ctrl-Z or a debugger."],
    "left": ["The process that started it is gone."],
}


class IdleTimer(Struct):
    first_ppid: int | None
    quiet: float = 0
    cpu_at_window_start: float | None = None
    window: float = 0
    # It was there when the detector started and has shown no activity since, so it may have been idle for long.
    inherited: bool = False


class _State(Struct):
    activity: Activity = field(default_factory=Activity)
    holders: dict[str, IdleTimer] = {}


class IdleHolder(Detector[_State]):
    name = KIND
    kinds = (KIND,)
    state_type = _State

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        settings = self.settings.placement
        layout = self.state.activity.observe(attributed)
        evaluation = Evaluation(unknown=unreadable(attributed, self.kinds))
        earlier, self.state.holders = self.state.holders, {}
        timers: dict[int, IdleTimer] = {}
        for pid, contexts in layout.by_pid.items():
            process, key = contexts[0].process, str(contexts[0].process.identity)
            new = IdleTimer(process.ppid, inherited=self.state.activity.observed == 0)
            timers[pid] = self.state.holders[key] = timer = earlier.get(key, new)
            if pid not in attributed.processes:
                continue  # hidden or dead, which monitor_blind and orphan_memory report
            judged = self._follow(timer, contexts, layout, timer is new)
            if not judged or (timer.inherited and timer.quiet < self._for(contexts[0]).idle_after):
                evaluation.unknown |= {(KIND, context.gpu.uuid) for context in contexts}
        if attributed.snapshot.may_miss_processes:
            self.state.holders = dict([*earlier.items()][-_MAX_REMEMBERED_PROCESSES:]) | self.state.holders

        # A rank that waits, or a parent that only coordinates, is part of its process tree's work.
        at_work = {c.tree.id for c in layout.contexts if timers[c.pid].quiet < self._for(c).idle_after}
        idle: dict[tuple[str, str], list[Context]] = defaultdict(list)
        for context in layout.contexts:
            timer = timers[context.pid]
            excused = context.tree.id in at_work and _situation(context.process, timer) == "idle"
            if timer.quiet >= self._for(context).idle_after and not excused:
                idle[context.gpu.uuid, context.owner.job.id].append(context)
        for contexts in idle.values():
            evaluation.conditions.append(holding(self._finding(contexts, timers, layout), attributed, settings))
        return evaluation

    def _for(self, context: Context) -> PlacementSettings:
        return self.settings.for_job(context.owner.job).placement

    def _follow(self, timer: IdleTimer, contexts: list[Context], layout: ContextIndex, is_new: bool) -> bool:
        """Counts how long the process has been quiet. Returns False if no reading would show it work."""
        seconds = 0 if is_new else layout.attributed.moment.observed
        cpu = contexts[0].process.cpu_seconds
        was_active = self._used_cpu(timer, cpu, layout.attributed.moment.elapsed, self._for(contexts[0]).idle_after)
        was_active |= any(context.activity.worked_ago == 0 or context.activity.grew_ago == 0 for context in contexts)
        was_active |= contexts[0].pid in layout.attributed.snapshot.growing_logs
        if was_active:
            timer.quiet, timer.inherited = 0, False
            return True
        seen = all(context.measured or layout.was_active(context.gpu) is False for context in contexts)
        if cpu is None and not seen:
            timer.quiet = 0
            return False
        timer.quiet += seconds
        return True

    def _used_cpu(self, timer: IdleTimer, cpu: float | None, elapsed: float, idle_after: float) -> bool:
        if cpu is None or timer.cpu_at_window_start is None:
            timer.cpu_at_window_start, timer.window = cpu, 0
            return False
        length = idle_after / _CPU_WINDOWS_PER_IDLE_AFTER
        timer.window += elapsed
        allowance = max(MAX_IDLE_CPU_FRACTION * max(length, timer.window), _MIN_CPU_SECONDS)
        used = cpu - timer.cpu_at_window_start > allowance
        if used or timer.window >= length:
            timer.cpu_at_window_start, timer.window = cpu, 0
        return used

    def _finding(self, contexts: list[Context], timers: dict[int, IdleTimer], layout: ContextIndex) -> Finding:
        contexts.sort(key=lambda context: -context.memory)
        first, size = contexts[0], total_memory(contexts)
        situation = _situation(first.process, timers[first.pid])
        duration = format_duration(min(timers[context.pid].quiet for context in contexts))
        held = f"{format_size(size) if size else 'memory'} on GPU {first.gpu.index}"
        cpu_known = all(context.process.cpu_seconds is not None for context in contexts)
        evidence = [f"It has done no GPU work and taken no more memory for {duration}.", *_STATE_EVIDENCE[situation]]
        if cpu_known:
            evidence.append(
                f"It has used under {MAX_IDLE_CPU_FRACTION:.1%} of a CPU core, less than a seldom used server."
            )
        neighbours = neighbours_of(contexts, layout)
        small = size is not None and size < self._for(first).idle_min_memory
        return Finding(
            kind=KIND,
            severity="info" if small else "warning",
            confidence="high" if situation != "idle" else "medium" if cpu_known else "low",
            **subject(layout.attributed, [first.gpu], [context.pid for context in contexts]),
            summary=sentence(f"{who(contexts)} {_STATE_PHRASE[situation].format(held=held, duration=duration)}"),
            evidence=(*evidence, *sharing_evidence(contexts, neighbours)),
            fix=_fix(situation, contexts, layout),
            wasted_bytes=size,
            at_risk=tuple(map(bystander, neighbours)) if is_nearly_full(contexts) else (),
        )


def _situation(process: Process, timer: IdleTimer) -> str:
    if process.state in ("T", "t"):
        return "stopped"
    reparented = None not in (process.ppid, timer.first_ppid) and process.ppid != timer.first_ppid
    return "left" if reparented or (process.ppid == 1 and worker_kind(process)) else "idle"


def _fix(situation: str, contexts: list[Context], layout: ContextIndex) -> str:
    pids = " ".join(str(pid) for pid in sorted(context.pid for context in contexts))
    job = contexts[0].owner.job

    def kill(option: str = "") -> str:
        return process_command(f"kill {option}PID", pids, job)

    if situation == "stopped" and job.kind == "kubernetes":
        return f"Resume it with {kill('-CONT ')}, or end it with {end_pod(job)}."
    if situation == "stopped":
        return f"Resume it with `fg` or {kill('-CONT ')}, or end it with {kill('-KILL ')}."
    if situation == "left":
        return f"Unless it was detached on purpose, end it with {kill()}."
    if "ipykernel" in " ".join(contexts[0].process.command or ()):
        return "Shut the notebook's kernel down or restart it: closing the tab leaves it running."
    idle = {context.pid for context in contexts}
    is_whole_job = all(other.pid in idle for other in layout.contexts if other.owner.job.id == job.id)
    ending = (is_whole_job and end_job(job)) or kill()
    return (
        f"If it is no longer needed, end it with {ending}. "
        "If it is meant to wait, an admin can list it under `policy.ignore_programs`."
    )
