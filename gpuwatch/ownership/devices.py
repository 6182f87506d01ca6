"""Turns the names that schedulers and settings give to GPUs into UUIDs."""

import re
from collections.abc import Collection, Iterable, Sequence

from gpuwatch.model.gpu import Gpu
from gpuwatch.ownership.visible_devices import read_in_order
from gpuwatch.text import named

_INDEX = re.compile(r"([0-9]{1,4})(?::[0-9]+)?")  # 1:0 is a MIG instance of GPU 1
_DEVICE_FILE = re.compile(r"(?:/dev/)?nvidia([0-9]{1,4})(?:/.*)?")
_REPLICA = re.compile(r"::[0-9]+$")

Uuids = tuple[str, ...]


def has_numbering_shifted(gpus: Sequence[Gpu]) -> bool:
    """Whether a GPU is missing or out of PCI order after a fault, so that a number may name another GPU."""
    indices = sorted(gpu.index for gpu in gpus)
    buses = [gpu.pci_bus_id for gpu in sorted(gpus, key=lambda gpu: gpu.index) if gpu.pci_bus_id]
    has_gap = indices != list(range(len(gpus)))
    return has_gap or (any(gpu.fault for gpu in gpus) and buses != sorted(buses))


def find_gpu(name: int | str, gpus: Sequence[Gpu]) -> Gpu | None:
    """Finds a GPU by NVML index, UUID or its prefix, device file, or the name of a MIG instance or replica of it."""
    text = _REPLICA.sub("", str(name).strip().rpartition("=")[2])  # CDI writes nvidia.com/gpu=0
    if index := _INDEX.fullmatch(text):
        return next((gpu for gpu in gpus if gpu.index == int(index[1])), None)
    if file := _DEVICE_FILE.fullmatch(text):
        return next((gpu for gpu in gpus if gpu.minor == int(file[1])), None)
    named = read_in_order(text, gpus).gpus if text.startswith(("GPU-", "MIG-")) else ()
    return named[0] if named else None


def find_uuids(names: Iterable[int | str], gpus: Sequence[Gpu]) -> Uuids | None:
    """Returns None if any name is unknown, since a partial grant would make the other GPUs look unassigned."""
    found = [find_gpu(name, gpus) for name in names]
    return tuple(dict.fromkeys(gpu.uuid for gpu in found if gpu)) if all(found) else None


def is_part_of_gpu(name: str) -> bool:
    return name.startswith("MIG-") or ":" in name or "/gi" in name or "/vgpu" in name


def best_fit(candidates: Iterable[Uuids], in_use: Collection[str]) -> Uuids | None:
    """Of several interpretations of a grant, returns the first that covers the most GPUs in use."""
    return max(candidates, key=lambda uuids: sum(uuid in in_use for uuid in uuids), default=None)


def name_gpus(uuids: Collection[str], gpus: Sequence[Gpu]) -> str:
    """no GPU, GPU 2, GPUs 2 and 3."""
    indices = sorted(gpu.index for gpu in gpus if gpu.uuid in uuids)
    return named("GPU", indices, limit=16) if indices else "no GPU"
