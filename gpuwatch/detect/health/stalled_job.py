"""`stalled_job`: a GPU that reads as fully busy while it does nothing, as when a collective waits in a spin loop."""

from msgspec import Struct

from gpuwatch.detect.base import Detector, subject
from gpuwatch.detect.lookups import name_of
from gpuwatch.detect.ranks import (
    BLOCKED_STATES,
    IDLE_UTILIZATION,
    MAX_SPIN_ACTIVITY,
    may_be_spinning,
    rank_gpus,
    stall_fix,
)
from gpuwatch.detect.wording import rank_name
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Finding
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.job import Job
from gpuwatch.ownership.launchers import global_rank
from gpuwatch.text import MIB, format_duration, listed

# A collective spins on one SM for each of its channels, which can be this many. Power must then confirm the stall.
_MAX_COLLECTIVE_SM_ACTIVITY = 30
# A small model at work draws little power too, but the gaps between its kernels keep it under this utilization.
_GAPLESS_UTILIZATION = 100
_MAX_POWER_LIMIT_FRACTION = 0.45
# A spin's power is flat. It is compared with a running mean, which follows the slow fall as the card cools.
_MAX_POWER_DEVIATION_FRACTION = 0.06
_POWER_SMOOTHING_WEIGHT = 0.1
_MIN_SPINNER_UTILIZATION = 30  # idle processes that share the GPU with the spinning one show less
_MIN_HIDDEN_MEMORY = 256 * MIB  # an empty card can be stuck at 100%, and is nobody's job
# A stall that was reported ends after this much work. One that was not yet reported ends with any work.
_RECOVERED_AFTER_SECONDS = 30


class _Stall(Struct):
    seconds: float = 0
    working_for: float = 0
    watts: float | None = None
    pids: set[int] = set()
    logged_at: float | None = None  # the value of `seconds` when its log first grew after it was reported


class _State(Struct):
    stalls: dict[str, _Stall] = {}


class StalledJob(Detector[_State]):
    name = "stalled_job"
    kinds = ("stalled_job",)
    state_type = _State

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        evaluation, earlier = Evaluation(), self.state.stalls
        self.state.stalls = stalls = {}
        reported = []
        for gpu in attributed.snapshot.gpus:
            stall = earlier.get(gpu.uuid)
            spinning, after = _is_spinning(gpu, stall), self._stall_after(attributed, gpu, stall)
            if spinning is None or (gpu.allocations is None and stall and stall.pids):
                evaluation.unknown.add(("stalled_job", gpu.uuid))
            else:
                stall = self._advance(stall, gpu, spinning, attributed.moment.observed, after)
                if stall and _has_logged(attributed, gpu, stall) and self._log_shows_progress(stall, after):
                    stall = None
                if stall and stall.seconds >= after:
                    reported.append(gpu)
            if stall:
                stalls[gpu.uuid] = stall
        for gpu in reported:
            for pids in _suspects(attributed, gpu, stalls[gpu.uuid]):
                evaluation.conditions.append(Condition(_finding(attributed, gpu, pids, stalls)))
        return evaluation

    def _stall_after(self, attributed: AttributedSnapshot, gpu: Gpu, stall: _Stall | None) -> float:
        """A stall is timed for each GPU, so the longest wait among the jobs that spin there applies."""
        jobs = [attributed.owners[pids[0]].job for pids in _suspects(attributed, gpu, stall) if pids] if stall else []
        waits = (self.settings.for_job(job).health.stall_after for job in jobs)
        return max(waits, default=self.settings.for_job(None).health.stall_after)

    def _log_shows_progress(self, stall: _Stall, stall_after: float) -> bool:
        """One write does not end a reported stall, since a watchdog prints its timeout while the job still hangs."""
        if stall.seconds < stall_after:
            return True
        if stall.logged_at is None or stall.seconds - stall.logged_at > stall_after + _RECOVERED_AFTER_SECONDS:
            stall.logged_at = stall.seconds
        return stall.seconds - stall.logged_at >= _RECOVERED_AFTER_SECONDS

    def _advance(self, stall: _Stall | None, gpu: Gpu, spinning: bool, seconds: float, after: float) -> _Stall | None:
        allocations = gpu.allocations or ()
        if stall and stall.pids and stall.pids.isdisjoint(allocation.pid for allocation in allocations):
            stall = None
        if not spinning:
            if stall is None or stall.seconds < after:
                return None
            stall.working_for += seconds
            return stall if stall.working_for < _RECOVERED_AFTER_SECONDS else None
        if stall is None:
            stall, seconds = _Stall(), 0
        stall.seconds, stall.working_for = stall.seconds + seconds, 0
        stall.pids &= {allocation.pid for allocation in allocations}
        stall.pids |= {a.pid for a in allocations if (a.sm_utilization or 0) >= _MIN_SPINNER_UTILIZATION}
        if gpu.power_watts is not None:
            mean = stall.watts or gpu.power_watts
            stall.watts = mean + _POWER_SMOOTHING_WEIGHT * (gpu.power_watts - mean)
        return stall


def _has_logged(attributed: AttributedSnapshot, gpu: Gpu, stall: _Stall) -> bool:
    """Whether any process of a job that spins on this GPU has written to its log. Often only rank 0 writes."""
    owners = attributed.owners
    writers = {owners[pid].tree for pid in attributed.snapshot.growing_logs if pid in owners}
    if not writers:
        return False
    suspects = (owners[pid] for pids in _suspects(attributed, gpu, stall) for pid in pids)
    return any(owner.tree in writers for owner in suspects)


def _is_spinning(gpu: Gpu, stall: _Stall | None) -> bool | None:
    if gpu.utilization is None:
        return None
    if not may_be_spinning(gpu):
        return False
    if not gpu.allocations and gpu.memory_used is not None and gpu.memory_used < _MIN_HIDDEN_MEMORY:
        return False
    if gpu.sm_activity is not None and not MAX_SPIN_ACTIVITY < gpu.sm_activity <= _MAX_COLLECTIVE_SM_ACTIVITY:
        return gpu.sm_activity <= MAX_SPIN_ACTIVITY
    if gpu.power_watts is None or not gpu.power_limit_watts:
        return None if gpu.sm_activity is None else False
    if gpu.utilization < _GAPLESS_UTILIZATION:
        return False
    mean = stall.watts if stall and stall.watts else gpu.power_watts
    is_low = gpu.power_watts <= _MAX_POWER_LIMIT_FRACTION * gpu.power_limit_watts
    return is_low and abs(gpu.power_watts - mean) <= _MAX_POWER_DEVIATION_FRACTION * mean


def _suspects(attributed: AttributedSnapshot, gpu: Gpu, stall: _Stall) -> list[list[int]]:
    """The spinning pids of each job. Without per-process utilization, the largest process is taken to spin."""
    if not gpu.allocations:
        return [[]]
    largest = max(gpu.allocations, key=lambda allocation: allocation.memory_used or 0)
    jobs: dict[Job, list[int]] = {}
    for pid in sorted(stall.pids or {largest.pid}):
        if pid in attributed.owners and not attributed.owners[pid].ignored:
            jobs.setdefault(attributed.owners[pid].job, []).append(pid)
    return list(jobs.values())


def _odd_ranks(attributed: AttributedSnapshot, job: Job, stalls: dict[str, _Stall]) -> tuple[dict[int, str], int]:
    """How each of the job's processes differs from those that spin, and how many it has."""
    ranks = rank_gpus(attributed.snapshot.gpus, {pid for pid, owner in attributed.owners.items() if owner.job == job})
    odd = {}
    for pid, gpu in ranks.items():
        process = attributed.processes.get(pid)
        if process and process.state in BLOCKED_STATES:
            odd[pid] = BLOCKED_STATES[process.state]
        elif gpu.uuid not in stalls and gpu.utilization is not None:
            works = gpu.utilization > IDLE_UTILIZATION
            odd[pid] = f"is still working on GPU {gpu.index}" if works else f"leaves GPU {gpu.index} idle"
    return odd, len(ranks)


def _rank_name(attributed: AttributedSnapshot, pid: int) -> str:
    process = attributed.processes.get(pid)
    return rank_name(pid, global_rank(process) if process else None, attributed.owners[pid].local_rank)


def _finding(attributed: AttributedSnapshot, gpu: Gpu, pids: list[int], stalls: dict[str, _Stall]) -> Finding:
    readings = {
        "utilization": gpu.utilization,
        "SM activity": gpu.sm_activity,
        "memory utilization": gpu.memory_utilization,
    }
    evidence = [f"It shows {listed(f'{name} {value:g}%' for name, value in readings.items() if value is not None)}."]
    if gpu.power_watts is not None and gpu.power_limit_watts:
        evidence.append(f"It draws {gpu.power_watts:.0f} W of {gpu.power_limit_watts:.0f} W.")
    who = name_of(attributed, pids[0]) if pids else "A process that gpuwatch cannot see"
    summary = f"{who} has kept GPU {gpu.index} busy with no real work for {format_duration(stalls[gpu.uuid].seconds)}"
    odd, ranks = _odd_ranks(attributed, attributed.owners[pids[0]].job, stalls) if pids else ({}, 0)
    look_at = pids[0] if pids else None
    if 0 < len(odd) <= ranks / 2:
        summary += (
            f", likely waiting for {listed((f'{_rank_name(attributed, p)}, which {how}' for p, how in odd.items()), 2)}"
        )
        look_at = next(iter(odd))
    elif ranks > 1 and not odd:
        evidence.append(f"All {ranks} of the job's ranks on this node spin alike: the cause may be on another node.")
    return Finding(
        kind="stalled_job",
        severity="warning",
        confidence="high" if gpu.sm_activity is not None and gpu.sm_activity <= MAX_SPIN_ACTIVITY else "medium",
        **subject(attributed, [gpu], pids),
        summary=summary + ".",
        evidence=tuple(evidence),
        fix=stall_fix(look_at, job=attributed.owners[look_at].job if look_at else None),
    )
