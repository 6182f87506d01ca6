"""Samples the node until it has a lease on enough GPUs."""

import random
import time
from collections.abc import Callable, Mapping

from msgspec import Struct, structs

from gpuwatch.collect.leases import lease_folder
from gpuwatch.collect.sampler import Sampler
from gpuwatch.config.settings import Settings
from gpuwatch.errors import UserError
from gpuwatch.launch.grants import GpuRestriction, Leasable, limits_of, scheduler_of, slurm_gpus_variable
from gpuwatch.launch.leasing import LEASE_VARIABLE, LeaseFolder, OwnLease
from gpuwatch.launch.selection import GpuRequest, select_slots
from gpuwatch.model.check import AgentKnowledge
from gpuwatch.model.job import Job, Reservation
from gpuwatch.model.kinds import GPU_BLOCKING_KINDS
from gpuwatch.model.report import NodeReport
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.one_shot import OneShotCheck

_POLL_SECONDS = 1.0
# NVML averages utilization over up to a second, so a card that was just vacated gets this long to read as empty.
_SETTLING_SECONDS = 2
# When two launchers claim one GPU at once, both let go, and each waits a random time of up to this before it retries.
_MAX_BACK_OFF_SECONDS = 0.05

AskAgent = Callable[[], AgentKnowledge | None]  # None if this node has no agent


class NoneFree(Exception):
    """There are enough GPUs, but too few of them are free now."""


class Acquired(Struct, frozen=True):
    slots: list[Leasable]
    lease: OwnLease
    snapshot: Snapshot  # from just before the lease


def acquire(
    sampler: Sampler,
    settings: Settings,
    environ: Mapping[str, str],
    request: GpuRequest,
    ask_agent: AskAgent,
    on_wait: Callable[[str], None] | None,
) -> Acquired:
    """With an `on_wait`, it waits for as long as it takes, and calls that once with the reason."""
    leases = LeaseFolder(lease_folder(settings), environ.get(LEASE_VARIABLE))
    check = OneShotCheck(settings, GPU_BLOCKING_KINDS)
    is_waiting, settled_at = False, None
    while True:
        snapshot = sampler.sample()
        if snapshot.driver_problem or not snapshot.gpus:
            if not is_waiting:
                problem = snapshot.driver_problem.message if snapshot.driver_problem else "There are no GPUs here."
                raise UserError(f"{problem} `gpuwatch doctor` says more.")
        else:
            result = check.observe(snapshot)
            known = ask_agent() or AgentKnowledge()
            findings = [*known.faults, *result.findings]
            drain, maintenance = known.scheduler_drain or result.report.scheduler_drain, known.maintenance
            # A scheduler lets the jobs that it has placed finish on a node that is out of service.
            if scheduler_of(environ):
                drain = maintenance = None
            sampled = structs.replace(result.report, scheduler_drain=drain)
            limits = limits_of(snapshot.gpus, environ, settings.agent.node_name, settings)
            if leases.enclosing_uuids is not None:
                limits.append(GpuRestriction("outside the lease that this runs in", leases.enclosing_uuids))
            while True:
                report = _with_others_reservations(sampled, leases, environ)
                selection = select_slots(report, findings, request, limits, maintenance)
                if not selection.chosen:
                    break
                if lease := leases.claim([slot.uuid for slot in selection.chosen]):
                    return Acquired(selection.chosen, lease, snapshot)
                time.sleep(random.uniform(0, _MAX_BACK_OFF_SECONDS))
            if on_wait is None:
                settled_at = settled_at or time.monotonic() + _SETTLING_SECONDS
                if not selection.may_be_settling() or time.monotonic() >= settled_at:
                    raise NoneFree(f"cannot get {request} now ({selection.explain()}); --wait waits for that")
            elif not is_waiting:
                on_wait(f"waiting for {request} ({selection.explain()})")
                is_waiting = True
        time.sleep(_POLL_SECONDS * random.uniform(0.5, 1.5))


def _with_others_reservations(report: NodeReport, leases: LeaseFolder, environ: Mapping[str, str]) -> NodeReport:
    """Leaves out the reservations that this launcher runs inside, and rereads the leases, which change quickly."""
    others = [
        Reservation(job=Job(kind="lease", id=str(held.record.pid)), user=held.user, gpu_uuids=held.record.uuids)
        for held in leases.others()
    ]
    # Inside a scheduler's job, the limits already keep this launcher off the GPUs of other jobs.
    if not slurm_gpus_variable(environ) and "KUBERNETES_SERVICE_HOST" not in environ:
        own_job = environ.get("SLURM_JOB_ID")
        others += [held for held in report.reservations if held.job.kind != "lease" and held.job.id != own_job]
    return structs.replace(report, reservations=tuple(others))
