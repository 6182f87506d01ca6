"""The variables that keep a command to its GPUs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuwatch.launch.grants import Leasable
from gpuwatch.model.gpu import Gpu
from gpuwatch.ownership.environment import VARIABLE as VISIBLE

_DEFAULT_MPS_PIPES = "/tmp/nvidia-mps"


def confine_to(slots: Sequence[Leasable], gpus: Sequence[Gpu], environ: Mapping[str, str]) -> dict[str, str]:
    """Names the GPUs by number wherever that is unambiguous, since vLLM, DeepSpeed and others crash on a UUID."""
    # A client of MPS counts among the GPUs that its daemon was given.
    mps_pipe = Path(environ.get("CUDA_MPS_PIPE_DIRECTORY", _DEFAULT_MPS_PIPES), "control")
    if _cuda_numbers_match_nvml(gpus) and not os.access(mps_pipe, os.F_OK):
        return {VISIBLE: ",".join(str(slot.gpu.index) for slot in slots), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return {VISIBLE: ",".join(slot.uuid for slot in slots)}


def _cuda_numbers_match_nvml(gpus: Sequence[Gpu]) -> bool:
    """CUDA skips a GPU that is broken, closed to this user or partitioned, and the later ones move up."""
    addresses = [gpu.pci_bus_id for gpu in gpus if gpu.pci_bus_id and not gpu.fault and not gpu.mig_enabled]
    in_order = [gpu.index for gpu in gpus] == list(range(len(gpus))) and addresses == sorted(addresses)
    return in_order and len(addresses) == len(gpus) and all(gpu.allocations is not None for gpu in gpus)
