"""Checks the driver, the cards, what CUDA programs started here would see, and what gpuwatch may see."""

import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec import Struct, structs

from gpuwatch.collect.leases import lease_folder
from gpuwatch.collect.slurm import SlurmSource
from gpuwatch.collect.visibility import refuses_other_processes, with_environments_refused
from gpuwatch.config.settings import Settings
from gpuwatch.doctor.check import Check, CheckStatus
from gpuwatch.knowledge.blind_spots import blind_spots, driver_fix
from gpuwatch.model.finding import Finding
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.model.verdict import Health, health_of
from gpuwatch.ownership.devices import name_gpus
from gpuwatch.ownership.environment import VARIABLE as VISIBLE
from gpuwatch.ownership.visible_devices import VisibleDevices, read_visible_devices
from gpuwatch.text import counted, listed, shortened

_STATUS_BY_HEALTH: dict[Health, CheckStatus] = {"healthy": "info", "degraded": "warning", "drain": "failed"}


class CudaDevice(Struct, frozen=True):
    """A row of the table from CUDA's numbers to the physical GPUs."""

    cuda: int
    gpu: int  # as nvidia-smi counts
    uuid: str
    name: str | None
    pci_bus_id: str | None


def check_driver(snapshot: Snapshot, findings: list[Finding]) -> Iterator[Check]:
    if problem := snapshot.driver_problem:
        mismatch = next((finding for finding in findings if finding.kind == "driver_mismatch"), None)
        fix = mismatch.fix if mismatch else driver_fix(problem)
        on_bus = (f"The PCI bus has {counted(problem.pci_gpus, 'NVIDIA GPU')}.",) if problem.pci_gpus else ()
        yield Check("driver", "failed", problem.message, fix, on_bus)
    else:
        cuda = f", for CUDA up to {snapshot.cuda_version}" if snapshot.cuda_version else ""
        yield Check("driver", "ok", f"NVML answers; driver {snapshot.driver_version or 'of unknown version'}{cuda}")
    if snapshot.gpus:
        yield from _check_cards(snapshot.gpus, [finding for finding in findings if finding.kind != "driver_mismatch"])
        yield from check_compute_mode(snapshot.gpus)


def _check_cards(gpus: tuple[Gpu, ...], faults: list[Finding]) -> Iterator[Check]:
    for fault in faults:
        yield Check("gpus", _STATUS_BY_HEALTH[health_of(fault)], fault.summary, fault.fix)
    empty = [gpu for gpu in gpus if gpu.mig_enabled and not gpu.mig_instances]
    for gpu in empty:
        fix = f"Make instances with `nvidia-smi mig -cgi PROFILE -C`, or run `sudo nvidia-smi -i {gpu.index} -mig 0`."
        yield Check("gpus", "failed", f"GPU {gpu.index} has MIG on and no instance, so CUDA cannot use it", fix)
    if not faults and not empty:
        models = Counter(gpu.name or "unnamed GPU" for gpu in gpus)
        yield Check("gpus", "ok", listed(f"{count} x {model}" for model, count in models.items()))


def check_compute_mode(gpus: tuple[Gpu, ...]) -> Iterator[Check]:
    modes: dict[str | None, list[Gpu]] = {}
    for gpu in gpus:
        modes.setdefault(gpu.compute_mode, []).append(gpu)
    for mode, alike in modes.items():
        where = "every GPU" if len(modes) == 1 else name_gpus([gpu.uuid for gpu in alike], gpus)
        fix = f"Allow any number with `sudo nvidia-smi -i {','.join(str(gpu.index) for gpu in alike)} -c DEFAULT`."
        if mode == "prohibited":
            yield Check("compute mode", "failed", f"prohibited on {where}: no process can use it", fix)
        elif mode == "exclusive_process":
            yield Check("compute mode", "warning", f"exclusive on {where}: a second process there will fail", fix)
        else:
            yield Check("compute mode", "ok" if mode else "info", f"{mode or 'unknown'} on {where}")


def read_numbering(gpus: tuple[Gpu, ...], environ: Mapping[str, str]) -> VisibleDevices:
    return read_visible_devices(environ.get(VISIBLE), gpus, environ.get("CUDA_DEVICE_ORDER"))


def numbering_table(visible: VisibleDevices) -> list[CudaDevice]:
    return [
        CudaDevice(number, one.gpu.index, one.mig_uuid or one.gpu.uuid, one.gpu.name, one.gpu.pci_bus_id)
        for number, one in enumerate(visible.devices)
    ]


def check_numbering(visible: VisibleDevices, gpus: tuple[Gpu, ...], environ: Mapping[str, str]) -> Iterator[Check]:
    value, order = environ.get(VISIBLE), environ.get("CUDA_DEVICE_ORDER")
    setting = f"{VISIBLE} is not set" if value is None else f"{VISIBLE}={shortened(value, 100)}"
    table = tuple(
        f"cuda:{row.cuda} -> GPU {row.gpu}  {row.name or '-'}  {row.pci_bus_id or '-'}  {row.uuid}"
        for row in numbering_table(visible)
    )
    summary = f"{setting}: programs see {len(table)} of {counted(len(gpus), 'GPU')}"
    if visible.problem:
        example = ",".join(str(gpu.index) for gpu in gpus[:2])
        fix = f"List only GPUs that are here, each once, as in `export {VISIBLE}={example}`, or `unset {VISIBLE}`."
        if value == "NoDevFiles":
            fix = "Ask Slurm for a GPU, as with `--gpus=1`."
        yield Check("visible devices", "failed", f"{summary}, because {visible.problem}", fix, table)
    else:
        yield Check("visible devices", "ok", summary + ("" if value is None else ", numbered from 0"), None, table)
    by_bus = "Count as nvidia-smi does with `export CUDA_DEVICE_ORDER=PCI_BUS_ID`."
    if order not in (None, "PCI_BUS_ID", "FASTEST_FIRST"):
        yield Check("device order", "failed", f"CUDA does not know CUDA_DEVICE_ORDER={shortened(order, 60)}", by_bus)
    elif not visible.certain:
        summary = "CUDA sorts these mixed models by a speed that it does not publish, so the table is a guess"
        yield Check("device order", "warning", summary, by_bus)


def check_access(snapshot: Snapshot, settings: Settings) -> Iterator[Check]:
    """None of these stops a GPU program, so they are warnings for whoever runs an agent this way."""
    slurm = SlurmSource(settings.slurm)
    slurm.read(())  # a single sample does not wait for the schedulers
    hidden_by = structs.replace(snapshot.hidden_by, slurm_private_data=slurm.hidden_from)
    if refuses_other_processes():
        hidden_by = with_environments_refused(hidden_by)
    found = [Check("access", "warning", spot.summary, spot.fix) for spot in blind_spots(hidden_by).values()]
    yield from found or [Check("access", "ok", "gpuwatch can see every process, and its variables and libraries")]


def check_leases(snapshot: Snapshot, settings: Settings) -> Check:
    folder = lease_folder(settings)
    fix = f"Run `sudo install -d -m 1777 {folder}`, or set `leases.dir` to a folder that is open to all."
    if not os.path.lexists(folder) and os.access(folder.parent, os.W_OK | os.X_OK):
        return Check("leases", "ok", f"`gpuwatch run` will make {folder}")
    if not os.access(f"{folder}/.", os.R_OK | os.W_OK | os.X_OK):
        return Check("leases", "failed", f"`gpuwatch run` cannot keep its leases in {folder}", fix)
    mode = folder.stat().st_mode
    if mode & stat.S_IRWXO != stat.S_IRWXO or not mode & stat.S_ISVTX:
        summary = f"{folder} has mode {stat.S_IMODE(mode):o}, which users cannot safely share"
        return Check("leases", "warning", summary, fix)
    return Check("leases", "ok", f"{len(snapshot.leases)} held, in {folder}")
