"""unassigned_gpu: use of a GPU outside what a scheduler, container, policy or the environment granted."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from gpuwatch.config.settings import Settings
from gpuwatch.detect.base import subject
from gpuwatch.detect.placement.activity import Context, ContextIndex
from gpuwatch.detect.placement.fixes import unassigned_fix
from gpuwatch.detect.placement.neighbours import bystander, neighbours_of, total_memory
from gpuwatch.detect.placement.wording import low_memory_clause, sharing_evidence, who
from gpuwatch.detect.wording import job_label, sentence
from gpuwatch.model.finding import Finding
from gpuwatch.model.job import Grant, Reservation
from gpuwatch.ownership.devices import name_gpus
from gpuwatch.text import format_size, listed

KIND = "unassigned_gpu"
# A neighbour that pauses for this long, as to evaluate its model, still counts as working, so the severity holds.
_MAX_WORK_PAUSE_SECONDS = 300
_GRANTORS = {
    "slurm": "Slurm gave it",
    "kubernetes": "Kubernetes gave it",
    "container": "its container was given",
    "lease": "it leased",
    "environment": "its CUDA_VISIBLE_DEVICES names",
}


class UnassignedUse(Struct, frozen=True):
    context: Context
    grant: Grant
    doubtful: bool  # it may be harmless, so it is reported as `info`


def unassigned_uses(layout: ContextIndex, settings: Settings, one_shot: bool = False) -> Iterator[UnassignedUse]:
    holders = {uuid: held for held in layout.attributed.reservations if not held.shared for uuid in held.gpu_uuids}
    for context in layout.contexts:
        if not one_shot and context.activity.age < settings.for_job(context.owner.job).placement.misplaced_after:
            continue
        grant, holder = context.owner.grant, holders.get(context.gpu.uuid)
        if grant and grant.source != "hint" and context.gpu.uuid not in grant.gpu_uuids:
            if not _is_window(context, grant, layout):
                yield UnassignedUse(context, grant, doubtful=_may_be_deliberate(context, grant, layout))
        elif holder and _uses_others_reservation(context, holder):
            label = job_label(holder.job) or f"a lease of {holder.user}"
            evidence = f"GPU {context.gpu.index} is held for {label}, and this process is not part of that"
            yield UnassignedUse(context, Grant(source="policy", gpu_uuids=(), evidence=evidence), doubtful=True)


def _is_window(context: Context, grant: Grant, layout: ContextIndex) -> bool:
    """A desktop's programs draw on the display's GPU, whatever variables they inherited."""
    if context.allocation.kind != "graphics" or not layout.drives_a_display(context.gpu):
        return False
    computes = any(other.allocation.kind != "graphics" for other in layout.by_pid[context.pid])
    return not computes or grant.source == "policy"


def _may_be_deliberate(context: Context, grant: Grant, layout: ContextIndex) -> bool:
    """People override their own variable in code. That harms nobody until someone else works there."""
    if grant.source != "environment" or context.allocation.kind == "graphics":
        return False
    return not any(_is_other_user_at_work(job, context) for job in neighbours_of([context], layout))


def _is_other_user_at_work(job: Sequence[Context], context: Context) -> bool:
    users = job[0].owner.user, context.owner.user
    # Where activity cannot be told apart by process, either may be the one that works.
    working = any(
        other.last_work <= _MAX_WORK_PAUSE_SECONDS or (not other.measured and context.has_worked) for other in job
    )
    return None not in users and users[0] != users[1] and working


def _uses_others_reservation(context: Context, holder: Reservation) -> bool:
    """Whether a process with no grant is on another user's GPU. That is only `info`, unless the policy forbids it."""
    owner = context.owner
    granted = owner.grant and owner.grant.source not in ("environment", "hint")
    known = owner.user and holder.user and owner.user != holder.user and owner.job.id != holder.job.id
    return bool(known and not granted and context.allocation.kind != "graphics")


def unassigned_finding(
    found: Sequence[UnassignedUse], at_risk: Sequence[Sequence[Context]], layout: ContextIndex
) -> Finding:
    """`found` are one job's on one GPU, and `at_risk` the jobs that they leave short of memory."""
    contexts = [use.context for use in found]
    first, grant, doubtful = contexts[0], found[0].grant, found[0].doubtful
    neighbours = neighbours_of(contexts, layout)
    at_risk = () if doubtful else at_risk
    disturbed = (
        [] if doubtful else [job for job in neighbours if any(c.last_work <= _MAX_WORK_PAUSE_SECONDS for c in job)]
    )
    size = total_memory(contexts)
    verb = "renders on" if first.allocation.kind == "graphics" else "uses"
    summary = f"{who(contexts)} {verb} GPU {first.gpu.index}{f' ({format_size(size)})' if size else ''}"
    if grant.source in _GRANTORS:
        summary += f" though {_GRANTORS[grant.source]} {name_gpus(grant.gpu_uuids, layout.attributed.snapshot.gpus)}"
    else:
        summary += ", which is held for another job" if doubtful else " against the site's policy"
    if at_risk:
        summary += f", {low_memory_clause(contexts, at_risk)}"
    elif disturbed:
        summary += f", and competes there with {listed(map(who, disturbed), limit=2)}"
    return Finding(
        kind=KIND,
        severity="info" if doubtful else "critical" if at_risk else "warning",
        confidence="medium" if doubtful or grant.source == "environment" else "high",
        **subject(layout.attributed, [first.gpu], [context.pid for context in contexts]),
        summary=sentence(summary),
        evidence=(*_evidence(found[0], layout), *sharing_evidence(contexts, neighbours)),
        fix=unassigned_fix(first, grant),
        wasted_bytes=size,
        at_risk=tuple(map(bystander, at_risk or disturbed)),
    )


def _evidence(use: UnassignedUse, layout: ContextIndex) -> Iterator[str]:
    context, grant = use.context, use.grant
    yield f"{grant.evidence}."
    state = "works on" if context.has_worked else "has a context on"
    yield f"Pid {context.pid} {state} GPU {context.gpu.index}."
    if context.allocation.kind == "graphics":
        yield "It is a graphics context, and EGL ignores CUDA_VISIBLE_DEVICES."
    elif grant.source == "environment" and use.doubtful:
        yield "Programs often set the variable themselves, and no other user is working there."
    for held in layout.attributed.reservations if grant.source != "policy" else ():
        if context.gpu.uuid in held.gpu_uuids and (label := job_label(held.job)):
            yield f"GPU {context.gpu.index} was given to {label}{f' of {held.user}' if held.user else ''}."
