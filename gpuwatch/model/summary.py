"""A summary of each node and GPU, as the API, the dashboard and `gpuwatch status` show it."""

from collections.abc import Sequence

from msgspec import Struct, structs

from gpuwatch.model.availability import GpuState, why_not_free
from gpuwatch.model.finding import SEVERITY_RANK, Finding, Severity
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.kinds import traits_of
from gpuwatch.model.maintenance import Maintenance, SchedulerDrain
from gpuwatch.model.report import NodeReport, ProcessReport
from gpuwatch.model.running import RunningJob, stale_jobs
from gpuwatch.model.verdict import NOT_REPORTING, Verdict, gpu_verdict, node_verdict
from gpuwatch.text import listed


class Tenant(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One process's share of a GPU."""

    pid: int
    name: str
    user: str | None
    job_id: str | None
    job_name: str | None
    memory_used: int | None
    misplaced: bool = False  # a stray context, or use without a grant
    system: bool = False


class FreeInstance(Struct, frozen=True, kw_only=True):
    """A MIG instance that is free."""

    uuid: str
    profile: str | None
    memory_free: int | None


class GpuSummary(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    index: int
    uuid: str
    name: str | None
    state: GpuState
    memory_total: int | None  # the host's, on a card with unified memory
    memory_used: int | None
    memory_free: int | None
    utilization: float | None
    power_watts: float | None = None
    temperature_celsius: float | None = None
    severity: Severity | None = None  # of its worst alert, leaving out `low_headroom`
    users: tuple[str, ...] = ()
    tenants: tuple[Tenant, ...] = ()  # largest first
    free_instances: tuple[FreeInstance, ...] = ()
    not_free_reason: str | None = None  # left out for a card that is simply in use by `users`
    only_for: str | None = None  # if the site's policy keeps it for some people. It is then free only to them
    headroom_bytes: int | None = None  # the least of its jobs', while one has `low_headroom`
    verdict: Verdict | None = None  # left out while the node is down, and for a healthy card in a compact overview
    last_users: tuple[str, ...] = ()  # while its node is not reporting: its `users` in the last report


class NodeSummary(Struct, frozen=True, kw_only=True):
    name: str
    up: bool
    last_seen: float | None
    version: str | None = None  # of its agent
    driver_version: str | None = None
    cuda_version: str | None = None
    problem: str | None = None  # what is wrong with its driver
    clock_skew_seconds: float | None = None  # on a hub: how far its clock is ahead
    severity: Severity | None = None
    alert_kinds: tuple[str, ...] = ()
    gpus: tuple[GpuSummary, ...] = ()
    verdict: Verdict = NOT_REPORTING
    maintenance: Maintenance | None = None  # the one in force, or else the next that is planned
    scheduler_drain: SchedulerDrain | None = None
    # While it is not reporting: the jobs in its last report. A compact overview leaves them out.
    last_jobs: tuple[RunningJob, ...] = ()


def worst_severity(findings: Sequence[Finding]) -> Severity | None:
    if not findings:  # the usual case, which a hub meets for each GPU of each push
        return None
    problems = (finding for finding in findings if finding.is_problem)
    worst = max(problems, key=lambda finding: SEVERITY_RANK[finding.severity], default=None)
    return worst.severity if worst else None


def summarize(report: NodeReport, findings: Sequence[Finding], maintenance: Maintenance | None = None) -> NodeSummary:
    processes = {process.pid: process for process in report.processes}
    return NodeSummary(
        name=report.node,
        up=True,
        last_seen=report.time,
        version=report.version,
        driver_version=report.driver_version,
        cuda_version=report.cuda_version,
        problem=report.driver_problem.message if report.driver_problem else None,
        severity=worst_severity(findings),
        alert_kinds=tuple(sorted({finding.kind for finding in findings})),
        gpus=tuple(
            _summarize_gpu(gpu, report, processes, [f for f in findings if gpu.uuid in f.gpu_uuids], maintenance)
            for gpu in report.gpus
        ),
        verdict=node_verdict(report, findings),
        maintenance=maintenance,
        scheduler_drain=report.scheduler_drain,
    )


def without_readings(node: NodeSummary, last_report: NodeReport | None) -> NodeSummary:
    """A node that is not reporting keeps its cards' names and sizes, and who was on them. All else is unknown."""
    gpus = tuple(
        GpuSummary(
            index=gpu.index,
            uuid=gpu.uuid,
            name=gpu.name,
            state="unknown",
            memory_total=gpu.memory_total,
            memory_used=None,
            memory_free=None,
            utilization=None,
            last_users=gpu.users or gpu.last_users,
        )
        for gpu in node.gpus
    )
    last_jobs = tuple(stale_jobs(last_report, node.last_seen)) if last_report else node.last_jobs
    return structs.replace(node, gpus=gpus, last_jobs=last_jobs)


def last_used_by(gpus: Sequence[GpuSummary]) -> str:
    """Words for who was on these GPUs when their node stopped reporting. Empty if nobody was, or if it reports."""
    users = sorted({user for gpu in gpus for user in gpu.last_users})
    return f"last used by {listed(users, limit=4)}" if users else ""


def _summarize_gpu(
    gpu: Gpu,
    report: NodeReport,
    processes: dict[int, ProcessReport],
    findings: list[Finding],
    maintenance: Maintenance | None,
) -> GpuSummary:
    misplaced = {pid for finding in findings if traits_of(finding.kind).misplaced_label for pid in finding.pids}
    tenants = [_tenant(a.pid, a.memory_used, processes.get(a.pid), a.pid in misplaced) for a in gpu.allocations or ()]
    users = sorted({tenant.user for tenant in tenants if tenant.user and not tenant.system})
    state, reason = why_not_free(report, findings, gpu, None, maintenance) or ("free", None)
    total, used, free = gpu.memory_total, gpu.memory_used, gpu.memory_free
    if gpu.unified_memory and report.host_memory_total and report.host_memory_available is not None:
        total, free = report.host_memory_total, report.host_memory_available
        used = total - free
    free_instances = [
        FreeInstance(uuid=instance.uuid, profile=instance.profile, memory_free=instance.memory_free)
        for instance in gpu.mig_instances
        if not why_not_free(report, findings, gpu, instance, maintenance)
    ]
    return GpuSummary(
        index=gpu.index,
        uuid=gpu.uuid,
        name=gpu.name,
        state=state,
        memory_total=total,
        memory_used=used,
        memory_free=free,
        utilization=gpu.utilization,
        power_watts=gpu.power_watts,
        temperature_celsius=gpu.temperature_celsius,
        severity=worst_severity(findings),
        users=tuple(users),
        tenants=tuple(sorted(tenants, key=lambda tenant: -(tenant.memory_used or 0))),
        free_instances=tuple(free_instances),
        not_free_reason=None if state == "in_use" and users else reason,
        only_for=report.only_for.get(gpu.uuid),
        headroom_bytes=min((f.headroom_bytes for f in findings if f.headroom_bytes is not None), default=None),
        verdict=gpu_verdict(report, findings, gpu),
    )


def _tenant(pid: int, memory_used: int | None, process: ProcessReport | None, misplaced: bool) -> Tenant:
    return Tenant(
        pid=pid,
        name=process.name if process else f"pid {pid}",
        user=process.user if process else None,
        job_id=process.job.id if process else None,
        job_name=process.job.name if process else None,
        memory_used=memory_used,
        misplaced=misplaced,
        system=bool(process and process.system),
    )
