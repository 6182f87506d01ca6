"""Reads CUDA_VISIBLE_DEVICES as CUDA reads it, and numbers GPUs as CUDA numbers them."""

import re
from collections.abc import Sequence
from itertools import permutations

from msgspec import Struct

from gpuwatch.model.gpu import Gpu
from gpuwatch.text import counted, shortened

# CUDA takes an entry's leading digits, as strtol does: `0abc`, `0.5` and `+0` all mean 0.
_LEADING_NUMBER = re.compile(r"([+-]?)0*([0-9]{1,18})")
_OLD_MIG_NAME = re.compile(r"MIG-(GPU-[^/]+)/([0-9]{1,9})/([0-9]{1,9})")
_MAX_MODELS_PERMUTED = 4  # 24 orders


class VisibleDevice(Struct, frozen=True):
    """One device as a CUDA program sees it: a whole GPU, or one MIG instance of it."""

    gpu: Gpu
    mig_uuid: str | None = None


class VisibleDevices(Struct, frozen=True):
    devices: tuple[VisibleDevice, ...]  # `devices[n]` is what the program calls cuda:n
    # Why CUDA stopped before the end of the value, or took nothing from it. The text follows the word "because".
    problem: str | None = None
    invalid: bool = False  # CUDA fails with "invalid device ordinal" (101), and not with "no device" (100)
    # False when the value counts GPUs on a node with mixed models, so that `devices` rests on a guess at their speed.
    certain: bool = True

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(device.gpu for device in self.devices)


def cuda_orders(gpus: Sequence[Gpu], device_order: str | None = None) -> list[list[Gpu]]:
    """Every order in which CUDA may number `gpus`, likeliest first. `device_order` is CUDA_DEVICE_ORDER.

    NVML's indices follow the PCI bus, and so do CUDA's among cards of one model. Between models CUDA puts first the
    one that it thinks fastest, by a rule that is not published.
    """
    by_bus = sorted(gpus, key=lambda gpu: gpu.index)
    models: dict[str | None, list[Gpu]] = {}
    for gpu in by_bus:
        models.setdefault(gpu.name, []).append(gpu)
    if device_order == "PCI_BUS_ID" or len(models) < 2:
        return [by_bus]
    ranked = sorted(models.values(), key=lambda cards: _likely_speed(cards[0]), reverse=True)
    rankings = permutations(ranked) if len(ranked) <= _MAX_MODELS_PERMUTED else [tuple(ranked)]
    return [*([gpu for cards in ranking for gpu in cards] for ranking in rankings), by_bus]


def _likely_speed(gpu: Gpu) -> tuple[int, list[int]]:
    generation = [int(part) for part in re.findall(r"[0-9]{1,4}", gpu.compute_capability or "")]
    return gpu.memory_total or 0, generation


def read_visible_devices(value: str | None, gpus: Sequence[Gpu], device_order: str | None = None) -> VisibleDevices:
    """What a program sees. `value` is None when unset; `gpus` are those that its container or cgroup exposes."""
    likeliest, *others = (read_in_order(value, order) for order in cuda_orders(gpus, device_order))
    certain = all(other.devices == likeliest.devices for other in others)
    return VisibleDevices(likeliest.devices, likeliest.problem, likeliest.invalid, certain)


def read_in_order(value: str | None, ordered: Sequence[Gpu]) -> VisibleDevices:
    """Like `read_visible_devices`, for GPUs that are in CUDA's order already."""
    if value is None:
        return VisibleDevices(tuple(map(VisibleDevice, ordered)))
    if not value.strip():
        return VisibleDevices((), "the value is empty, which hides every GPU")
    entries = [entry.strip() for entry in value.rstrip().removesuffix(",").split(",")]
    devices: list[VisibleDevice] = []
    for entry in entries:
        found = _find(entry, ordered)
        if devices and isinstance(found, VisibleDevice):
            if devices[0].mig_uuid:
                found = "CUDA uses only the first MIG instance that is listed"
            elif _form(entry) != _form(entries[0]):
                found = f"{_quoted(entry)} mixes numbers with UUIDs"
        if isinstance(found, str):
            return VisibleDevices(tuple(devices), found)
        if found in devices:
            return VisibleDevices((), f"GPU {found.gpu.index} is listed twice", invalid=True)
        devices.append(found)
    return VisibleDevices(tuple(devices))


def _form(entry: str) -> str:
    return entry[:4] if entry.startswith(("GPU-", "MIG-")) else "number"


def _quoted(entry: str) -> str:
    return repr(shortened(entry, 60))


def _find(entry: str, ordered: Sequence[Gpu]) -> VisibleDevice | str:
    """The device that one entry names, or why it names none."""
    if _form(entry) != "number":
        matches = _named(entry, ordered) if entry[4:] else []
        if len(matches) == 1:
            return matches[0]
        return f"{_quoted(entry)} matches {'several devices' if matches else 'no device'}"
    number = _LEADING_NUMBER.match(entry)
    if not number:
        return _why_not_a_device(entry)
    position = int(number[1] + number[2])
    if position < 0:
        return f"{_quoted(entry)} is negative, which hides every GPU from there on"
    if position >= len(ordered):
        return f"there is no GPU {position}: CUDA finds {counted(len(ordered), 'GPU')} here, numbered from 0"
    return VisibleDevice(ordered[position])


def _named(entry: str, gpus: Sequence[Gpu]) -> list[VisibleDevice]:
    if entry.startswith("GPU-"):
        return [VisibleDevice(gpu) for gpu in gpus if gpu.uuid.lower().startswith(entry.lower())]
    if old := _OLD_MIG_NAME.fullmatch(entry):
        return [
            VisibleDevice(parent.gpu, instance.uuid)
            for parent in _named(old[1], gpus)
            for instance in parent.gpu.mig_instances
            if (instance.gpu_instance_id, instance.compute_instance_id) == (int(old[2]), int(old[3]))
        ]
    return [
        VisibleDevice(gpu, instance.uuid)
        for gpu in gpus
        for instance in gpu.mig_instances
        if instance.uuid.lower().startswith(entry.lower())
    ]


def _why_not_a_device(entry: str) -> str:
    if not entry:
        return "an entry is empty"
    if entry[0] in "\"'[(":
        return f"{_quoted(entry)} has quotes or brackets in the value itself"
    if entry in ("all", "none", "void"):
        return f"{_quoted(entry)} is a value for NVIDIA_VISIBLE_DEVICES, which CUDA does not understand"
    if entry == "NoDevFiles":
        return "'NoDevFiles' is what Slurm sets for a job that asked for no GPU"
    return f"{_quoted(entry)} is neither a number nor a UUID that starts with GPU- or MIG-"
