"""One GPU's readings, with the costly and slowly changing ones taken less often."""

import re
import struct
from ctypes import byref, c_int, c_uint, c_void_p, create_string_buffer

from gpuwatch.collect.nvml import codes
from gpuwatch.collect.nvml.field_values import read_field_values
from gpuwatch.collect.nvml.gpm import GpmReader
from gpuwatch.collect.nvml.library import GpuFault, Handle, call, check
from gpuwatch.collect.nvml.links import read_links
from gpuwatch.collect.nvml.memory import read_memory
from gpuwatch.collect.nvml.memory_health import read_memory_errors
from gpuwatch.collect.nvml.mig import read_instances
from gpuwatch.collect.nvml.processes import ProcessUtilization, read_allocations
from gpuwatch.collect.nvml.protocol import Fields

# This is just under 30 s, so that jitter does not put the readings off until the sample after.
_SLOW_READINGS_INTERVAL_SECONDS = 29.5

_SM_CLOCK, _MEMORY_CLOCK = 1, 2
_COMPUTE_MODES: dict[int | None, str] = {0: "default", 2: "prohibited", 3: "exclusive_process"}
_TEMPERATURE_VERSION = 1 << 24 | 12
_FI_DEV_MEMORY_TEMP = 82
_FI_DEV_GET_GPU_RECOVERY_ACTION = 230
_PCI_INFO = struct.Struct("16xIII40x")  # domain, bus, device
# These cards sit on a baseboard. A card in a PCIe slot has a module id too, which says nothing of where it is.
_IS_MODULE = re.compile(r"SXM|HBM3|\b(G?B[23]00|H200(?! NVL)|H20)\b")
_MAX_MODULE_ID = 254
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
        """Has the next read take the slow readings, so that the counters and the recovery action do not lag an Xid."""
        self._slow_due = 0

    def read(self, now: float) -> Fields:
        if now >= self._slow_due:
            self.handle.forget_unsupported()
            self._slow = _read_slow(self.handle) | read_memory_errors(self.handle)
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


def _label(text: str | None) -> str | None:
    """A card that lacks a serial or part number may answer with a placeholder."""
    return None if not text or text.strip(" 0") in ("", "N/A") else text.strip()


def _read_static(gpu: Handle) -> Fields:
    name = gpu.text("nvmlDeviceGetName")
    major, minor = gpu.numbers("nvmlDeviceGetCudaComputeCapability", 2)
    pci = create_string_buffer(_PCI_INFO.size)
    has_pci = not gpu.call("nvmlDeviceGetPciInfo_v3", pci) or not gpu.call("nvmlDeviceGetPciInfo_v2", pci)
    module = gpu.number("nvmlDeviceGetModuleId") if _IS_MODULE.search(name or "") else None
    return {
        "name": name,
        "serial": _label(gpu.ask("nvmlDeviceGetSerial")),
        "part_number": _label(gpu.ask("nvmlDeviceGetBoardPartNumber")),
        "vbios_version": _label(gpu.ask("nvmlDeviceGetVbiosVersion")),
        "slot": None if module is None or module > _MAX_MODULE_ID else f"module {module}",
        "pcie_max_generation": gpu.ask("nvmlDeviceGetMaxPcieLinkGeneration"),
        "pcie_max_width": gpu.ask("nvmlDeviceGetMaxPcieLinkWidth"),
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
        # The link changes speed with the load, so its generation means something only beside the utilization.
        "pcie_generation": gpu.number("nvmlDeviceGetCurrPcieLinkGeneration"),
    }


def _read_slow(gpu: Handle) -> Fields:
    memory_celsius, recovery_action = read_field_values(gpu, (_FI_DEV_MEMORY_TEMP, _FI_DEV_GET_GPU_RECOVERY_ACTION))
    return {
        "mig_enabled": gpu.numbers("nvmlDeviceGetMigMode", 2)[0] == 1,
        "compute_mode": _COMPUTE_MODES.get(gpu.number("nvmlDeviceGetComputeMode")),
        "power_limit_watts": _thousandths(gpu.number("nvmlDeviceGetEnforcedPowerLimit")),
        "energy_joules": _thousandths(gpu.number("nvmlDeviceGetTotalEnergyConsumption", wide=True)),
        "memory_temperature_celsius": memory_celsius or None,  # cards with no sensor answer 0
        "fan_percent": gpu.number("nvmlDeviceGetFanSpeed"),
        "memory_clock_mhz": gpu.number("nvmlDeviceGetClockInfo", _MEMORY_CLOCK),
        "recovery_action": recovery_action,
        **read_links(gpu),
    }
