"""`stalled_job`: a GPU that reads as fully busy while it does nothing, as when a collective waits in a spin loop."""

from msgspec import Struct

from gpuwatch.detect.base import Detector, subject
from gpuwatch.detect.scenes import name_of
from gpuwatch.model.finding import Finding
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.job import Job
from gpuwatch.model.scene import Scene
from gpuwatch.model.verdict import Condition, Verdict
from gpuwatch.text import MIB, format_duration, listed

# Percent. A spinning kernel on an H200 gave utilization 100, SM activity 0.8 and memory utilization 0.
_BUSY, _IDLE = 95, 5
_NO_ACTIVITY = 3
_NO_TENSOR_ACTIVITY = 0.5
# A collective spins on one SM for each of its channels, which can be this many. Power must then confirm the stall.
_SPINNING_SMS = 30
_GAPLESS = 100  # a small model at work draws little power too, but leaves gaps between its kernels
_LOW_POWER = 0.45  # of the limit
_FLAT_POWER = 0.06  # of its running mean, which follows the slow fall as the card cools
_MEAN_WEIGHT = 0.1
_NO_TRAFFIC = 256 * MIB  # a second over NVLink; more is a transfer, however few SMs it takes
_OWN_UTILIZATION = 30  # the process that spins; its idle neighbours show less
_LEAST_HIDDEN_MEMORY = 256 * MIB  # an empty card can be stuck at 100%, and is nobody's job
_RECOVERED_SECONDS = 30  # of work end a stall that was reported; any work at all ends one that was not

_STATES = {"T": "is stopped", "t": "is stopped by a debugger", "D": "is blocked on I/O", "Z": "has died"}
_RANK_TITLES = {"RANK": "rank", "LOCAL_RANK": "local rank", "OMPI_COMM_WORLD_LOCAL_RANK": "local rank"}


class _Stall(Struct):
    seconds: float = 0
    working_for: float = 0
    watts: float | None = None
    pids: set[int] = set()


class _State(Struct):
    stalls: dict[str, _Stall] = {}


class StalledJob(Detector[_State]):
    name = "stalled_job"
    kinds = ("stalled_job",)
    state_type = _State

    def observe(self, scene: Scene) -> Verdict:
        verdict, earlier = Verdict(), self.state.stalls
        self.state.stalls = stalls = {}
        reported = []
        for gpu in scene.snapshot.gpus:
            stall = earlier.get(gpu.uuid)
            spinning = _is_spinning(gpu, stall)
            if spinning is None or (gpu.allocations is None and stall and stall.pids):
                verdict.unknown.add(("stalled_job", gpu.uuid))
            else:
                stall = self._advance(stall, gpu, spinning, scene.moment.observed)
                if stall and stall.seconds >= self.settings.health.stall_after:
                    reported.append(gpu)
            if stall:
                stalls[gpu.uuid] = stall
        for gpu in reported:
            for pids in _suspects(scene, gpu, stalls[gpu.uuid]):
                verdict.conditions.append(Condition(_finding(scene, gpu, pids, stalls)))
        return verdict

    def _advance(self, stall: _Stall | None, gpu: Gpu, spinning: bool, seconds: float) -> _Stall | None:
        allocations = gpu.allocations or ()
        if stall and stall.pids and stall.pids.isdisjoint(allocation.pid for allocation in allocations):
            stall = None
        if not spinning:
            if stall is None or stall.seconds < self.settings.health.stall_after:
                return None
            stall.working_for += seconds
            return stall if stall.working_for < _RECOVERED_SECONDS else None
        if stall is None:
            stall, seconds = _Stall(), 0
        stall.seconds, stall.working_for = stall.seconds + seconds, 0
        stall.pids &= {allocation.pid for allocation in allocations}
        stall.pids |= {a.pid for a in allocations if (a.sm_utilization or 0) >= _OWN_UTILIZATION}
        if gpu.power_watts is not None:
            mean = stall.watts or gpu.power_watts
            stall.watts = mean + _MEAN_WEIGHT * (gpu.power_watts - mean)
        return stall


def _is_spinning(gpu: Gpu, stall: _Stall | None) -> bool | None:
    if gpu.utilization is None:
        return None
    if gpu.utilization < _BUSY or _moves_data(gpu):
        return False
    if not gpu.allocations and gpu.memory_used is not None and gpu.memory_used < _LEAST_HIDDEN_MEMORY:
        return False
    if gpu.sm_activity is not None and not _NO_ACTIVITY < gpu.sm_activity <= _SPINNING_SMS:
        return gpu.sm_activity <= _NO_ACTIVITY
    if gpu.power_watts is None or not gpu.power_limit_watts:
        return None if gpu.sm_activity is None else False
    if gpu.utilization < _GAPLESS:
        return False
    mean = stall.watts if stall and stall.watts else gpu.power_watts
    return gpu.power_watts <= _LOW_POWER * gpu.power_limit_watts and abs(gpu.power_watts - mean) <= _FLAT_POWER * mean


def _moves_data(gpu: Gpu) -> bool:
    return (
        max(gpu.memory_utilization or 0, gpu.dram_activity or 0) > _NO_ACTIVITY
        or (gpu.tensor_activity or 0) > _NO_TENSOR_ACTIVITY
        or max(gpu.nvlink_tx_bytes_per_second or 0, gpu.nvlink_rx_bytes_per_second or 0) > _NO_TRAFFIC
    )


def _suspects(scene: Scene, gpu: Gpu, stall: _Stall) -> list[list[int]]:
    """The spinning pids of each job. Without figures for each process, the largest holder stands for the card."""
    if not gpu.allocations:
        return [[]]
    largest = max(gpu.allocations, key=lambda allocation: allocation.memory_used or 0)
    jobs: dict[Job, list[int]] = {}
    for pid in sorted(stall.pids or {largest.pid}):
        if pid in scene.owners and not scene.owners[pid].ignored:
            jobs.setdefault(scene.owners[pid].job, []).append(pid)
    return list(jobs.values())


def _odd_ranks(scene: Scene, job: Job, stalls: dict[str, _Stall]) -> tuple[dict[int, str], int]:
    """How each of the job's processes differs from those that spin, and how many it has."""
    homes: dict[int, tuple[int, Gpu]] = {}  # a rank's own GPU is where it holds the most
    for gpu in scene.snapshot.gpus:
        for allocation in gpu.allocations or ():
            size = allocation.memory_used or 0
            if scene.owners[allocation.pid].job == job and size >= homes.get(allocation.pid, (0,))[0]:
                homes[allocation.pid] = size, gpu
    taken = {gpu.uuid: (size, pid) for pid, (size, gpu) in sorted(homes.items(), key=lambda item: item[1][0])}
    odd = {}
    for _, pid in taken.values():  # the largest on each GPU: the rest are data loaders
        gpu, process = homes[pid][1], scene.processes.get(pid)
        if process and process.state in _STATES:
            odd[pid] = _STATES[process.state]
        elif gpu.uuid not in stalls and gpu.utilization is not None:
            works = gpu.utilization > _IDLE
            odd[pid] = f"is still working on GPU {gpu.index}" if works else f"leaves GPU {gpu.index} idle"
    return odd, len(taken)


def _rank_name(scene: Scene, pid: int) -> str:
    process = scene.processes.get(pid)
    env = process.env if process and process.env else {}
    for variable, title in _RANK_TITLES.items():
        if env.get(variable, "").isdecimal():
            return f"{title} {env[variable]} (pid {pid})"
    return f"pid {pid}"


def _finding(scene: Scene, gpu: Gpu, pids: list[int], stalls: dict[str, _Stall]) -> Finding:
    readings = {
        "utilization": gpu.utilization,
        "SM activity": gpu.sm_activity,
        "memory utilization": gpu.memory_utilization,
    }
    evidence = [f"It shows {listed(f'{name} {value:g}%' for name, value in readings.items() if value is not None)}."]
    if gpu.power_watts is not None and gpu.power_limit_watts:
        evidence.append(f"It draws {gpu.power_watts:.0f} W of {gpu.power_limit_watts:.0f} W.")
    who = name_of(scene, pids[0]) if pids else "A process that gpuwatch cannot see"
    summary = f"{who} has kept GPU {gpu.index} busy with no real work for {format_duration(stalls[gpu.uuid].seconds)}"
    odd, ranks = _odd_ranks(scene, scene.owners[pids[0]].job, stalls) if pids else ({}, 0)
    look_at = pids[0] if pids else "PID"
    if 0 < len(odd) <= ranks / 2:
        summary += (
            f", likely waiting for {listed((f'{_rank_name(scene, p)}, which {how}' for p, how in odd.items()), 2)}"
        )
        look_at = next(iter(odd))
    elif ranks > 1 and not odd:
        evidence.append(f"All {ranks} of the job's ranks on this node spin alike: the cause may be on another node.")
    return Finding(
        kind="stalled_job",
        severity="warning",
        confidence="high" if gpu.sm_activity is not None and gpu.sm_activity <= _NO_ACTIVITY else "medium",
        **subject(scene, [gpu], pids),
        summary=summary + ".",
        evidence=tuple(evidence),
        fix=f"See where it waits with `py-spy dump --pid {look_at}`, then restart the job from its last checkpoint. "
        "For a hung collective, `NCCL_DEBUG=INFO` and a timeout on the process group show which rank never arrived.",
    )
