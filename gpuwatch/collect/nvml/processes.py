"""Which processes are on a GPU, with their memory and their share of its work."""

import functools
import time
from collections.abc import Iterable
from ctypes import byref, c_uint, c_ulonglong, create_string_buffer, memset
from typing import Any

from gpuwatch.collect.nvml import codes
from gpuwatch.collect.nvml.library import Buffer, Handle, StructLayout, function
from gpuwatch.collect.nvml.protocol import Fields

# A pid in several lists takes the kind of the last.
_LISTS = {"graphics": "Graphics", "compute": "Compute", "mps": "MPSCompute"}
_ALL_LISTS_INTERVAL_SECONDS = 30  # the longest that ProcessLists goes without reading all three
_VALUE_NOT_AVAILABLE = (1 << 64) - 1
# A sample is a pid and microseconds, then SM, memory, encoder and decoder utilization. A process is a pid and bytes.
_SAMPLE = StructLayout("nvmlProcessUtilizationSample_t", "IQIIII")
_PROCESS_V1 = StructLayout("nvmlProcessInfo_v1_t", "IQ")
_PROCESS = StructLayout("nvmlProcessInfo_t", "IQ8x")
_PROCESS_EARLY_535 = StructLayout("nvmlProcessDetail_v1_t", "IQ16x")  # today's header has that record under this name
_MAX_RECORD_BYTES = 32
_MAX_RECORDS = 1 << 16
_MICROSECONDS_PER_SECOND = 1_000_000  # sample times are Unix microseconds


class _RecordBuffer:
    """A buffer for NVML's lists, kept between calls so that one call is nearly always enough."""

    def __init__(self) -> None:
        self._grow(256)

    def _grow(self, capacity: int) -> None:
        self._capacity = capacity
        self._buffer: Buffer = create_string_buffer(capacity * _MAX_RECORD_BYTES)

    def fetch(self, handle: Handle, name: str, layout: StructLayout, since: int | None = None) -> tuple[int, Any]:
        """NVML's return code, and the records as tuples."""
        while True:
            count = c_uint(self._capacity)
            memset(self._buffer, 0, len(self._buffer))  # some drivers count records that they did not write
            if since is None:
                code = handle.call(name, byref(count), self._buffer)
            else:
                code = handle.call(name, self._buffer, byref(count), c_ulonglong(since))
            if code != codes.INSUFFICIENT_SIZE or self._capacity >= _MAX_RECORDS:
                size = 0 if code else min(count.value, self._capacity) * layout.size
                return code, layout.iter_unpack(memoryview(self._buffer).cast("B")[:size])
            self._grow(min(2 * max(count.value, self._capacity), _MAX_RECORDS))


_records = _RecordBuffer()


@functools.cache
def _list_call(kind: str) -> tuple[str, StructLayout]:
    """The newest form of the call that the driver has, and its record, of which the pid and memory are read."""
    name = f"nvmlDeviceGet{_LISTS[kind]}RunningProcesses"
    # Early 535 drivers added a field without renaming the call. Only they have the first function but not the second.
    padded = function("nvmlDeviceGetConfComputeMemSizeInfo") and not function("nvmlDeviceGetRunningProcessDetailList")
    if function(name + "_v3"):
        return name + "_v3", _PROCESS_EARLY_535 if padded else _PROCESS
    if function(name + "_v2"):
        return name + "_v2", _PROCESS
    return name, _PROCESS_V1


def merge(allocations: dict[int, Fields], pid: int, **fields: Any) -> None:
    """Each list gives a process's whole memory, so the values are never summed."""
    earlier = allocations.get(pid, {}).get("memory_used")
    if earlier is not None and earlier > (fields["memory_used"] or 0):
        fields = {**allocations[pid], "kind": fields["kind"]}
    allocations[pid] = {**fields, "pid": pid}


def read_allocations(handle: Handle, kinds: Iterable[str] = _LISTS) -> dict[int, Fields] | None:
    """Returns the allocations by pid, or None if any list failed, since a partial result would look complete."""
    allocations: dict[int, Fields] = {}
    for kind in kinds:
        code, records = _records.fetch(handle, *_list_call(kind))
        if code and (kind == "compute" or code not in codes.ABSENT):
            return None
        for pid, memory in records:
            if pid:
                merge(allocations, pid, kind=kind, memory_used=None if memory == _VALUE_NOT_AVAILABLE else memory)
    return allocations


class ProcessLists:
    """One GPU's allocations. Most GPUs only ever have compute processes, and the other two lists cost as much again.

    A process that joins either list takes memory. So while both are empty, they are read again only when the GPU's
    used memory or its compute processes change, and now and then in case a driver's figures hide such a change.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._compute_only: tuple[int, dict[int, int | None]] | None = None  # the used memory, and each pid's
        self._was_unchanged = False
        self._all_due = 0.0

    def read(self, memory_used: int | None, now: float) -> dict[int, Fields] | None:
        earlier, self._compute_only = self._compute_only, None
        if earlier and self._was_unchanged and earlier[0] == memory_used and now < self._all_due:
            allocations = read_allocations(self._handle, ["compute"])
            if allocations is not None and _memory_by_pid(allocations) == earlier[1]:
                self._compute_only = earlier
                return allocations
        allocations = read_allocations(self._handle)
        self._all_due = now + _ALL_LISTS_INTERVAL_SECONDS
        if allocations is not None and memory_used is not None and all(map(_is_compute, allocations.values())):
            self._compute_only = memory_used, _memory_by_pid(allocations)
        # A GPU whose memory keeps changing would otherwise often have its compute list read twice.
        self._was_unchanged = self._compute_only == earlier
        return allocations


def _is_compute(allocation: Fields) -> bool:
    return bool(allocation["kind"] == "compute")


def _memory_by_pid(allocations: dict[int, Fields]) -> dict[int, int | None]:
    return {pid: allocation["memory_used"] for pid, allocation in allocations.items()}


class ProcessUtilization:
    """Follows one GPU's utilization samples, so that each is counted once."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._since = 0

    def fill(self, allocations: dict[int, Fields]) -> None:
        now = time.time_ns() // 1000
        a_second_ago = now - _MICROSECONDS_PER_SECOND
        since = self._since if 0 < self._since <= now else a_second_ago  # the first call, or the clock stepped back
        self._since = max(since, a_second_ago)  # a sample may reach NVML's buffer a little after its time
        if not allocations:  # the call is skipped, since it is the slowest of those in every sample
            return
        code, samples = _records.fetch(self._handle, "nvmlDeviceGetProcessUtilization", _SAMPLE, since)
        if code not in (codes.SUCCESS, codes.NOT_FOUND):
            return
        latest = time.time_ns() // 1000 + _MICROSECONDS_PER_SECOND
        busiest: dict[int, int] = {}
        for pid, stamp, sm, *_ in samples:
            if pid and since < stamp <= latest and sm <= 100:  # drivers pad the answer with garbage
                busiest[pid] = max(sm, busiest.get(pid, 0))
                self._since = max(self._since, stamp)
        # Drivers 535 to 565 list a container's pids but sample the host's. Zeros would mark every process as idle.
        if any(busiest.values()) and busiest.keys().isdisjoint(allocations):
            return
        for pid, allocation in allocations.items():
            allocation["sm_utilization"] = busiest.get(pid, 0)
