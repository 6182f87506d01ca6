"""Joins the Xids from NVML and from the kernel's log, so that an event that both report counts once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gpuwatch.collect.kmsg import KernelXid, pci_address
from gpuwatch.model.gpu import Gpu, XidDetail

_MAX_LAG_SAMPLES = 2  # one source may report an event this many samples after the other
_NVML, _KERNEL = 0, 1


@dataclass
class _EventCounts:
    counts: list[int]  # by source
    last_sample: int


class XidDeduplicator:
    def __init__(self) -> None:
        self._events: dict[tuple[str, int], _EventCounts] = {}
        self._sample = 0

    def attach(
        self, gpus: tuple[Gpu, ...], from_nvml: Sequence[tuple[str, int]], from_kernel: Sequence[KernelXid]
    ) -> tuple[Gpu, ...]:
        """Returns the GPUs with their new Xids. Call it once for each sample."""
        self._sample += 1
        if not from_nvml and not from_kernel:
            return gpus
        oldest = self._sample - _MAX_LAG_SAMPLES
        self._events = {key: event for key, event in self._events.items() if event.last_sample >= oldest}
        uuids = {pci_address(gpu.pci_bus_id): gpu.uuid for gpu in gpus}
        reports = [(_NVML, uuid, code) for uuid, code in from_nvml]
        details: dict[str, list[XidDetail]] = defaultdict(list)
        for address, detail in from_kernel:
            if address in uuids:
                reports.append((_KERNEL, uuids[address], detail.code))
                details[uuids[address]].append(detail)
        codes: dict[str, list[int]] = defaultdict(list)
        for source, uuid, code in reports:
            if self._is_new(source, uuid, code):
                codes[uuid].append(code)
        return tuple(replace(gpu, xids=tuple(codes[gpu.uuid]), xid_details=tuple(details[gpu.uuid])) for gpu in gpus)

    def _is_new(self, source: int, uuid: str, code: int) -> bool:
        """A report is a new event if its source has now reported this code more often than the other source has."""
        event = self._events.setdefault((uuid, code), _EventCounts([0, 0], self._sample))
        event.last_sample = self._sample
        event.counts[source] += 1
        return event.counts[source] > event.counts[1 - source]
