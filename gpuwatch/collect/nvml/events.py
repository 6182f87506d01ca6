"""The events that NVML reports: a GPU and a code, with no process and no history."""

from ctypes import c_void_p, cast
from typing import Any

from gpuwatch.collect.nvml.device import NvmlDevice
from gpuwatch.collect.nvml.library import ask, attempt, check

_XID_EVENT = 0x8
# The driver sends this with the Xid of a GPU that fell off the bus or whose firmware failed, at times in its place.
_UNAVAILABLE_EVENT = 0x4000
_RECOVERY_ACTION_EVENT = 0x8000
_WANTED_EVENTS = _XID_EVENT | _UNAVAILABLE_EVENT | _RECOVERY_ACTION_EVENT
_UNKNOWN_XID = 999
_MAX_EVENTS_PER_SAMPLE = 256  # so that a flood of events cannot delay the readings


def _address(pointer: Any) -> int | None:
    return cast(pointer, c_void_p).value


class XidEvents:
    def __init__(self) -> None:
        self._set = ask("nvmlEventSetCreate")
        self._devices: dict[int | None, NvmlDevice] = {}

    def watch(self, device: NvmlDevice) -> None:
        gpu = device.handle
        address = _address(gpu.pointer)
        if self._set and address not in self._devices:
            # NVML registers nothing if it is asked for one type that it does not know.
            types = (gpu.ask("nvmlDeviceGetSupportedEventTypes") or 0) & _WANTED_EVENTS | _XID_EVENT
            check(attempt("nvmlDeviceRegisterEvents", gpu.pointer, types, self._set)[0])
        self._devices[address] = device

    def drain(self) -> list[tuple[str, int]]:
        """Returns the UUID and code of each new Xid. A GPU that had any event has its health read next."""
        xids: dict[int, list[tuple[str, int]]] = {_XID_EVENT: [], _UNAVAILABLE_EVENT: []}
        for _ in range(_MAX_EVENTS_PER_SAMPLE if self._set and self._devices else 0):
            if (event := ask("nvmlEventSetWait", self._set, 0)) is None:
                break
            if device := self._devices.get(_address(event.device)):
                device.check_health_next()
                if event.eventType in xids and 0 < event.eventData < _UNKNOWN_XID:
                    xids[event.eventType].append((device.uuid, event.eventData))
        return xids[_XID_EVENT] + [xid for xid in xids[_UNAVAILABLE_EVENT] if xid not in xids[_XID_EVENT]]
