"""idle_allocation: a job was granted a GPU and runs nothing there."""

from msgspec import Struct

from gpuwatch.detect.base import Detector, explicit_subject
from gpuwatch.detect.commands import end_job, gpu_request
from gpuwatch.detect.placement.conditions import holding
from gpuwatch.detect.wording import job_label, shown_user
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.contexts import is_context
from gpuwatch.model.evaluation import Evaluation
from gpuwatch.model.finding import Finding
from gpuwatch.model.gpu import Gpu, MigInstance
from gpuwatch.model.job import Reservation
from gpuwatch.ownership.devices import name_gpus
from gpuwatch.ownership.kubernetes import is_placeholder
from gpuwatch.ownership.launchers import program_of
from gpuwatch.ownership.policy import MPS_SERVER
from gpuwatch.text import counted, format_duration

KIND = "idle_allocation"


class _State(Struct):
    observed: float = 0
    empty_for: dict[str, float] = {}  # by GPU and job


class IdleAllocation(Detector[_State]):
    name = KIND
    kinds = (KIND,)
    state_type = _State

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        state, settings, seconds = self.state, self.settings.placement, attributed.moment.observed
        state.observed += seconds
        earlier, state.empty_for = state.empty_for, {}
        evaluation = Evaluation()
        gpus = {gpu.uuid: gpu for gpu in attributed.snapshot.gpus}
        unseen = {item.gpu.uuid for item in attributed.unaccounted if item.is_hidden}
        judged = set()
        for held in filter(self._is_not_ignored, attributed.reservations):
            for gpu in (gpus[uuid] for uuid in held.gpu_uuids):
                if gpu.allocations is None or gpu.uuid in unseen:
                    continue
                judged.add(key := f"{gpu.uuid}|{held.job.kind}|{held.job.id}")
                if _is_used(gpu, held, attributed):
                    continue
                state.empty_for[key] = empty_for = earlier.get(key, -seconds) + seconds
                if empty_for >= self.settings.for_job(held.job).placement.idle_allocation_after:
                    evaluation.conditions.append(
                        holding(_finding(gpu, held, empty_for, attributed), attributed, settings)
                    )
                elif empty_for >= state.observed:  # it may have been empty for long before the detector started
                    evaluation.unknown.add((KIND, gpu.uuid))
        for key in earlier.keys() - judged:
            uuid, kind, _ = key.split("|", 2)
            unread = uuid not in gpus or gpus[uuid].allocations is None or uuid in unseen
            if unread or kind in attributed.snapshot.schedulers.unknown:
                state.empty_for[key] = earlier[key]
                evaluation.unknown.add((KIND, uuid))
        return evaluation

    def _is_not_ignored(self, held: Reservation) -> bool:
        policy = self.settings.policy
        is_listed = held.user in policy.ignore_users or held.job.namespace in policy.ignore_namespaces
        return not is_listed and not is_placeholder(held.job)


def _held_instances(gpu: Gpu, held: Reservation) -> list[MigInstance]:
    return [instance for instance in gpu.mig_instances if instance.uuid in held.mig_uuids]


def _is_used(gpu: Gpu, held: Reservation, attributed: AttributedSnapshot) -> bool:
    """A job's work may not look like its own, as when it runs through Docker, so any but another job's counts."""
    if instances := _held_instances(gpu, held):
        uuids = {instance.uuid for instance in instances}
        has_process = any(each.mig_uuid in uuids for each in filter(is_context, gpu.allocations or ()))
        return has_process or any(instance.graphics_activity for instance in instances)
    taken_by_another = False
    lists_clients = any(allocation.kind == "mps" for allocation in gpu.allocations or ())
    for allocation in filter(is_context, gpu.allocations or ()):
        owner, process = attributed.owners[allocation.pid], attributed.processes.get(allocation.pid)
        # Some drivers list the MPS server, which has a pod of its own, in place of the clients that work through it.
        if held.shared and not lists_clients and process and program_of(process.command) == MPS_SERVER:
            return True
        if owner.job.id == held.job.id or (owner.job.kind != held.job.kind and not owner.system):
            return True
        taken_by_another |= not owner.system
    return gpu.is_busy and not taken_by_another and not held.shared  # its programs end too soon to be listed


def _finding(gpu: Gpu, held: Reservation, seconds: float, attributed: AttributedSnapshot) -> Finding:
    job, gpus = held.job, attributed.snapshot.gpus
    label = job_label(job) or "a command under gpuwatch run"
    details = ", ".join(filter(None, [job.name if job.kind != "kubernetes" else None, shown_user(held.user, job)]))
    pids = {pid for pid, owner in attributed.owners.items() if owner.job.id == job.id}
    used = {other.uuid for other in gpus for a in other.allocations or () if a.pid in pids and is_context(a)}
    part, wasted = ("a share of ", None) if held.shared else ("", gpu.memory_total)
    instances = _held_instances(gpu, held)
    # Without GPM, nothing shows the work of programs that end too soon to be listed.
    is_measured = bool(instances) and all(instance.graphics_activity is not None for instance in instances)
    if is_measured:
        part = f"{counted(len(instances), 'MIG instance')} of "
        wasted = sum(instance.memory_total or 0 for instance in instances) or None
    return Finding(
        kind=KIND,
        # A job that works on GPUs that it was not given already has an unassigned_gpu alert.
        severity="info" if (held.shared and not is_measured) or used - set(held.gpu_uuids) else "warning",
        confidence="high",
        **explicit_subject([gpu], user=held.user, job=job),
        summary=(
            f"{label[0].upper()}{label[1:]}{f' ({details})' if details else ''} holds {part}GPU {gpu.index} "
            f"and has run nothing on it for {format_duration(seconds)}."
        ),
        evidence=(f"It was given {name_gpus(held.gpu_uuids, gpus)}.", f"It has processes on {name_gpus(used, gpus)}."),
        fix=_fix(held, len(used)),
        wasted_bytes=wasted,
    )


def _fix(held: Reservation, used: int) -> str:
    job = held.job
    if used:
        return (
            f"Ask for only what it uses, with {gpu_request(job, used) or f'`--gpus {used}`'}, or start a process for "
            f"each GPU, as with `torchrun --nproc-per-node={len(held.gpu_uuids)}`."
        )
    ending = f" with {end_job(job)}" if job.kind == "slurm" or job.pod else ""
    return f"If it is no longer needed, end it{ending}. If it should be working, check for a fallback to the CPU."
