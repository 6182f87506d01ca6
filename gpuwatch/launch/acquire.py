"""Looks at the node until it has a lease on enough GPUs."""

import random
import re
import time
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from gpuwatch.collect.leases import lease_folder
from gpuwatch.collect.sampler import Sampler
from gpuwatch.config.settings import Settings
from gpuwatch.detect.clock import SteadyClock
from gpuwatch.detect.health.hardware_fault import HardwareFault
from gpuwatch.errors import UserError
from gpuwatch.launch.choice import Need, survey
from gpuwatch.launch.grants import Limit, Slot, limits_of, slurm_gpus_variable
from gpuwatch.launch.leasing import LEASE_VARIABLE, Claim, LeaseBook
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.finding import Finding
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.resolve import Ownership

_POLL_SECONDS = 1.0
_SETTLING_SECONDS = 2  # NVML averages utilization over up to a second
_BACK_OFF_SECONDS = 0.05  # after two launchers reached for one GPU and both let go

# The alerts of the agent on this node, if there is one. Only it knows of the Xids that came before we looked.
AskAgent = Callable[[], Iterable[Finding]]


class NoneFree(Exception):
    """There are enough GPUs, but not now."""


class Acquired(Struct, frozen=True):
    slots: list[Slot]
    claim: Claim
    snapshot: Snapshot  # from just before the lease


def acquire(
    sampler: Sampler,
    settings: Settings,
    environ: Mapping[str, str],
    need: Need,
    ask_agent: AskAgent,
    on_wait: Callable[[str], None] | None,
) -> Acquired:
    """Waits for as long as it takes if there is an `on_wait`, which is told why once."""
    book = LeaseBook(lease_folder(settings), environ.get(LEASE_VARIABLE))
    ownership, clock, health = Ownership(settings.agent.node_name, settings), SteadyClock(), HardwareFault(settings)
    is_waiting, settled_at = False, None
    while True:
        snapshot = sampler.sample()
        if snapshot.driver_problem or not snapshot.gpus:
            if not is_waiting:
                problem = snapshot.driver_problem.message if snapshot.driver_problem else "There are no GPUs here."
                raise UserError(f"{problem} `gpuwatch doctor` says more.")
        else:
            attributed = ownership.attributed(snapshot, clock.advance(snapshot))
            limits = limits_of(snapshot.gpus, environ, settings.agent.node_name, settings)
            if book.enclosing_uuids is not None:
                limits.append(Limit("outside the lease that this runs in", book.enclosing_uuids))
            evident = [condition.finding for condition in health.observe(attributed).conditions]
            unfit = _held_for_others(attributed, environ) | _faults([*ask_agent(), *evident])
            while (found := survey(attributed, need, limits, book.others(), unfit)).chosen:
                if claim := book.claim([slot.uuid for slot in found.chosen]):
                    return Acquired(found.chosen, claim, snapshot)
                time.sleep(random.uniform(0, _BACK_OFF_SECONDS))
            if on_wait is None:
                settled_at = settled_at or time.monotonic() + _SETTLING_SECONDS
                if not found.may_be_settling() or time.monotonic() >= settled_at:
                    raise NoneFree(f"cannot get {need} now ({found.explain()}); --wait waits for that")
            elif not is_waiting:
                on_wait(f"waiting for {need} ({found.explain()})")
                is_waiting = True
        time.sleep(_POLL_SECONDS * random.uniform(0.5, 1.5))


def _faults(findings: Iterable[Finding]) -> dict[str, str]:
    return {
        uuid: re.sub(r"^GPU \d+", "it", finding.summary).rstrip(".")
        for finding in findings
        if finding.kind == "hardware_fault" and finding.severity != "info"
        for uuid in finding.gpu_uuids
    }


def _held_for_others(attributed: AttributedSnapshot, environ: Mapping[str, str]) -> dict[str, str]:
    """GPUs that a scheduler gave to a job that has not touched them yet."""
    if slurm_gpus_variable(environ) or "KUBERNETES_SERVICE_HOST" in environ:
        return {}  # the scheduler has already told ours from theirs
    return {
        uuid: f"held for {held.job.kind} job {held.job.id}"
        for held in attributed.reservations
        if held.job.kind != "lease" and held.job.id != environ.get("SLURM_JOB_ID")
        for uuid in held.gpu_uuids
    }
