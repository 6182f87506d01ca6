"""Who holds how much of each GPU at one sample, and what they do with it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from gpuwatch.model.finding import Alert
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.history import UNKNOWN_USER_JOB, UserJob
from gpuwatch.model.report import NodeReport

UsageState = Literal["used", "paused", "idle", "stalled", "stray", "unknown"]

# Checkpoints and the gaps between batches are shorter than this, and are nobody's waste.
_MAX_PAUSE_SECONDS = 60
# A holder is working from this utilization on. It is not 0, since smoothed utilization only approaches 0.
_MIN_WORKING_PERCENT = 1
_WASTE_KINDS = ("stray_context", "stalled_job", "idle_holder")


class Share(NamedTuple):
    user_job: UserJob
    fraction: float  # of the whole card; a card's shares add up to at most 1
    state: UsageState
    utilization: float  # from 0 to 1
    energy_fraction: float  # of what the whole card draws


class _Part(NamedTuple):
    """What can be held: a whole card, or a MIG instance."""

    uuid: str
    fraction: float
    memory_total: int | None
    allocations: Sequence[Allocation]


class ShareTracker:
    """Divides each GPU among its holders. Between samples it keeps only how long each has gone without work."""

    def __init__(self) -> None:
        self._seconds_without_work: dict[tuple[str, UserJob], float] = {}
        self._previous_seconds_without_work: dict[tuple[str, UserJob], float] = {}
        self._user_jobs: Mapping[int, UserJob] = {}
        self._system: set[int] = set()
        self._reserved: dict[str, list[UserJob]] = {}
        self._flagged: set[tuple[str, str, int]] = set()
        self._elapsed = 0.0

    def start_sample(self, report: NodeReport, user_jobs: Mapping[int, UserJob], firing: Sequence[Alert]) -> None:
        """Call it before `shares`, once for each report. `user_jobs` is by pid."""
        self._previous_seconds_without_work, self._seconds_without_work = self._seconds_without_work, {}
        self._user_jobs, self._elapsed = user_jobs, report.elapsed
        self._system = {process.pid for process in report.processes if process.system}
        self._flagged = {
            (alert.kind, uuid, pid)
            for alert in firing
            if alert.kind in _WASTE_KINDS
            for uuid in alert.gpu_uuids
            for pid in alert.pids
        }
        self._reserved = defaultdict(list)
        if report.reservations:
            # A reservation and a process may have different details of one job, so they are matched by its id.
            running = {(t.job.kind, t.job.id): t for t in user_jobs.values() if t.job}
            for held in report.reservations:
                user_job = running.get((held.job.kind, held.job.id)) or UserJob(held.user, held.job)
                for uuid in held.gpu_uuids:
                    self._reserved[uuid].append(user_job)

    def shares(self, gpu: Gpu) -> Iterator[Share]:
        for part in self._parts(gpu):
            holders: dict[UserJob, list[Allocation]] = {user_job: [] for user_job in self._reserved.get(part.uuid, ())}
            left = 1.0
            shares: list[Share] = []
            work: list[float | None] = []
            for allocation in part.allocations:
                user_job = self._user_jobs.get(allocation.pid, UNKNOWN_USER_JOB)
                if ("stray_context", gpu.uuid, allocation.pid) in self._flagged:
                    # A stray wastes the memory that it sits in, and not the whole card.
                    of_memory = (allocation.memory_used or 0) / part.memory_total if part.memory_total else 0
                    taken = min(left, of_memory)
                    left -= taken
                    shares.append(Share(user_job, taken * part.fraction, "stray", 0, taken * part.fraction))
                    work.append(0)
                elif allocation.pid not in self._system:
                    holders.setdefault(user_job, []).append(allocation)
            if gpu.utilization and not (holders or gpu.allocations or gpu.mig_instances):  # hidden processes work on it
                holders[UNKNOWN_USER_JOB] = []
            for user_job, fraction in _divide(holders).items():
                utilization = _utilization(gpu, holders[user_job])
                state = self._state(gpu, part, user_job, holders[user_job], utilization)
                busy = 0 if state == "stalled" else min(1, (utilization or 0) / 100)
                of_card = fraction * left * part.fraction
                shares.append(Share(user_job, of_card, state, busy, of_card))
                work.append(utilization)  # a stalled job's too, since its spinning draws power
            yield from shares if len(shares) < 2 else _with_energy_by_work(shares, work)

    def _parts(self, gpu: Gpu) -> list[_Part]:
        allocations, instances = gpu.allocations or (), gpu.mig_instances
        known = {instance.uuid for instance in instances}
        if not instances or gpu.uuid in self._reserved or any(a.mig_uuid not in known for a in allocations):
            return [_Part(gpu.uuid, 1, gpu.memory_total, allocations)]
        # Compute instances of one GPU instance each report all of its memory.
        siblings = Counter(i.gpu_instance_id for i in instances if i.gpu_instance_id is not None)
        sizes = [(i.memory_total or 0) / siblings.get(i.gpu_instance_id, 1) for i in instances]  # type: ignore[arg-type]
        whole = max(gpu.memory_total or 0, sum(sizes))
        fractions = [size / whole for size in sizes] if all(sizes) else [1 / len(sizes)] * len(sizes)
        return [
            _Part(i.uuid, fraction, i.memory_total, [a for a in allocations if a.mig_uuid == i.uuid])
            for i, fraction in zip(instances, fractions, strict=True)
        ]

    def _state(
        self, gpu: Gpu, part: _Part, user_job: UserJob, own: list[Allocation], utilization: float | None
    ) -> UsageState:
        if self._flagged and any(("stalled_job", gpu.uuid, a.pid) in self._flagged for a in own):
            return "stalled"
        if utilization is not None and utilization >= _MIN_WORKING_PERCENT:
            return "used"
        without_work = 0.0
        if utilization is not None:
            key = part.uuid, user_job
            without_work = self._previous_seconds_without_work.get(key, 0) + self._elapsed
            self._seconds_without_work[key] = without_work
        has_idle_alert = own and all(("idle_holder", gpu.uuid, a.pid) in self._flagged for a in own)
        if without_work > _MAX_PAUSE_SECONDS or has_idle_alert:
            return "idle"
        return "unknown" if utilization is None else "paused"


def _divide(holders: dict[UserJob, list[Allocation]]) -> dict[UserJob, float]:
    """Each holder's fraction, by memory in use. One with none, such as a job yet to start, gets an even share."""
    if len(holders) <= 1:
        return dict.fromkeys(holders, 1)
    memory = {user_job: sum(a.memory_used or 0 for a in own) for user_job, own in holders.items()}
    even, total = 1 / len(holders), sum(memory.values())
    by_memory = even * sum(1 for size in memory.values() if size)
    return {user_job: by_memory * size / total if size else even for user_job, size in memory.items()}


def _with_energy_by_work(shares: list[Share], work: list[float | None]) -> list[Share]:
    """Power follows work, not memory. A holder whose work is unknown keeps its fraction, as all do if none works."""
    total = sum(filter(None, work))
    if total < _MIN_WORKING_PERCENT:
        return shares
    divided = sum(share.fraction for share, own in zip(shares, work, strict=True) if own is not None)
    return [
        share if own is None else share._replace(energy_fraction=divided * own / total)
        for share, own in zip(shares, work, strict=True)
    ]


def _utilization(gpu: Gpu, own: list[Allocation]) -> float | None:
    """One holder's utilization, in percent. The card's is more exact, so it is used when no one else can cause it."""
    card = gpu.utilization
    if card is not None:
        card = max(card, gpu.encoder_utilization or 0, gpu.decoder_utilization or 0)
    if not own:
        if gpu.allocations:  # the work is that of the listed processes, and none is the holder's
            return 0
        # With no process listed, whatever runs is hidden, and is taken to be the holder's.
        return card if gpu.allocations is None else card or 0
    readings = [a.sm_utilization for a in own if a.sm_utilization is not None]
    if card is None:
        # Under MIG, NVML samples no process, so there a sum of zero means unknown.
        zero_is_known = readings and not gpu.mig_instances
        return sum(readings) or (0 if zero_is_known else None)
    allocations = gpu.allocations or ()
    # Under MPS the server is credited with its clients' work.
    if len(own) == len(allocations) or not card or any(a.kind == "mps" for a in own):
        return card
    if not readings or not any(a.sm_utilization for a in allocations):
        return None
    return sum(readings)
