"""Which GPUs this node has, so that one that cannot be read still has a name."""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpuwatch.collect.nvml.protocol import Fields
from gpuwatch.files import replace_file
from gpuwatch.model.gpu import UNIDENTIFIED, Gpu

_IDENTITY = ("index", "uuid", "minor", "name", "pci_bus_id", "compute_capability", "serial", "part_number", "slot")


class _SavedInventory(msgspec.Struct):
    boot_id: str | None
    gpus: list[Gpu]


class Inventory:
    """With a `file`, names outlive a restart of the agent, though not a reboot, which may renumber the GPUs."""

    def __init__(self, file: Path | None, boot_id: str | None) -> None:
        self._file = file
        self._boot_id = boot_id
        self._seen: dict[str, Gpu] = {}  # by UUID, holding only what names a GPU
        self._unverified: dict[int, Gpu] = {}  # by index, from the file or the kernel module and not from NVML
        self._unsaved = False
        self.count = 0  # the number of GPUs that NVML reports
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            saved = msgspec.json.decode(file.read_bytes(), type=_SavedInventory) if file else None
            if saved and saved.boot_id == boot_id:
                self._unverified = {gpu.index: gpu for gpu in saved.gpus}

    def has_name(self, index: int) -> bool:
        return index in self._unverified or any(gpu.index == index for gpu in self._seen.values())

    def record(self, gpu: Gpu) -> None:
        known = self._seen.get(gpu.uuid)
        if known is None or known.index != gpu.index:
            self._seen.pop(gpu.uuid, None)  # the last in the dictionary is the latest holder of its index
            self._seen[gpu.uuid] = Gpu(**{name: getattr(gpu, name) for name in _IDENTITY})
            self._unsaved = True

    def record_from_kernel_module(self, gpus: list[Fields]) -> None:
        """The kernel module lists all of the host's GPUs, so its order is NVML's only if NVML sees them all."""
        for index, fields in enumerate(gpus if len(gpus) == self.count else ()):
            uuid = fields["uuid"] or f"{UNIDENTIFIED}{index}"
            self._unverified.setdefault(index, Gpu(**{**fields, "index": index, "uuid": uuid}))

    def assemble(
        self, read: Mapping[int, Gpu], faults: Mapping[int, str | None], denied: Collection[int]
    ) -> tuple[Gpu, ...]:
        """Every GPU: those read, those not (with their fault, if any), and those that NVML no longer lists."""
        gpus = dict(read)
        present = {gpu.uuid for gpu in read.values()}
        absent = [gpu for gpu in self._seen.values() if gpu.uuid not in present]
        names = {index: gpu for index, gpu in self._unverified.items() if gpu.uuid not in present}
        names |= {gpu.index: gpu for gpu in absent}
        for index in range(self.count):
            if index not in gpus and index not in denied and (index in names or index in faults):
                named = names.get(index) or Gpu(index=index, uuid=f"{UNIDENTIFIED}{index}")
                gpus[index] = replace(named, fault=faults.get(index))
                present.add(named.uuid)
        if len(self._seen) > self.count:  # with no fewer GPUs than before, an absent one was replaced, not lost
            for gpu in absent:
                if gpu.uuid not in present and gpu.index not in denied:
                    index = max(self.count, max(gpus) + 1) if gpu.index in gpus else gpu.index
                    gpus[index] = replace(gpu, index=index, fault="lost")
        self._save()
        return tuple(gpus[index] for index in sorted(gpus))

    def _save(self) -> None:
        if self._file and self._unsaved:
            self._unsaved = False
            gpus = self._unverified | {gpu.index: gpu for gpu in self._seen.values()}
            with contextlib.suppress(OSError):  # on a full disk, names last only as long as this process
                replace_file(self._file, msgspec.json.encode(_SavedInventory(self._boot_id, list(gpus.values()))))
