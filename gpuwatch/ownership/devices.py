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
    """Whether a card is missing from the row, or has dropped out of its place, so that counting along it misleads."""
    indices = sorted(gpu.index for gpu in gpus)
    buses = [gpu.pci_bus_id for gpu in sorted(gpus, key=lambda gpu: gpu.index) if gpu.pci_bus_id]
    return indices != list(range(len(gpus))) or (any(gpu.fault for gpu in gpus) and buses != sorted(buses))


def find_gpu(name: int | str, gpus: Sequence[Gpu]) -> Gpu | None:
    """By NVML index, UUID or its prefix, device file, or the name of one of its MIG instances or replicas."""
    text = _REPLICA.sub("", str(name).strip().rpartition("=")[2])  # CDI writes nvidia.com/gpu=0
    if index := _INDEX.fullmatch(text):
        return next((gpu for gpu in gpus if gpu.index == int(index[1])), None)
    if file := _DEVICE_FILE.fullmatch(text):
        return next((gpu for gpu in gpus if gpu.minor == int(file[1])), None)
    named = read_in_order(text, gpus).gpus if text.startswith(("GPU-", "MIG-")) else ()
    return named[0] if named else None


def find_uuids(names: Iterable[int | str], gpus: Sequence[Gpu]) -> Uuids | None:
    """None if any name is unknown: a grant that is read in part would accuse its holder of the rest."""
    found = [find_gpu(name, gpus) for name in names]
    return tuple(dict.fromkeys(gpu.uuid for gpu in found if gpu)) if all(found) else None


def is_part_of_gpu(name: str) -> bool:
    return name.startswith("MIG-") or ":" in name or "/gi" in name or "/vgpu" in name


def best_fit(readings: Iterable[Uuids], in_use: Collection[str]) -> Uuids | None:
    """Of several possible readings of a grant, the first that explains the most of what is in use."""
    return max(readings, key=lambda uuids: sum(uuid in in_use for uuid in uuids), default=None)


def name_gpus(uuids: Collection[str], gpus: Sequence[Gpu]) -> str:
    """no GPU, GPU 2, GPUs 2 and 3."""
    indices = sorted(gpu.index for gpu in gpus if gpu.uuid in uuids)
    return named("GPU", indices, most=16) if indices else "no GPU"
