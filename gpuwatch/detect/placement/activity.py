"""Remembers when each context last worked, since NVML's samples are too sparse to judge by one."""

from collections import defaultdict
from math import inf

from msgspec import Struct, field

from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.contexts import is_context
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.job import Job, Owner
from gpuwatch.model.process import Process
from gpuwatch.ownership.launchers import program_of
from gpuwatch.ownership.policy import DISPLAY_SERVER, MPS_SERVER
from gpuwatch.text import MIB

# NVML has been seen to give no utilization sample for a working process for 45 s.
MAX_SAMPLE_GAP_SECONDS = 60
# GPM's readings cover 10 s and are repeated for 10 s more, so they may be those of a process that left this long ago.
_MAX_GPM_LAG_SECONDS = 24
# A context that grows by this much is loading something, and so is not idle.
_MIN_GROWTH_BYTES = 64 * MIB
# Creating a context runs kernels for a moment, whether or not the process has a use for it.
_MAX_CREATION_SECONDS = 4
# With samples further apart than this, a new context's first sample may well show real work.
_MAX_INTERVAL_TO_SEE_CREATION_SECONDS = 15

JobAndUser = tuple[str, str | None]  # several users may work in one container


class ContextActivity(Struct):
    """One context's past. Every `_ago` is in observed seconds, and infinite for never."""

    peak: int = 0
    age: float = 0
    worked_ago: float = inf  # NVML sampled it, or it had an active GPU to itself
    presumed_ago: float = inf  # it was the largest on a GPU whose activity no sample explained
    grew_ago: float = inf
    creation_seen: bool = field(default=False, name="seen_made")  # so `age` is right to within a few seconds

    @property
    def worked_after_creation(self) -> bool:
        """Whether it showed any work that its creation does not explain."""
        only_at_creation = self.creation_seen and self.age - self.worked_ago <= _MAX_CREATION_SECONDS
        return self.worked_ago <= self.age and not only_at_creation


class GpuActivity(Struct):
    active_ago: float = inf
    sampled_ago: float = inf  # any process on it
    shared_ago: float = inf


class Context(Struct):
    """One process on one GPU."""

    key: str
    gpu: Gpu
    allocation: Allocation
    process: Process
    owner: Owner
    activity: ContextActivity
    pid: int
    memory: int  # 0 if unknown
    tree: Job
    measured: bool = False  # NVML would sample any work of it, so the lack of a sample shows idleness
    alone: bool = False  # no other process is on the GPU, apart from system processes

    @property
    def has_worked(self) -> bool:
        return self.last_work < inf

    @property
    def last_work(self) -> float:
        return min(self.activity.worked_ago, self.activity.presumed_ago)

    @property
    def quiet_for(self) -> float:
        """The seconds since it appeared, worked or took more memory."""
        return min(self.activity.age, self.activity.worked_ago, self.activity.grew_ago)


class ContextIndex:
    """An attributed snapshot's contexts, indexed for the rules."""

    def __init__(self, attributed: AttributedSnapshot, contexts: list[Context], gpus: dict[str, GpuActivity]) -> None:
        self.attributed = attributed
        self.contexts = [context for context in contexts if not context.owner.ignored]
        self._gpus = gpus
        self._system = [context for context in contexts if context.owner.system]
        self._jobs: dict[tuple[str, str | None], list[tuple[JobAndUser, list[Context]]]] = {}
        self.by_pid: dict[int, list[Context]] = defaultdict(list)
        self.by_gpu: dict[str, list[Context]] = defaultdict(list)
        for context in self.contexts:
            self.by_pid[context.pid].append(context)
        # What policy ignores is never blamed, but can still be put at risk.
        for context in filter(_belongs_to_a_user, contexts):
            self.by_gpu[context.gpu.uuid].append(context)

    def jobs_on(self, gpu: Gpu, mig_uuid: str | None) -> list[tuple[JobAndUser, list[Context]]]:
        """Each job's contexts on a GPU or one of its MIG instances, the largest job first."""
        if (gpu.uuid, mig_uuid) not in self._jobs:
            jobs: dict[JobAndUser, list[Context]] = defaultdict(list)
            for context in self.by_gpu[gpu.uuid]:
                if context.allocation.mig_uuid == mig_uuid:
                    jobs[context.owner.job.id, context.owner.user].append(context)
            self._jobs[gpu.uuid, mig_uuid] = sorted(jobs.items(), key=lambda job: -sum(c.memory for c in job[1]))
        return self._jobs[gpu.uuid, mig_uuid]

    def was_active(self, gpu: Gpu) -> bool | None:
        """Whether the GPU showed any activity lately. None if it does not report that."""
        if self._gpus[gpu.uuid].active_ago <= MAX_SAMPLE_GAP_SECONDS:
            return True
        return None if gpu.utilization is None else False

    def drives_a_display(self, gpu: Gpu) -> bool:
        names = (program_of(context.process.command) for context in self._system if context.gpu is gpu)
        return any(map(DISPLAY_SERVER.fullmatch, names))


class Activity(Struct):
    observed: float = 0
    contexts: dict[str, ContextActivity] = {}
    gpus: dict[str, GpuActivity] = {}

    def observe(self, attributed: AttributedSnapshot) -> ContextIndex:
        seconds = attributed.moment.observed
        self.observed += seconds
        contexts = []
        for gpu in attributed.snapshot.gpus:
            here = [self._context(attributed, gpu, a, seconds) for a in gpu.allocations or () if is_context(a)]
            _attribute(gpu, here, self.gpus.setdefault(gpu.uuid, GpuActivity()), seconds)
            contexts += here
        # The contexts of a GPU that cannot be read now are remembered until it can be read again.
        read = {gpu.uuid for gpu in attributed.snapshot.gpus if gpu.allocations is not None}
        unread = {key: activity for key, activity in self.contexts.items() if key.partition("|")[0] not in read}
        self.contexts = unread | {context.key: context.activity for context in contexts}
        return ContextIndex(attributed, contexts, self.gpus)

    def _context(self, attributed: AttributedSnapshot, gpu: Gpu, allocation: Allocation, seconds: float) -> Context:
        process = attributed.processes.get(allocation.pid) or Process(pid=allocation.pid)
        # Whole seconds tell a reused pid apart, and are far quicker to format.
        key = f"{gpu.uuid}|{allocation.mig_uuid}|{process.pid}|{int(process.identity[1] or 0)}"
        memory = allocation.memory_used or 0
        activity = self.contexts.get(key)
        if activity is None:
            activity = ContextActivity(peak=memory, creation_seen=0 < seconds <= _MAX_INTERVAL_TO_SEE_CREATION_SECONDS)
        else:
            activity.age += seconds
            activity.worked_ago += seconds
            activity.presumed_ago += seconds
            activity.grew_ago += seconds
        if memory >= activity.peak + _MIN_GROWTH_BYTES:
            activity.peak, activity.grew_ago = memory, 0
        if allocation.sm_utilization:
            activity.worked_ago = 0
        owner = attributed.owners[process.pid]
        return Context(key, gpu, allocation, process, owner, activity, process.pid, memory, owner.tree)


def _belongs_to_a_user(context: Context) -> bool:
    owner = context.owner
    return not owner.system and not (owner.ignored and program_of(context.process.command) == MPS_SERVER)


def _attribute(gpu: Gpu, here: list[Context], activity: GpuActivity, seconds: float) -> None:
    """Credits the GPU's own utilization to the process that must have caused it."""
    users = list(filter(_belongs_to_a_user, here))
    system = [context for context in here if not _belongs_to_a_user(context)] if len(users) < len(here) else []
    # Under MPS, the server is sampled for the work of its clients.
    under_mps = any(program_of(context.process.command) == MPS_SERVER for context in system)
    shared = len(users) > 1 or (not under_mps and any(context.allocation.sm_utilization for context in system))
    sampled = any(context.allocation.sm_utilization for context in (users if under_mps else here))
    active = gpu.is_busy or bool(gpu.sm_activity or gpu.memory_utilization)
    activity.active_ago = 0 if active or sampled else activity.active_ago + seconds
    activity.sampled_ago = 0 if sampled else activity.sampled_ago + seconds
    activity.shared_ago = 0 if shared else activity.shared_ago + seconds
    unexplained = activity.active_ago <= MAX_SAMPLE_GAP_SECONDS < activity.sampled_ago
    for context in users:
        reported = context.allocation.sm_utilization is not None and context.allocation.kind != "mps"
        context.measured = reported and not under_mps and not unexplained
        context.alone = len(users) == 1
    if len(users) == 1 and active and activity.shared_ago > _MAX_GPM_LAG_SECONDS:
        users[0].activity.worked_ago = 0
    elif users and gpu.is_busy and unexplained:
        max(users, key=lambda context: context.memory).activity.presumed_ago = 0
