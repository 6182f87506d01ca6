"""What a process's own variables, flags and rank say about which GPUs it means to use."""

from collections.abc import Sequence

from msgspec import Struct

from gpuwatch.model.gpu import Gpu
from gpuwatch.model.job import Grant
from gpuwatch.ownership.devices import Uuids, best_fit, find_uuids, name_gpus
from gpuwatch.ownership.gpu_processes import GpuProcess
from gpuwatch.ownership.hints import device_flag
from gpuwatch.ownership.launchers import local_rank, worker_title
from gpuwatch.ownership.log_once import warn_once
from gpuwatch.ownership.visible_devices import cuda_orders, read_in_order
from gpuwatch.text import shortened

VARIABLE = "CUDA_VISIBLE_DEVICES"
_MEANS_NO_GPU = ("", "-1", "NoDevFiles")


class Intent(Struct, frozen=True):
    visible: Uuids = ()  # empty if unknown
    flagged: Uuids = ()
    grant: Grant | None = None


def read_intent(gpu_process: GpuProcess, gpus: Sequence[Gpu], exposed_sets: Sequence[Sequence[Gpu]]) -> Intent:
    """`exposed_sets` are the sets of GPUs that its container or cgroup may expose, and empty if that is unknown."""
    value = gpu_process.env.get(VARIABLE)
    # Ray sets the variable after the start, where /proc cannot see it.
    visible = (
        None if worker_title(gpu_process.process.command) == "ray" else _visible(gpu_process, value, gpus, exposed_sets)
    )
    if visible is None:
        return Intent()
    flagged = _flagged(gpu_process, visible, gpus)
    if value is None:
        return Intent(visible, flagged, _hint(gpu_process, visible, flagged, gpus))
    evidence = f"It was started with {VARIABLE}={shortened(value, 100)}, which means {name_gpus(visible, gpus)}"
    return Intent(visible, flagged, Grant(source="environment", gpu_uuids=visible, evidence=evidence))


def _visible(
    gpu_process: GpuProcess, value: str | None, gpus: Sequence[Gpu], exposed_sets: Sequence[Sequence[Gpu]]
) -> Uuids | None:
    if value is not None and value.strip() in _MEANS_NO_GPU:
        return ()
    if value and value.lstrip().startswith("MIG-"):  # newer drivers honour more than the first
        return find_uuids(value.strip(", ").split(","), gpus)
    if value and value.lstrip().startswith("GPU-"):
        exposed_sets = [gpus]
    elif (
        "mps" in gpu_process.kinds
        or "CUDA_MPS_PIPE_DIRECTORY" in gpu_process.env
        or any(gpu.mig_instances for gpu in gpus)
    ):
        return None  # numbers then index the MPS daemon's or MIG's devices, whose order is unknown
    # CUDA skips a card that has fallen off the bus, but only in processes that started after the fall.
    working = ([gpu for gpu in exposed if not gpu.fault] for exposed in exposed_sets)
    choices = [*exposed_sets, *working] if any(gpu.fault for gpu in gpus) else exposed_sets
    order = gpu_process.env.get("CUDA_DEVICE_ORDER")
    candidates = [read_in_order(value, ordered) for exposed in choices for ordered in cuda_orders(exposed, order)]
    usable = [tuple(gpu.uuid for gpu in candidate.gpus) for candidate in candidates if candidate.devices]
    if candidates and not usable and value is not None:
        warn_once(f"{VARIABLE}={value} says nothing about a process's GPUs, because {candidates[0].problem}")
    return best_fit(usable, gpu_process.gpu_uuids)


def _flagged(gpu_process: GpuProcess, visible: Uuids, gpus: Sequence[Gpu]) -> Uuids:
    flag = device_flag(gpu_process.process.command)
    if flag is None:
        return ()
    # Many programs copy their flag into CUDA_VISIBLE_DEVICES, and then its numbers index all the node's GPUs.
    numberings = [visible, tuple(gpu.uuid for gpu in gpus)]
    candidates = [tuple(uuids[n] for n in flag.ordinals) for uuids in numberings if max(flag.ordinals) < len(uuids)]
    flagged = best_fit(candidates, gpu_process.gpu_uuids) or ()
    return flagged if set(flagged) & set(gpu_process.gpu_uuids) else ()


def _hint(gpu_process: GpuProcess, visible: Uuids, flagged: Uuids, gpus: Sequence[Gpu]) -> Grant | None:
    """A flag or rank selects a GPU only by convention, so it counts only if the process is really on that GPU."""
    if flagged and (flag := device_flag(gpu_process.process.command)):
        evidence = f"Its command says {flag.text}, which means {name_gpus(flagged, gpus)}"
        return Grant(source="hint", gpu_uuids=flagged, evidence=evidence)
    rank = local_rank(gpu_process.process, "SLURM_LOCALID")
    if rank is not None and rank < len(visible) and visible[rank] in gpu_process.gpu_uuids:
        evidence = f"It is local rank {rank}, which by convention uses {name_gpus([visible[rank]], gpus)}"
        return Grant(source="hint", gpu_uuids=(visible[rank],), evidence=evidence)
    return None
