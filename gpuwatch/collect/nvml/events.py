"""Xid events as NVML reports them: a GPU and a code, with no process and no history."""

from ctypes import Structure, byref, c_uint, c_ulonglong, c_void_p

from gpuwatch.collect.nvml.library import Handle, call, function

_XID_EVENT_TYPE = 0x8
_UNKNOWN_XID = 999
_MAX_EVENTS_PER_SAMPLE = 256  # so that a flood of events cannot delay the readings


class _Event(Structure):
    _fields_ = (("device", c_void_p), ("type", c_ulonglong), ("data", c_ulonglong), ("instances", c_uint * 2))


class XidEvents:
    def __init__(self) -> None:
        self._set = c_void_p()
        self._uuids: dict[int | None, str] = {}
        self._wait = "nvmlEventSetWait_v2" if function("nvmlEventSetWait_v2") else "nvmlEventSetWait"
        call("nvmlEventSetCreate", byref(self._set))

    def watch(self, gpu: Handle, uuid: str) -> None:
        if self._set and gpu.pointer.value not in self._uuids:
            gpu.call("nvmlDeviceRegisterEvents", c_ulonglong(_XID_EVENT_TYPE), self._set)
        self._uuids[gpu.pointer.value] = uuid

    def drain(self) -> list[tuple[str, int]]:
        found = []
        event = _Event()
        for _ in range(_MAX_EVENTS_PER_SAMPLE if self._set and self._uuids else 0):
            if call(self._wait, self._set, byref(event), 0):
                break
            if event.type == _XID_EVENT_TYPE and event.device in self._uuids and event.data != _UNKNOWN_XID:
                found.append((self._uuids[event.device], event.data))
        return found
