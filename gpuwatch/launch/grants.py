"""The GPUs that this launcher may choose from: those that every grant around it allows."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from gpuwatch.collect.accounts import look_up
from gpuwatch.config.settings import Settings
from gpuwatch.errors import UserError
from gpuwatch.model.gpu import Gpu, MigInstance
from gpuwatch.model.job import Job
from gpuwatch.model.process import Process
from gpuwatch.ownership.cgroups import Cgroup
from gpuwatch.ownership.containers import VARIABLE as INJECTED
from gpuwatch.ownership.devices import find_gpu
from gpuwatch.ownership.environment import VARIABLE as VISIBLE
from gpuwatch.ownership.gpu_processes import GpuProcess
from gpuwatch.ownership.gres import read_positions
from gpuwatch.ownership.policy import Policy
from gpuwatch.ownership.visible_devices import cuda_orders, read_in_order
from gpuwatch.text import shortened


class Leasable(Struct, frozen=True):
    """What can be leased: a whole GPU, or one MIG instance of it."""

    gpu: Gpu
    instance: MigInstance | None = None

    @property
    def uuid(self) -> str:
        return (self.instance or self.gpu).uuid

    @property
    def label(self) -> str:
        return f"GPU {self.gpu.index}" + (f" MIG {self.instance.index}" if self.instance else "")


class GpuRestriction(Struct, frozen=True):
    reason: str  # why the others are out of bounds
    uuids: Collection[str]  # of GPUs, which stand for all their instances too, or of MIG instances

    def allows(self, slot: Leasable) -> bool:
        return slot.uuid in self.uuids or slot.gpu.uuid in self.uuids


def slots_of(gpus: Sequence[Gpu]) -> list[Leasable]:
    return [Leasable(gpu, instance) for gpu in gpus for instance in gpu.mig_instances or [None]]


def limits_of(gpus: Sequence[Gpu], environ: Mapping[str, str], node: str, settings: Settings) -> list[GpuRestriction]:
    """A device cgroup needs no limit here, since NVML shows only the GPUs that the cgroup allows."""
    return [
        *_from_visible_devices(gpus, environ),
        *_from_slurm(gpus, environ, settings),
        *_from_container(gpus, environ),
        *_from_policy(gpus, environ, node, settings),
    ]


def scheduler_of(environ: Mapping[str, str]) -> str | None:
    """The scheduler in whose job this launcher runs."""
    if "SLURM_JOB_ID" in environ:
        return "slurm"
    return "kubernetes" if "KUBERNETES_SERVICE_HOST" in environ else None


def slurm_gpus_variable(environ: Mapping[str, str]) -> str | None:
    # A step inherits SLURM_JOB_GPUS from the batch script, which may have run on another node.
    return next((name for name in ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS") if environ.get(name)), None)


def _from_visible_devices(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> Iterator[GpuRestriction]:
    value = environ.get(VISIBLE)
    if value is None:
        return
    source = f"{VISIBLE}={shortened(value, 90)}"
    if value.lstrip().startswith("MIG-"):  # one program gets only the first, but all were granted
        yield GpuRestriction(f"outside {source}", _named(value.split(","), gpus))
        return
    order = "PCI_BUS_ID" if slurm_gpus_variable(environ) else environ.get("CUDA_DEVICE_ORDER")  # as Slurm counts
    readings = [read_in_order(value, ordered) for ordered in cuda_orders(gpus, order)]
    if not readings[0].devices:
        raise UserError(f"{source} leaves no GPU, because {readings[0].problem}")
    choices = {frozenset(gpu.uuid for gpu in reading.gpus) for reading in readings}
    if len(choices) > 1:
        raise UserError(
            f"{source} could mean several cards, since CUDA sorts mixed models by speed;"
            " set CUDA_DEVICE_ORDER=PCI_BUS_ID to count as nvidia-smi does, or name them by UUID"
        )
    yield GpuRestriction(f"outside {source}", choices.pop())


def _from_slurm(gpus: Sequence[Gpu], environ: Mapping[str, str], settings: Settings) -> Iterator[GpuRestriction]:
    name = slurm_gpus_variable(environ)
    # Where Slurm confines nothing it gives both variables one value, and the limit from CUDA's variable is enough.
    if name is None or environ[name] == environ.get(VISIBLE):
        return
    value = environ[name]
    source = f"Slurm's {name}={shortened(value, 90)}"
    if value.startswith(("GPU-", "MIG-")):
        yield GpuRestriction(f"outside {source}", _named(value.split(","), gpus))
        return
    positions = read_positions(value)
    if not positions or len(gpus) <= len(positions) or any(gpu.mig_instances for gpu in gpus):
        return  # a cgroup has hidden the other GPUs and renumbered these, or the positions count MIG instances
    unlisted = [find_gpu(entry, gpus) for entry in settings.slurm.unlisted_gpus]
    counted = [gpu for gpu in gpus if gpu not in unlisted]
    if settings.slurm.gpu_order == "minor":
        counted.sort(key=lambda gpu: gpu.minor or 0)
    yield GpuRestriction(
        f"outside {source}", {gpu.uuid for position, gpu in enumerate(counted) if position in positions}
    )


def _from_container(gpus: Sequence[Gpu], environ: Mapping[str, str]) -> Iterator[GpuRestriction]:
    """Only a privileged container sees more GPUs than it was given."""
    value = environ.get(INJECTED, "")
    entries = [entry.strip() for entry in value.strip(",").split(",")]
    source = f"{INJECTED}={shortened(value, 90)}"
    if all(entry.startswith(("GPU-", "MIG-")) for entry in entries):
        yield GpuRestriction(f"outside {source}", _named(entries, gpus))
    elif len(gpus) > len(entries) and all(found := [find_gpu(entry, gpus) for entry in entries]):
        yield GpuRestriction(f"outside {source}", {gpu.uuid for gpu in found if gpu})


def _from_policy(
    gpus: Sequence[Gpu], environ: Mapping[str, str], node: str, settings: Settings
) -> Iterator[GpuRestriction]:
    """Excludes each GPU on which the site's policy would refuse this user."""
    policy, process = Policy(node, settings.policy, gpus), _this_process()
    job = Job(kind=scheduler_of(environ) or "lease", id="")
    if policy.ignores(process, job):
        return
    for gpu in gpus:
        refusal = policy.refusal(GpuProcess(process, Cgroup(), [gpu.uuid], {"compute"}), job)
        if refusal and gpu.uuid not in refusal.gpu_uuids:
            yield GpuRestriction(refusal.evidence, {other.uuid for other in gpus if other is not gpu})


def _named(entries: Sequence[str], gpus: Sequence[Gpu]) -> set[str]:
    devices = [device for entry in entries for device in read_in_order(entry, gpus).devices]
    return {device.mig_uuid or device.gpu.uuid for device in devices}


def _this_process() -> Process:
    account = look_up(os.getuid())
    name = account.name or str(os.getuid())
    return Process(pid=os.getpid(), uid=os.getuid(), user=name, groups=account.groups or (), env={})
