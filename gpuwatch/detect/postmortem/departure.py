"""Writes a post-mortem: what the card showed when a process left it, joined with what its log and the kernel say."""

import hashlib
from collections.abc import Sequence

from msgspec import Struct, structs

from gpuwatch.detect.lookups import name_of
from gpuwatch.detect.memory.pools import Pool
from gpuwatch.detect.postmortem.diagnosis import ExitDiagnosis
from gpuwatch.knowledge.xids import xid
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.exits import OomKill, ProcessExit
from gpuwatch.model.finding import Alert, Finding, node_finding
from gpuwatch.model.gpu import XidDetail
from gpuwatch.model.kinds import title_of
from gpuwatch.model.postmortem import Holder, PostMortem
from gpuwatch.model.process import ProcessIdentity
from gpuwatch.ownership.launchers import global_rank, program_of
from gpuwatch.text import format_size, listed

_GPU_OOM_KINDS = ("oom_capacity", "oom_neighbour", "oom_fragmentation", "oom_preallocation")
# A rank fails in these ways when another has died.
_SECONDARY_KINDS = ("collective_timeout", "network_fault")
# A broken card shows in a log as one of these, so the card's Xid then comes first.
_CARD_SYMPTOM_KINDS = ("kernel_fault", "hardware_fault", "no_device", "device_busy", "collective_timeout")
# Other jobs are blamed for an OOM that the log cannot account for if they held this much of the memory. An idle context
# or a desktop takes less.
_MIN_NEIGHBOURS_POOL_FRACTION = 0.25
# What the card showed can change the advice, which a log alone would make "use a smaller batch".
_FIXES = {
    "growth": "Its memory grew as it ran, so look for a leak first, such as tensors that are kept from step to step.",
    "stray": "Ask the stray context's owner to end it first.",
}
_NOT_CONFIRMED = "Neither a log nor the kernel shows why it ended."


class Departure(Struct, kw_only=True):
    """A process that has left the GPUs. It is kept for a while, since its log is read later."""

    at: float  # on the steady clock
    identity: ProcessIdentity | None  # None if /proc did not show it
    name: str
    place: str  # such as "GPU 0"
    gpu_uuids: tuple[str, ...]  # all that it was on
    draft: PostMortem  # with the card's readings, and without a cause
    diagnosis: ExitDiagnosis | None
    is_unexpected: bool  # it is worth a post-mortem even if nothing confirms a failure
    has_exited: bool = False


def departure_of(
    attributed: AttributedSnapshot,
    pid: int,
    time: float,
    pool: Pool,
    diagnosis: ExitDiagnosis | None,
    alerts: Sequence[Alert],
    *,
    is_unexpected: bool,
) -> Departure:
    """`attributed` is the last snapshot with the process, and `alerts` are those on its pool."""
    holders = []
    for allocation in sorted(pool.allocations or (), key=lambda allocation: -(allocation.memory_used or 0)):
        process, owner = attributed.processes.get(allocation.pid), attributed.owners.get(allocation.pid)
        holders.append(
            Holder(
                pid=allocation.pid,
                name=program_of(process.command if process else None),
                user=owner.user if owner else None,
                job=owner.job if owner else None,
                memory_used=allocation.memory_used,
            )
        )
    evidence = [f"An alert was firing: {alert.summary}" for alert in alerts]
    if pool.free is not None and pool.total:
        evidence.insert(0, f"Just before, {format_size(pool.free)} of {format_size(pool.total)} was free.")
    draft = PostMortem(
        id=hashlib.sha256(f"{attributed.node}|{pool.uuid}|{pid}|{time:.3f}".encode(errors="replace")).hexdigest()[:16],
        node=attributed.node,
        time=time,
        gpu=pool.gpu.index,
        gpu_uuid=pool.gpu.uuid,
        victim=next(holder for holder in holders if holder.pid == pid),
        holders=tuple(holders),
        memory_total=pool.total,
        memory_free=pool.free,
        likely_cause="unknown",
        summary="",
        evidence=tuple(evidence),
        alert_ids=tuple(alert.id for alert in alerts),
        rank=global_rank(attributed.processes[pid]) if pid in attributed.processes else None,
    )
    gpus = attributed.snapshot.gpus
    return Departure(
        at=attributed.moment.now,
        identity=attributed.processes[pid].identity if pid in attributed.processes else None,
        name=name_of(attributed, pid),
        place=pool.label,
        gpu_uuids=tuple(gpu.uuid for gpu in gpus if any(held.pid == pid for held in gpu.allocations or ())),
        draft=draft,
        diagnosis=diagnosis,
        is_unexpected=is_unexpected,
    )


def postmortem_of(
    departure: Departure, ended: ProcessExit | None, oom_kill: OomKill | None, xids: Sequence[XidDetail]
) -> PostMortem | None:
    """`xids` are those on its GPUs around its end. Returns None if nothing suggests a failure."""
    draft, pid = departure.draft, departure.draft.victim.pid
    findings = _with_neighbours(departure, list(ended.findings)) if ended else []
    evidence = [_xid_line(detail) for detail in xids]
    if kernel := _oom_kill_finding(ended, oom_kill, findings) or _xid_finding(departure, xids, findings):
        findings = [kernel, *(finding for finding in findings if finding.kind != kernel.kind)]
        evidence = list(dict.fromkeys([*kernel.evidence, *evidence]))
    draft = structs.replace(draft, evidence=(*evidence, *draft.evidence))
    if ended:  # the moment of the exit tells which of a job's ranks failed first
        draft = structs.replace(draft, time=min(draft.time, ended.time))
    if not findings:
        return _unconfirmed(departure, draft, killed=bool(ended and ended.killed))
    kind, diagnosis, likely_cause = findings[0].kind, departure.diagnosis, "unknown"
    if kind in _GPU_OOM_KINDS:
        summary = f"{departure.name} ran out of memory on {departure.place}"
        if diagnosis and diagnosis.kind != "unknown":
            summary, likely_cause = f"{summary}: {diagnosis.reason}.", diagnosis.kind
            if fix := _FIXES.get(diagnosis.kind if diagnosis.kind == "stray" or diagnosis.was_forecast else ""):
                findings[0] = structs.replace(findings[0], fix=f"{fix} {findings[0].fix}")
        elif kind == "oom_neighbour":
            summary, likely_cause = f"{summary}: {_neighbours_clause(draft) or 'others held it'}.", "neighbour"
        else:
            summary += "."
    else:
        summary = f"{departure.name} failed on {departure.place}. {title_of(kind)}."
    names_other_rank = bool(ended and None not in (ended.failed_rank, draft.rank) and ended.failed_rank != draft.rank)
    # `explain` has low confidence in a program's error when the log holds only a launcher's report of it.
    is_launchers_report = (kind, findings[0].confidence) == ("program_error", "low")
    users = tuple(filter(None, [draft.victim.user]))
    subject = {"gpus": (draft.gpu,), "gpu_uuids": (draft.gpu_uuid,), "pids": (pid,), "users": users}
    return structs.replace(
        draft,
        likely_cause=likely_cause,
        summary=summary,
        evidence=(*([] if kernel else ["Its own log shows the failure."]), *draft.evidence),
        confirmed=True,
        findings=tuple(structs.replace(finding, job=draft.victim.job, **subject) for finding in findings),
        secondary=not kernel and (kind in _SECONDARY_KINDS or names_other_rank or is_launchers_report),
    )


def _unconfirmed(departure: Departure, draft: PostMortem, killed: bool) -> PostMortem | None:
    """A normal exit looks the same from the card, so this says what was seen, and names no failure."""
    diagnosis = departure.diagnosis if departure.is_unexpected else None
    if killed:
        summary = f"{departure.name} was killed on {departure.place}, and its log does not say by whom."
    elif diagnosis is None:
        return None
    elif diagnosis.kind == "unknown":
        summary = f"{departure.name} ended on {departure.place}, and may simply have finished: {diagnosis.reason}."
    else:
        summary = f"{departure.name} ended on {departure.place} while memory was short: {diagnosis.reason}."
    likely_cause = diagnosis.kind if diagnosis and not killed else "unknown"
    return structs.replace(
        draft, likely_cause=likely_cause, summary=summary, evidence=(*draft.evidence, _NOT_CONFIRMED)
    )


def _neighbours(draft: PostMortem) -> list[Holder]:
    return [holder for holder in draft.holders if holder.job != draft.victim.job and holder.memory_used]


def _neighbours_clause(draft: PostMortem) -> str | None:
    neighbours = _neighbours(draft)
    names = listed((f"{each.name} (pid {each.pid}, {each.user or 'unknown user'})" for each in neighbours), 3)
    return f"{names} held {format_size(sum(each.memory_used or 0 for each in neighbours))}" if neighbours else None


def _with_neighbours(departure: Departure, findings: list[Finding]) -> list[Finding]:
    """A log seldom says who else was on the card, and the agent knows."""
    draft, clause = departure.draft, _neighbours_clause(departure.draft)
    if not findings or findings[0].kind not in _GPU_OOM_KINDS:
        return findings
    first, held = findings[0], sum(holder.memory_used or 0 for holder in _neighbours(draft))
    # The guess that there may have been a neighbour is settled by the card, one way or the other.
    rest = [each for each in findings[1:] if (each.kind, each.confidence) != ("oom_neighbour", "low")]
    if clause is None:
        return [first, *rest]
    first = structs.replace(first, evidence=(*first.evidence, f"On the same card, {clause}."))
    was_crowded = held >= _MIN_NEIGHBOURS_POOL_FRACTION * (draft.memory_total or float("inf"))
    was_squeezed = departure.diagnosis is not None and departure.diagnosis.kind in ("neighbour", "stray")
    if first.kind == "oom_capacity" and first.confidence != "high" and (was_crowded or was_squeezed):
        first = structs.replace(
            first,
            kind="oom_neighbour",
            summary=f"The job ran out of GPU memory while {clause}.",
            fix="Run it on a GPU of its own, as `gpuwatch run` finds one, or ask the other job's owner to move.",
        )
    return [first, *rest]


def _oom_kill_finding(ended: ProcessExit | None, kill: OomKill | None, findings: Sequence[Finding]) -> Finding | None:
    if kill:
        reason = "its cgroup reached its memory limit" if kill.by_cgroup else "the node ran out of memory"
        evidence = f"The kernel logged that it killed pid {kill.pid}, because {reason}."
    elif ended and ended.oom_killed and not any(finding.kind == "oom_host" for finding in findings):
        evidence = "The kernel counted an OOM kill as it ended."
    else:
        return None
    fix = (
        "Ask for more host memory (`--mem` in Slurm, `resources.limits.memory` in Kubernetes), "
        "or use less, as with fewer data loader workers."
    )
    summary = "The kernel's OOM killer ended it for lack of host memory, not GPU memory."
    return node_finding("oom_host", "warning", summary, [evidence], fix)


def _xid_finding(departure: Departure, xids: Sequence[XidDetail], findings: Sequence[Finding]) -> Finding | None:
    """An Xid is the cause if it names the process and the log shows no other cause, or if it broke the card."""
    has_symptom = bool(findings) and findings[0].kind in _CARD_SYMPTOM_KINDS
    for detail in sorted(xids, key=lambda detail: not xid(detail.code, detail.message).needs_repair):
        known, is_own = xid(detail.code, detail.message), detail.pid == departure.draft.victim.pid
        broke_card = known.blame == "card" and known.needs_repair
        if known.severity != "info" and ((is_own and not findings) or (broke_card and has_symptom)):
            summary = f"The driver reported Xid {known.code}, {known.meaning}."
            fix = known.action(departure.draft.gpu)
            return node_finding(known.kind, known.severity, summary, [_xid_line(detail)], fix, known.confidence)
    return None


def _xid_line(detail: XidDetail) -> str:
    whose = f" for pid {detail.pid}" if detail.pid else ""
    return f"The driver reported Xid {detail.code}{whose}: {xid(detail.code, detail.message).meaning}."
