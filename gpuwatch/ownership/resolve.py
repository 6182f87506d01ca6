"""Works out every GPU process's owner, job and grant, from the strongest source that knows."""

import logging
from collections.abc import Mapping, Sequence

import msgspec

from gpuwatch.config.settings import Settings
from gpuwatch.model.attributed import AttributedSnapshot, Moment
from gpuwatch.model.contexts import is_context
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.host_use import HostReading, JobHostUse
from gpuwatch.model.job import Grant, Job, Owner, Reservation
from gpuwatch.model.process import Process
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.model.unaccounted import unaccounted
from gpuwatch.ownership.containers import container_assignments, injected_gpus, sees_whole_node
from gpuwatch.ownership.devices import has_numbering_shifted
from gpuwatch.ownership.environment import read_intent
from gpuwatch.ownership.gpu_processes import Assignments, GpuProcess, find_gpu_processes
from gpuwatch.ownership.host_use import host_use_by_job
from gpuwatch.ownership.kubernetes import kubernetes_assignments
from gpuwatch.ownership.launchers import local_rank
from gpuwatch.ownership.leases import lease_assignments
from gpuwatch.ownership.policy import Policy, is_system
from gpuwatch.ownership.process_trees import find_trees
from gpuwatch.ownership.slurm import CLAIMED, Slurm
from gpuwatch.text import shortened

log = logging.getLogger(__name__)

_SLURM_KINDS = ("slurm", CLAIMED)
_MAX_KNOWN_PROCESSES = 4096  # ended processes are not forgotten while a GPU is unreadable, so this bounds them
# Users choose these texts, as with SLURM_JOB_NAME, and a copy goes with every process and alert of the job.
_MAX_JOB_FIELD_CHARS = {
    **dict.fromkeys(("name", "group", "program", "container"), 256),
    **dict.fromkeys(("account", "partition", "array_id"), 100),
}
_MAX_GRANT_EVIDENCE_CHARS = 400


class _KnownJobs(msgspec.Struct):
    """Each live process's job by its key, for when a later snapshot no longer shows it."""

    trees: dict[str, Job] = msgspec.field(default_factory=dict, name="families")  # a launcher may die
    pods: dict[str, Job] = {}  # the kubelet may stop answering
    pod_owners: dict[str, str | None] = {}


class Ownership:
    def __init__(self, node: str, settings: Settings, saved: bytes = b"") -> None:
        """`saved` is what `save` gave in an earlier run, so that jobs keep their ids."""
        self._node = node
        self._settings = settings
        self._slurm = Slurm(settings.slurm)
        self._inputs: object = None
        self._owners: dict[int, Owner] = {}
        self._reservations: tuple[Reservation, ...] = ()
        self._only_for: dict[str, str] = {}
        self._host_readings: tuple[HostReading, ...] | None = None
        self._host_use: tuple[JobHostUse, ...] = ()
        try:
            self._known = msgspec.msgpack.decode(saved, type=_KnownJobs) if saved else _KnownJobs()
        except msgspec.DecodeError as error:
            log.warning("jobs are worked out afresh: the saved ones cannot be read (%s)", error)
            self._known = _KnownJobs()

    def save(self) -> bytes:
        return msgspec.msgpack.encode(self._known)

    def attributed(self, snapshot: Snapshot, moment: Moment) -> AttributedSnapshot:
        processes = {process.pid: process for process in snapshot.processes}
        inputs = _what_ownership_depends_on(snapshot)
        if inputs != self._inputs:
            self._resolve(snapshot, processes)
            self._inputs, self._host_readings = inputs, None
        if snapshot.host_readings != self._host_readings:
            self._host_readings, self._host_use = snapshot.host_readings, host_use_by_job(snapshot, self._owners)
        return AttributedSnapshot(
            node=self._node,
            moment=moment,
            snapshot=snapshot,
            processes=processes,
            owners=self._owners,
            unaccounted=unaccounted(snapshot),
            reservations=self._reservations,
            only_for=self._only_for,
            host_use=self._host_use,
        )

    def _resolve(self, snapshot: Snapshot, processes: Mapping[int, Process]) -> None:
        gpu_processes = find_gpu_processes(snapshot, processes)
        trees = find_trees(self._node, gpu_processes, processes, self._known.trees)
        pods = kubernetes_assignments(snapshot, gpu_processes)
        pod_jobs, pod_owners = {}, {}
        for each in gpu_processes:
            if job := pods.jobs.get(each.pid):
                # While the kubelet does not name the pod, the process keeps the job and the owner that it had.
                pod_jobs[each.key] = pods.jobs[each.pid] = job if job.pod else self._known.pods.get(each.key, job)
                pod_owners[each.key] = each.pod_owner = pods.users[each.pid] or self._known.pod_owners.get(each.key)
        sources = [
            self._slurm.assignments(snapshot, gpu_processes, processes),
            pods,
            container_assignments(snapshot, gpu_processes),
            lease_assignments(self._node, snapshot, gpu_processes, processes),
        ]
        policy = Policy(self._node, self._settings.policy, snapshot.gpus)
        self._only_for = policy.people_by_gpu()
        self._owners = {
            each.pid: _owner(each, trees[each.key], sources, policy, snapshot.gpus) for each in gpu_processes
        }
        self._reservations = tuple(
            msgspec.structs.replace(held, job=_with_short_texts(held.job))
            for source in sources
            for held in source.reservations
        )
        if has_numbering_shifted(snapshot.gpus):  # the numbers in grants would then name the wrong GPUs
            self._owners = {pid: _without_numbers(owner) for pid, owner in self._owners.items()}
            self._reservations = tuple(each for each in self._reservations if each.job.kind not in _SLURM_KINDS)

        seen = _KnownJobs(trees, pod_jobs, pod_owners)
        # The processes of an unreadable GPU may still be running, so their jobs are kept.
        if snapshot.may_miss_processes and len(self._known.trees) < _MAX_KNOWN_PROCESSES:
            seen = _KnownJobs(
                self._known.trees | trees, self._known.pods | pod_jobs, self._known.pod_owners | pod_owners
            )
        self._known = seen


def _what_ownership_depends_on(snapshot: Snapshot) -> object:
    """These inputs seldom change between samples, and while they do not, the last result is reused."""
    processes = [
        (p.pid, p.start_ticks or p.start_time, p.ppid, p.user, p.groups, p.command, p.env, p.cgroup)
        for p in snapshot.processes
    ]
    gpus = [
        (gpu.uuid, gpu.index, gpu.minor, gpu.name, gpu.fault, [instance.uuid for instance in gpu.mig_instances])
        for gpu in snapshot.gpus
    ]
    contexts = [gpu.allocations and [(a.pid, a.kind, is_context(a)) for a in gpu.allocations] for gpu in snapshot.gpus]
    return processes, gpus, contexts, snapshot.schedulers, snapshot.leases


def _owner(
    gpu_process: GpuProcess, tree: Job, sources: Sequence[Assignments], policy: Policy, gpus: Sequence[Gpu]
) -> Owner:
    jobs = [source.jobs[gpu_process.pid] for source in sources if gpu_process.pid in source.jobs]
    job = jobs[0] if jobs else tree
    if job.kind == "slurm" and len(jobs) > 1:
        job = msgspec.structs.replace(job, container=jobs[1].container)
    given = next((source.grants[gpu_process.pid] for source in sources if gpu_process.pid in source.grants), None)
    intent = read_intent(gpu_process, gpus, _exposed_sets(gpu_process, job, given, gpus))
    ignored = policy.ignores(gpu_process.process, job, gpu_process.pod_owner)
    grant = policy.refusal(gpu_process, job) or given or policy.reserved_for(gpu_process) or intent.grant
    if grant and len(grant.evidence) > _MAX_GRANT_EVIDENCE_CHARS:
        grant = msgspec.structs.replace(grant, evidence=shortened(grant.evidence, _MAX_GRANT_EVIDENCE_CHARS))
    return Owner(
        user=gpu_process.pod_owner if job.kind == "kubernetes" else gpu_process.user,
        job=_with_short_texts(job),
        grant=None if ignored else grant,
        ignored=ignored,
        system=is_system(gpu_process),
        tree=_with_short_texts(tree),
        local_rank=local_rank(gpu_process.process),
        visible_gpus=intent.visible,
        flagged_gpus=intent.flagged,
    )


def _with_short_texts(job: Job) -> Job:
    short = {
        name: shortened(text, limit)
        for name, limit in _MAX_JOB_FIELD_CHARS.items()
        if (text := getattr(job, name)) and len(text) > limit
    }
    return msgspec.structs.replace(job, **short) if short else job


def _without_numbers(owner: Owner) -> Owner:
    by_uuid = owner.grant and owner.grant.source in ("kubernetes", "lease")
    return msgspec.structs.replace(owner, grant=owner.grant if by_uuid else None, visible_gpus=(), flagged_gpus=())


def _exposed_sets(gpu_process: GpuProcess, job: Job, given: Grant | None, gpus: Sequence[Gpu]) -> list[Sequence[Gpu]]:
    """The sets of GPUs that the process may be able to open. Its device numbers index one of these sets."""
    # Enroot and Apptainer honour the container variable, and leave no mark on the cgroup.
    uuids = given.gpu_uuids if given else injected_gpus(gpu_process, gpus)
    if uuids:
        return [[gpu for gpu in gpus if gpu.uuid in uuids], gpus]
    confined = job.kind in _SLURM_KINDS or gpu_process.cgroup.runtime or "NVIDIA_VISIBLE_DEVICES" in gpu_process.env
    return [gpus] if not confined or sees_whole_node(gpu_process) or gpu_process.beside_collector else []
