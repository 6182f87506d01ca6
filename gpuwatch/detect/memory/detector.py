"""`low_headroom`, `memory_leak` and `oom_risk`. They share one detector, since each gives way to the next."""

from msgspec import Struct

from gpuwatch.config.forecast import MemorySettings
from gpuwatch.detect.base import Detector
from gpuwatch.detect.lookups import with_last_known
from gpuwatch.detect.memory.findings import growth_finding, headroom_finding, squeeze_finding
from gpuwatch.detect.memory.growth import Forecast, PoolForecaster
from gpuwatch.detect.memory.history import MemoryHistory
from gpuwatch.detect.memory.pools import Pool, pools_of
from gpuwatch.detect.memory.squeeze import find_squeeze
from gpuwatch.detect.memory.track import UNKNOWN_OWNER, Track
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.job import Job
from gpuwatch.text import MIB

# A process that drops out of NVML's list for a moment keeps its history.
_FORGET_PROCESS_AFTER_SECONDS = 30
_MAX_ABSENT_PROCESSES = 32  # per pool, so that many short-lived processes cannot grow the state
_FORGET_POOL_AFTER_SECONDS = 3600
_PENDING_SECONDS = 10  # so that one wild reading raises neither a squeeze nor low headroom
# The forecaster already waits before it ends a climb. These are short, so a leak's alert soon yields to the OOM's.
_CLEAR_SECONDS = {"memory_leak": 5, "oom_risk": 20}


class _PoolState(Struct, array_like=True):
    tracks: dict[int, Track] = {}
    absent_for: float = 0


class _State(Struct):
    boot_id: str | None = None
    pools: dict[str, _PoolState] = {}


class MemoryForecast(Detector[_State]):
    name = "memory"
    kinds = ("oom_risk", "memory_leak", "low_headroom")
    state_type = _State
    _previous: AttributedSnapshot | None = None  # used only for process names, so it is not saved

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        self._previous = attributed = with_last_known(attributed, self._previous)
        snapshot, evaluation = attributed.snapshot, Evaluation()
        if snapshot.boot_id and snapshot.boot_id != self.state.boot_id:
            self.state = _State(snapshot.boot_id, {} if self.state.boot_id else self.state.pools)
        for remembered in self.state.pools.values():
            remembered.absent_for += attributed.moment.observed
        for gpu in snapshot.gpus:
            for pool in pools_of(gpu, snapshot):
                if not self._evaluate_pool(attributed, pool, evaluation.conditions):
                    evaluation.unknown.update((kind, gpu.uuid) for kind in self.kinds)
        pools = self.state.pools
        self.state.pools = {uuid: pool for uuid, pool in pools.items() if pool.absent_for < _FORGET_POOL_AFTER_SECONDS}
        return evaluation

    def _evaluate_pool(self, attributed: AttributedSnapshot, pool: Pool, conditions: list[Condition]) -> bool:
        """Adds the pool's conditions, and returns whether all of its processes could be read."""
        if pool.gpu.fault or not pool.total or pool.free is None:
            return False
        remembered = self.state.pools.get(pool.uuid) or self.state.pools.setdefault(pool.uuid, _PoolState())
        remembered.absent_for = 0
        tracks, all_read = _update(remembered.tracks, attributed, pool, pool.total)
        free = pool.free / MIB

        def settings_of(track: Track) -> MemorySettings:
            owner = attributed.owners.get(track.pid)
            return self.settings.for_job(owner.job if owner else None).memory

        if any(track.growth or any(track.trends) for track in tracks):
            jobs: dict[Job | None, list[Forecast]] = {}
            for forecast in PoolForecaster(tracks, free, attributed.moment, settings_of).forecasts():
                owner = attributed.owners.get(forecast.track.pid)
                jobs.setdefault(owner.job if owner else None, []).append(forecast)
            for forecasts in jobs.values():
                finding = growth_finding(attributed, pool, forecasts, tracks)
                conditions.append(Condition(finding, clear_after=_CLEAR_SECONDS[finding.kind]))
        for track in tracks:
            if squeeze := find_squeeze(track, tracks, free, attributed):
                finding = squeeze_finding(attributed, pool, squeeze, settings_of(track))
                conditions.append(Condition(finding, _PENDING_SECONDS, clear_after=60))
        conditions += _low_headroom(attributed, pool, tracks, free, conditions)
        return all_read


def _low_headroom(
    attributed: AttributedSnapshot, pool: Pool, tracks: list[Track], free: float, others: list[Condition]
) -> list[Condition]:
    """One for each job, from its process with the largest step. A job that has been warned of an OOM needs none."""
    warned = {pid for other in others if other.finding.severity != "info" for pid in other.finding.pids}
    by_job: dict[Job, Condition] = {}
    for track in sorted(tracks, key=lambda track: track.steps.largest):
        # Memory with no visible owner belongs to one job after another, so its steps say nothing of the present one.
        if track.pid == UNKNOWN_OWNER or track.pid in warned:
            continue
        left = track.steps.low_headroom(track.history, track.size, free, attributed.moment.now)
        if left is not None:
            finding = headroom_finding(attributed, pool, track, left)
            by_job[attributed.owners[track.pid].job] = Condition(finding, _PENDING_SECONDS)
    return list(by_job.values())


def _update(
    tracks: dict[int, Track], attributed: AttributedSnapshot, pool: Pool, total: int
) -> tuple[list[Track], bool]:
    """Feeds the sample to the pool's tracks. Returns those that were read, and whether every known one was."""
    read: dict[int, Track] = {}

    def feed(pid: int, size: int, utilization: float | None) -> None:
        process = attributed.processes.get(pid)
        start = process.identity[1] if process else None
        track = tracks.get(pid)
        if track is None or (start != track.start and start is not None and track.start is not None):
            track = tracks[pid] = Track(pid, start, MemoryHistory())
        elif start is not None:
            track.start = start
        track.add(attributed.moment, size, utilization, total / MIB)
        read[pid] = track

    for allocation in pool.allocations or ():
        if allocation.memory_used is not None:
            own = allocation.sm_utilization
            feed(allocation.pid, allocation.memory_used // MIB, pool.gpu.utilization if own is None else own)

    listed = None if pool.allocations is None else {allocation.pid for allocation in pool.allocations}
    unread = []
    # Tracks are in order of arrival, so the limit on absent processes keeps the longest histories.
    for place, pid in enumerate([pid for pid in tracks if pid not in read and pid != UNKNOWN_OWNER]):
        if listed is None or pid in listed:
            unread.append(tracks[pid])
        elif tracks[pid].absent_for < _FORGET_PROCESS_AFTER_SECONDS and place < _MAX_ABSENT_PROCESSES:
            tracks[pid].absent_for += attributed.moment.observed
        else:
            del tracks[pid]
    # A growing process that cannot be read would otherwise be reported a second time, as memory with no owner.
    if pool.used is not None and not any(track.growth for track in unread):
        known = sum(track.size for track in (*read.values(), *unread) if not track.absent_for)
        feed(UNKNOWN_OWNER, max(0, pool.used // MIB - known), pool.gpu.utilization)
    return list(read.values()), not unread
