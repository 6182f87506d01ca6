"""Turns readings that cannot be true into unknowns, before anything judges or stores them.

A snapshot with nothing wrong comes back as the same object. NaN fails every comparison, so the ranges catch it too.
"""

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any, TypeVar

from msgspec import Struct, structs

from gpuwatch.model.gpu import Allocation, Gpu, MigInstance
from gpuwatch.model.snapshot import Snapshot

_Item = TypeVar("_Item", bound=Struct)

# NVML marks a missing value with all bits set, so each bound lies below that of its type, and far above any real card.
_MAX_BYTES = 1 << 46
_MAX_COUNT = (1 << 32) - 2
_MAX_PID = 1 << 22  # Linux's own limit
_MAX_XID = 999  # NVML's code for an unknown one
_MAX_SECONDS = 1e11
_MEMORY_SLACK = 1.02  # used and free may overlap by the driver's reserve


class _Ranges:
    def __init__(self, ranges: dict[str, tuple[float, float]]) -> None:
        """Each key is the names, with spaces between, of the fields that share the range."""
        self._fields = [(name, *bounds) for names, bounds in ranges.items() for name in names.split()]
        self._read = attrgetter(*(name for name, _, _ in self._fields))

    def applied(self, item: _Item) -> _Item:
        absurd = [
            name
            for value, (name, least, most) in zip(self._read(item), self._fields, strict=True)
            if value is not None and not least <= value <= most
        ]
        return structs.replace(item, **dict.fromkeys(absurd)) if absurd else item


_MEMORY: dict[str, tuple[float, float]] = {
    "memory_total": (1, _MAX_BYTES),
    "memory_used memory_free": (0, _MAX_BYTES),
}
_MIG = _Ranges(_MEMORY)
_GPU = _Ranges(
    {
        **_MEMORY,
        "utilization memory_utilization encoder_utilization decoder_utilization": (0, 100),
        # GPM's figures are ratios of counters, and overshoot a little.
        "graphics_activity sm_activity sm_occupancy tensor_activity dram_activity": (0, 101),
        "pcie_tx_bytes_per_second pcie_rx_bytes_per_second": (0, 1e13),
        "nvlink_tx_bytes_per_second nvlink_rx_bytes_per_second": (0, 1e14),
        "power_watts": (0, 10_000),
        "power_limit_watts": (1, 10_000),
        "energy_joules": (0, 1e14),
        "temperature_celsius memory_temperature_celsius": (-60, 200),
        "fan_percent": (0, 200),  # of the speed meant as its most, which a fan may exceed
        "sm_clock_mhz max_sm_clock_mhz memory_clock_mhz": (0, 50_000),
        "clock_event_reasons": (0, 0xFFFE),
        "ecc_corrected ecc_uncorrected remapped_rows_corrected remapped_rows_uncorrected pcie_replays": (
            0,
            _MAX_COUNT,
        ),
    }
)
_PROCESS = _Ranges({"start_time cpu_seconds": (0, _MAX_SECONDS)})
_HOST = _Ranges({"host_memory_total": (1, _MAX_BYTES), "host_memory_available": (0, _MAX_BYTES)})


def plausible(snapshot: Snapshot) -> Snapshot:
    snapshot = _HOST.applied(snapshot)
    if (snapshot.host_memory_available or 0) > (snapshot.host_memory_total or _MAX_BYTES):
        snapshot = structs.replace(snapshot, host_memory_available=None)
    if not abs(snapshot.clock_step) <= _MAX_SECONDS:
        snapshot = structs.replace(snapshot, clock_step=0)
    return _with(
        snapshot,
        gpus=_each(snapshot.gpus, _gpu, attrgetter("uuid")),
        processes=_each(snapshot.processes, _PROCESS.applied, attrgetter("pid")),
    )


def _with(item: _Item, **fields: Any) -> _Item:
    unchanged = all(getattr(item, name) is value for name, value in fields.items())
    return item if unchanged else structs.replace(item, **fields)


def _each(
    items: tuple[_Item, ...], check: Callable[[_Item], _Item | None], key: Callable[[_Item], Hashable]
) -> tuple[_Item, ...]:
    """Of several with one key, the first stays."""
    kept: dict[Hashable, _Item] = {}
    changed = False
    for item in items:
        checked = check(item)
        changed = changed or checked is not item
        if checked is not None:
            kept.setdefault(key(checked), checked)
    return tuple(kept.values()) if changed or len(kept) < len(items) else items


_Memory = TypeVar("_Memory", Gpu, MigInstance)


def _memory(item: _Memory) -> _Memory:
    total, used, free = item.memory_total, item.memory_used, item.memory_free
    if total is None:
        return item
    used = None if used is not None and used > total else used
    free = None if free is not None and free > total else free
    if used is not None and free is not None and not total / 2 <= used + free <= total * _MEMORY_SLACK:
        used = free = None  # they contradict each other, and nothing says which is right
    return _with(item, memory_used=used, memory_free=free)


def _gpu(gpu: Gpu) -> Gpu:
    gpu = _memory(_GPU.applied(gpu))
    most = _MAX_BYTES if gpu.unified_memory else gpu.memory_total or _MAX_BYTES

    def allocation(item: Allocation) -> Allocation | None:
        if not 0 < item.pid <= _MAX_PID:
            return None
        if item.memory_used is not None and not 0 <= item.memory_used <= most:
            item = structs.replace(item, memory_used=None)
        if item.sm_utilization is not None and not 0 <= item.sm_utilization <= 100:
            item = structs.replace(item, sm_utilization=None)
        return item

    codes = tuple(code for code in gpu.xids if 0 < code <= _MAX_XID)
    return _with(
        gpu,
        xids=gpu.xids if len(codes) == len(gpu.xids) else codes,
        mig_instances=_each(gpu.mig_instances, lambda mig: _memory(_MIG.applied(mig)), attrgetter("uuid")),
        allocations=gpu.allocations and _each(gpu.allocations, allocation, attrgetter("pid", "mig_uuid")),
    )
