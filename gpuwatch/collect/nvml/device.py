"""One GPU's readings, with the costly and slowly changing ones taken less often."""

import re
import struct
from ctypes import byref, c_int, c_uint, c_void_p, create_string_buffer

from gpuwatch.collect.nvml import codes
from gpuwatch.collect.nvml.gpm import GpmReader
from gpuwatch.collect.nvml.library import GpuFault, Handle, call, check
from gpuwatch.collect.nvml.memory import read_memory
from gpuwatch.collect.nvml.mig import read_instances
from gpuwatch.collect.nvml.processes import ProcessUtilization, read_allocations
from gpuwatch.collect.nvml.protocol import Fields

# This is just under 30 s, so that jitter does not put the readings off until the sample after.
_SLOW_READINGS_INTERVAL_SECONDS = 29.5

_SM_CLOCK, _MEMORY_CLOCK = 1, 2
_CORRECTED, _UNCORRECTED, _SINCE_DRIVER_LOAD = 0, 1, 0
_COMPUTE_MODES: dict[int | None, str] = {0: "default", 2: "prohibited", 3: "exclusive_process"}
_TEMPERATURE_VERSION = 1 << 24 | 12
_MEMORY_TEMPERATURE_FIELD = 82
_FIELD_VALUE = struct.Struct("I24xII4x")  # id, return code, value
_PCI_INFO = struct.Struct("16xIII40x")  # domain, bus, device
_SHARES_HOST_MEMORY = re.compile(r"\b(GB10|Thor|Orin)\b")  # these may report the host's memory as their own


def open_device(index: int) -> "NvmlDevice | None":
    """Returns None if this process may not use that GPU."""
    pointer = c_void_p()
    code = check(call("nvmlDeviceGetHandleByIndex_v2", index, byref(pointer)))
    if code in (codes.NO_PERMISSION, codes.OPERATING_SYSTEM):
        return None
    handle = Handle(pointer)
    if code or not (uuid := handle.text("nvmlDeviceGetUUID")):
        raise GpuFault("error")
    return NvmlDevice(index, uuid, handle)


class NvmlDevice:
    def __init__(self, index: int, uuid: str, handle: Handle) -> None:
        self.uuid = uuid
        self.handle = handle
        self._static = {"index": index, "uuid": uuid, **_read_static(handle)}
        self._slow: Fields = {}
        self._slow_due = 0.0
        self._gpm = GpmReader(handle)
        self._utilization = ProcessUtilization(handle)

    def check_health_next(self) -> None:
        """Makes the next read include the slow readings, so that the ECC and remap counters do not lag an Xid."""
        self._slow_due = 0

    def read(self, now: float) -> Fields:
        if now >= self._slow_due:
            self.handle.forget_unsupported()
            self._slow = _read_slow(self.handle)
            self._slow_due = now + _SLOW_READINGS_INTERVAL_SECONDS
        fields = {**self._static, **self._slow, **self._read_memory_and_processes(), **_read_fast(self.handle)}
        return {name: value for name, value in (fields | self._gpm.read(now)).items() if value is not None}

    def _read_memory_and_processes(self) -> Fields:
        code, fields = read_memory(self.handle)
        partitioned = self._slow["mig_enabled"]
        instances, allocations = read_instances(self.handle) if partitioned else ([], None)
        if not instances:
            allocations = read_allocations(self.handle)
        if code == codes.UNKNOWN and allocations is None:  # how some drivers say that the GPU is gone
            raise GpuFault("error")
        if not partitioned:
            self._utilization.fill(allocations or {})
            if code == codes.NOT_SUPPORTED:
                fields["unified_memory"] = True
        fields["mig_instances"] = instances
        fields["allocations"] = None if allocations is None else [allocations[pid] for pid in sorted(allocations)]
        return fields


def _thousandths(value: int | None) -> float | None:
    return None if value is None else value / 1000


def _flag(value: int | None) -> bool | None:
    return None if value is None else bool(value)


def _read_static(gpu: Handle) -> Fields:
    name = gpu.text("nvmlDeviceGetName")
    major, minor = gpu.numbers("nvmlDeviceGetCudaComputeCapability", 2)
    pci = create_string_buffer(_PCI_INFO.size)
    has_pci = not gpu.call("nvmlDeviceGetPciInfo_v3", pci) or not gpu.call("nvmlDeviceGetPciInfo_v2", pci)
    return {
        "name": name,
        "minor": gpu.number("nvmlDeviceGetMinorNumber"),
        "pci_bus_id": "{:08X}:{:02X}:{:02X}.0".format(*_PCI_INFO.unpack(pci.raw)) if has_pci else None,
        "compute_capability": None if major is None else f"{major}.{minor}",
        "max_sm_clock_mhz": gpu.number("nvmlDeviceGetMaxClockInfo", _SM_CLOCK),
        "unified_memory": bool(_SHARES_HOST_MEMORY.search(name or "")),
    }


def _read_fast(gpu: Handle) -> Fields:
    rates = (c_uint * 2)()
    utilization = [None, None] if gpu.call("nvmlDeviceGetUtilizationRates", rates) else rates
    versioned = (c_int * 3)(_TEMPERATURE_VERSION)  # the struct is its version, the sensor and the result
    if gpu.call("nvmlDeviceGetTemperatureV", versioned):
        temperature = gpu.number("nvmlDeviceGetTemperature", 0)
    else:
        temperature = versioned[2]
    reasons = gpu.number("nvmlDeviceGetCurrentClocksEventReasons", wide=True)
    if reasons is None:
        reasons = gpu.number("nvmlDeviceGetCurrentClocksThrottleReasons", wide=True)
    return {
        "utilization": utilization[0],
        "memory_utilization": utilization[1],
        "encoder_utilization": gpu.numbers("nvmlDeviceGetEncoderUtilization", 2)[0],
        "decoder_utilization": gpu.numbers("nvmlDeviceGetDecoderUtilization", 2)[0],
        "power_watts": _thousandths(gpu.number("nvmlDeviceGetPowerUsage")),
        "temperature_celsius": temperature,
        "sm_clock_mhz": gpu.number("nvmlDeviceGetClockInfo", _SM_CLOCK),
        "clock_event_reasons": reasons,
    }


def _read_slow(gpu: Handle) -> Fields:
    corrected_rows, uncorrected_rows, pending, failed = gpu.numbers("nvmlDeviceGetRemappedRows", 4)
    return {
        "mig_enabled": gpu.numbers("nvmlDeviceGetMigMode", 2)[0] == 1,
        "compute_mode": _COMPUTE_MODES.get(gpu.number("nvmlDeviceGetComputeMode")),
        "power_limit_watts": _thousandths(gpu.number("nvmlDeviceGetEnforcedPowerLimit")),
        "energy_joules": _thousandths(gpu.number("nvmlDeviceGetTotalEnergyConsumption", wide=True)),
        "memory_temperature_celsius": _read_memory_temperature(gpu),
        "fan_percent": gpu.number("nvmlDeviceGetFanSpeed"),
        "memory_clock_mhz": gpu.number("nvmlDeviceGetClockInfo", _MEMORY_CLOCK),
        "ecc_corrected": gpu.number("nvmlDeviceGetTotalEccErrors", _CORRECTED, _SINCE_DRIVER_LOAD, wide=True),
        "ecc_uncorrected": gpu.number("nvmlDeviceGetTotalEccErrors", _UNCORRECTED, _SINCE_DRIVER_LOAD, wide=True),
        "remapped_rows_corrected": corrected_rows,
        "remapped_rows_uncorrected": uncorrected_rows,
        "row_remap_pending": _flag(pending),
        "row_remap_failed": _flag(failed),
        "pcie_replays": gpu.number("nvmlDeviceGetPcieReplayCounter"),
    }


def _read_memory_temperature(gpu: Handle) -> int | None:
    field = create_string_buffer(_FIELD_VALUE.pack(_MEMORY_TEMPERATURE_FIELD, 0, 0), _FIELD_VALUE.size)
    if gpu.call("nvmlDeviceGetFieldValues", 1, field):
        return None
    _, code, celsius = _FIELD_VALUE.unpack(field.raw)
    return None if code or not celsius else int(celsius)  # cards with no sensor answer 0
