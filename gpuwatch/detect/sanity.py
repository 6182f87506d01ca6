"""Turns readings that cannot be true into unknowns, before anything judges or stores them.

A snapshot with nothing wrong comes back as the same object. NaN fails every comparison, so the ranges catch it too.
"""

from collections.abc import Callable, Hashable, Mapping
from operator import attrgetter
from typing import Any, TypeVar

from msgspec import Struct, structs

from gpuwatch.model.gpu import Allocation, Gpu, MigInstance
from gpuwatch.model.host_use import HOST_READINGS
from gpuwatch.model.readings import BYTES, CAPACITY, PERCENT, READINGS, Unit
from gpuwatch.model.snapshot import Snapshot

_Item = TypeVar("_Item", bound=Struct)

_MAX_PID = 1 << 22  # Linux's own limit
_MAX_XID = 999  # NVML's code for an unknown Xid
_SECONDS = Unit(0, 1e11)
# Used and free memory add up to the total less the driver's reserve. They may also overlap by that reserve.
_MIN_USED_PLUS_FREE, _MAX_USED_PLUS_FREE = 0.5, 1.02  # as fractions of the total


class _RangeCheck:
    def __init__(self, units: Mapping[str, Unit]) -> None:
        self._ranges = [(field, unit.low, unit.high) for field, unit in units.items()]
        self._read = attrgetter(*units)

    def apply(self, item: _Item) -> _Item:
        invalid = [
            field
            for value, (field, low, high) in zip(self._read(item), self._ranges, strict=True)
            if value is not None and not low <= value <= high
        ]
        return structs.replace(item, **dict.fromkeys(invalid)) if invalid else item


_GPU = _RangeCheck({row.field: row.unit for row in READINGS})
_MIG = _RangeCheck({row.field: row.unit for row in READINGS if row.field in MigInstance.__struct_fields__})
_PROCESS = _RangeCheck({"start_time": _SECONDS, "cpu_seconds": _SECONDS, "resident_bytes": BYTES})
_HOST = _RangeCheck({"host_memory_total": CAPACITY, "host_memory_available": BYTES})
_HOST_USE = _RangeCheck({field.name: field.unit for field in HOST_READINGS})


def plausible(snapshot: Snapshot) -> Snapshot:
    snapshot = _HOST.apply(snapshot)
    if (snapshot.host_memory_available or 0) > (snapshot.host_memory_total or BYTES.high):
        snapshot = structs.replace(snapshot, host_memory_available=None)
    if not abs(snapshot.clock_step) <= _SECONDS.high:
        snapshot = structs.replace(snapshot, clock_step=0)
    return _replace_if_changed(
        snapshot,
        gpus=_check_each(snapshot.gpus, _check_gpu, attrgetter("uuid")),
        processes=_check_each(snapshot.processes, _PROCESS.apply, attrgetter("pid")),
        host_readings=_check_each(snapshot.host_readings, _HOST_USE.apply, attrgetter("pids")),
    )


def _replace_if_changed(item: _Item, **fields: Any) -> _Item:
    unchanged = all(getattr(item, name) is value for name, value in fields.items())
    return item if unchanged else structs.replace(item, **fields)


def _check_each(
    items: tuple[_Item, ...], check: Callable[[_Item], _Item | None], key: Callable[[_Item], Hashable]
) -> tuple[_Item, ...]:
    """Checks each item, and drops those for which `check` returns None. Of items with one key, the first is kept."""
    kept: dict[Hashable, _Item] = {}
    changed = False
    for item in items:
        checked = check(item)
        changed = changed or checked is not item
        if checked is not None:
            kept.setdefault(key(checked), checked)
    return tuple(kept.values()) if changed or len(kept) < len(items) else items


_Memory = TypeVar("_Memory", Gpu, MigInstance)


def _check_memory(item: _Memory) -> _Memory:
    total, used, free = item.memory_total, item.memory_used, item.memory_free
    if total is None:
        return item
    used = None if used is not None and used > total else used
    free = None if free is not None and free > total else free
    low, high = total * _MIN_USED_PLUS_FREE, total * _MAX_USED_PLUS_FREE
    if used is not None and free is not None and not low <= used + free <= high:
        used = free = None  # they contradict each other, and nothing says which is right
    return _replace_if_changed(item, memory_used=used, memory_free=free)


def _check_gpu(gpu: Gpu) -> Gpu:
    gpu = _check_memory(_GPU.apply(gpu))
    max_bytes = BYTES.high if gpu.unified_memory else gpu.memory_total or BYTES.high

    def check_allocation(item: Allocation) -> Allocation | None:
        if not 0 < item.pid <= _MAX_PID:
            return None
        if item.memory_used is not None and not 0 <= item.memory_used <= max_bytes:
            item = structs.replace(item, memory_used=None)
        if item.sm_utilization is not None and not 0 <= item.sm_utilization <= PERCENT.high:
            item = structs.replace(item, sm_utilization=None)
        return item

    codes = tuple(code for code in gpu.xids if 0 < code <= _MAX_XID)
    return _replace_if_changed(
        gpu,
        xids=gpu.xids if len(codes) == len(gpu.xids) else codes,
        mig_instances=_check_each(gpu.mig_instances, lambda mig: _check_memory(_MIG.apply(mig)), attrgetter("uuid")),
        allocations=gpu.allocations and _check_each(gpu.allocations, check_allocation, attrgetter("pid", "mig_uuid")),
    )
