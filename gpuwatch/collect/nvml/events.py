"""The events that NVML reports: a GPU and a code, with no process and no history."""

from ctypes import Structure, byref, c_uint, c_ulonglong, c_void_p

from gpuwatch.collect.nvml.device import NvmlDevice
from gpuwatch.collect.nvml.library import call, function

_XID_EVENT = 0x8
# The driver sends this with the Xid of a GPU that fell off the bus or whose firmware failed, at times in its place.
_UNAVAILABLE_EVENT = 0x4000
_RECOVERY_ACTION_EVENT = 0x8000
_WANTED_EVENTS = _XID_EVENT | _UNAVAILABLE_EVENT | _RECOVERY_ACTION_EVENT
_UNKNOWN_XID = 999
_MAX_EVENTS_PER_SAMPLE = 256  # so that a flood of events cannot delay the readings


class _Event(Structure):
    c_type = "nvmlEventData_t"
    _fields_ = (
        ("device", c_void_p),
        ("eventType", c_ulonglong),
        ("eventData", c_ulonglong),
        ("gpuInstanceId", c_uint),
        ("computeInstanceId", c_uint),
    )


class XidEvents:
    def __init__(self) -> None:
        self._set = c_void_p()
        self._devices: dict[int | None, NvmlDevice] = {}
        self._wait = "nvmlEventSetWait_v2" if function("nvmlEventSetWait_v2") else "nvmlEventSetWait"
        call("nvmlEventSetCreate", byref(self._set))

    def watch(self, device: NvmlDevice) -> None:
        gpu = device.handle
        if self._set and gpu.pointer.value not in self._devices:
            # NVML registers nothing if it is asked for one type that it does not know.
            supported = gpu.number("nvmlDeviceGetSupportedEventTypes", wide=True) or 0
            gpu.call("nvmlDeviceRegisterEvents", c_ulonglong(supported & _WANTED_EVENTS | _XID_EVENT), self._set)
        self._devices[gpu.pointer.value] = device

    def drain(self) -> list[tuple[str, int]]:
        """Returns the UUID and code of each new Xid. A GPU that had any event has its health read next."""
        xids: dict[int, list[tuple[str, int]]] = {_XID_EVENT: [], _UNAVAILABLE_EVENT: []}
        event = _Event()
        for _ in range(_MAX_EVENTS_PER_SAMPLE if self._set and self._devices else 0):
            if call(self._wait, self._set, byref(event), 0):
                break
            if device := self._devices.get(event.device):
                device.check_health_next()
                if event.eventType in xids and 0 < event.eventData < _UNKNOWN_XID:
                    xids[event.eventType].append((device.uuid, event.eventData))
        return xids[_XID_EVENT] + [xid for xid in xids[_UNAVAILABLE_EVENT] if xid not in xids[_XID_EVENT]]
