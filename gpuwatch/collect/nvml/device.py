"""One GPU's readings, with the costly and slowly changing ones taken less often."""

import re

from gpuwatch.collect.nvml import codes
from gpuwatch.collect.nvml.field_values import read_field_values
from gpuwatch.collect.nvml.gpm import GpmReader
from gpuwatch.collect.nvml.library import GpuFault, Handle, attempt, binding, check
from gpuwatch.collect.nvml.links import read_links
from gpuwatch.collect.nvml.memory import read_memory
from gpuwatch.collect.nvml.memory_health import read_memory_errors
from gpuwatch.collect.nvml.mig import InstanceActivity, read_instances
from gpuwatch.collect.nvml.processes import ProcessLists, ProcessUtilization
from gpuwatch.collect.nvml.protocol import Fields

# This is just under 30 s, so that jitter does not put the readings off until the sample after.
_SLOW_READINGS_INTERVAL_SECONDS = 29.5
# The energy counter is the slowest call of all. It restarts at a GPU's reset, but only a new child can see that.
_ENERGY_INTERVAL_SECONDS = 59.5
_UNUSED_VIDEO_INTERVAL_SECONDS = 9.5  # once for each rollup

_COMPUTE_MODES: dict[int | None, str] = {
    binding.NVML_COMPUTEMODE_DEFAULT: "default",
    binding.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
    binding.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive_process",
}
_FI_DEV_MEMORY_TEMP = 82
_FI_DEV_GET_GPU_RECOVERY_ACTION = 230
# These cards sit on a baseboard. A card in a PCIe slot has a module id too, which says nothing of where it is.
_IS_MODULE = re.compile(r"SXM|HBM3|\b(G?B[23]00|H200(?! NVL)|H20)\b")
_MAX_MODULE_ID = 254
_SHARES_HOST_MEMORY = re.compile(r"\b(GB10|Thor|Orin)\b")  # these may report the host's memory as their own


def open_device(index: int) -> "NvmlDevice | None":
    """Returns None if this process may not use that GPU."""
    code, pointer = attempt("nvmlDeviceGetHandleByIndex", index)
    if check(code) in (codes.NO_PERMISSION, codes.OPERATING_SYSTEM):
        return None
    handle = Handle(pointer)
    if code or not (uuid := handle.ask("nvmlDeviceGetUUID")):
        raise GpuFault("error")
    return NvmlDevice(index, uuid, handle)


class NvmlDevice:
    def __init__(self, index: int, uuid: str, handle: Handle) -> None:
        self.uuid = uuid
        self.handle = handle
        self._static = {"index": index, "uuid": uuid, **_read_static(handle)}
        self._slow: Fields = {}
        self._slow_due = 0.0
        self._energy_joules: float | None = None
        self._energy_due = 0.0
        self._video: Fields = {}
        self._video_due = 0.0
        self._has_fan = handle.attempt("nvmlDeviceGetFanSpeed")[0] not in codes.ABSENT  # the refusal is slow too
        self._gpm = GpmReader(handle)
        self._instance_activity = InstanceActivity(handle)
        self._processes = ProcessLists(handle)
        self._utilization = ProcessUtilization(handle)

    def check_health_next(self) -> None:
        """Has the next read take the slow readings, so that the counters and the recovery action do not lag an Xid."""
        self._slow_due = self._energy_due = 0

    def read(self, now: float) -> Fields:
        if now >= self._slow_due:
            self.handle.forget_unsupported()
            self._slow = _read_slow(self.handle, self._has_fan) | read_memory_errors(self.handle)
            self._slow_due = now + _SLOW_READINGS_INTERVAL_SECONDS
        if now >= self._energy_due:
            self._energy_joules = _thousandths(self.handle.ask("nvmlDeviceGetTotalEnergyConsumption"))
            self._energy_due = now + _ENERGY_INTERVAL_SECONDS
        fields = {**self._static, **self._slow, **self._read_memory_and_processes(now), **_read_fast(self.handle)}
        fields["energy_joules"] = self._energy_joules
        fields |= self._read_video(fields["utilization"], now)
        fields |= self._gpm.read(now)
        return {name: value for name, value in fields.items() if value is not None}

    def _read_video(self, utilization: int | None, now: float) -> Fields:
        """The video engines can show that a GPU with no kernels is in use. On a busy one they matter only once used."""
        if now >= self._video_due or not utilization or any(self._video.values()):
            self._video_due = now + _UNUSED_VIDEO_INTERVAL_SECONDS
            self._video = {
                "encoder_utilization": _first(self.handle.ask("nvmlDeviceGetEncoderUtilization")),
                "decoder_utilization": _first(self.handle.ask("nvmlDeviceGetDecoderUtilization")),
            }
        return self._video

    def _read_memory_and_processes(self, now: float) -> Fields:
        code, fields = read_memory(self.handle)
        partitioned = self._slow["mig_enabled"]
        instances, allocations = read_instances(self.handle) if partitioned else ([], None)
        if not instances:
            allocations = self._processes.read(fields.get("memory_used"), now)
        if code == codes.UNKNOWN and allocations is None:  # how some drivers say that the GPU is gone
            raise GpuFault("error")
        if partitioned:
            fields |= self._instance_activity.fill(instances, allocations or {}, now)
        else:
            self._utilization.fill(allocations or {})
            if code == codes.NOT_SUPPORTED:
                fields["unified_memory"] = True
        fields["mig_instances"] = instances
        fields["allocations"] = None if allocations is None else [allocations[pid] for pid in sorted(allocations)]
        return fields


def _first(values: list[int] | None) -> int | None:
    return values[0] if values else None


def _thousandths(value: int | None) -> float | None:
    return None if value is None else value / 1000


def _label(text: str | None) -> str | None:
    """A card that lacks a serial or part number may answer with a placeholder."""
    return None if not text or text.strip(" 0") in ("", "N/A") else text.strip()


def _read_static(gpu: Handle) -> Fields:
    name = gpu.ask("nvmlDeviceGetName")
    major, minor = gpu.ask("nvmlDeviceGetCudaComputeCapability") or (None, None)
    pci = gpu.ask("nvmlDeviceGetPciInfo")
    # The wrapper of this call takes other arguments in older releases of pynvml.
    module = gpu.number("nvmlDeviceGetModuleId") if _IS_MODULE.search(name or "") else None
    return {
        "name": name,
        "serial": _label(gpu.ask("nvmlDeviceGetSerial")),
        "part_number": _label(gpu.ask("nvmlDeviceGetBoardPartNumber")),
        "vbios_version": _label(gpu.ask("nvmlDeviceGetVbiosVersion")),
        "slot": None if module is None or module > _MAX_MODULE_ID else f"module {module}",
        "pcie_max_generation": gpu.ask("nvmlDeviceGetMaxPcieLinkGeneration"),
        "pcie_max_width": gpu.ask("nvmlDeviceGetMaxPcieLinkWidth"),
        "minor": gpu.ask("nvmlDeviceGetMinorNumber"),
        "pci_bus_id": None if pci is None else f"{pci.domain:08X}:{pci.bus:02X}:{pci.device:02X}.0",
        "compute_capability": None if major is None else f"{major}.{minor}",
        "max_sm_clock_mhz": gpu.ask("nvmlDeviceGetMaxClockInfo", binding.NVML_CLOCK_SM),
        "unified_memory": bool(_SHARES_HOST_MEMORY.search(name or "")),
    }


def _read_fast(gpu: Handle) -> Fields:
    rates = gpu.ask("nvmlDeviceGetUtilizationRates")
    temperature = gpu.ask("nvmlDeviceGetTemperatureV", binding.NVML_TEMPERATURE_GPU)
    if temperature is None:
        temperature = gpu.ask("nvmlDeviceGetTemperature", binding.NVML_TEMPERATURE_GPU)
    reasons = gpu.ask("nvmlDeviceGetCurrentClocksEventReasons")
    if reasons is None:
        reasons = gpu.ask("nvmlDeviceGetCurrentClocksThrottleReasons")
    return {
        "utilization": rates and rates.gpu,
        "memory_utilization": rates and rates.memory,
        "power_watts": _thousandths(gpu.ask("nvmlDeviceGetPowerUsage")),
        "temperature_celsius": temperature,
        "sm_clock_mhz": gpu.ask("nvmlDeviceGetClockInfo", binding.NVML_CLOCK_SM),
        "clock_event_reasons": reasons,
        # The link changes speed with the load, so its generation means something only beside the utilization.
        "pcie_generation": gpu.ask("nvmlDeviceGetCurrPcieLinkGeneration"),
    }


def _read_slow(gpu: Handle, has_fan: bool) -> Fields:
    memory_celsius, recovery_action = read_field_values(gpu, (_FI_DEV_MEMORY_TEMP, _FI_DEV_GET_GPU_RECOVERY_ACTION))
    return {
        "mig_enabled": _first(gpu.ask("nvmlDeviceGetMigMode")) == 1,
        "compute_mode": _COMPUTE_MODES.get(gpu.ask("nvmlDeviceGetComputeMode")),
        "power_limit_watts": _thousandths(gpu.ask("nvmlDeviceGetEnforcedPowerLimit")),
        "memory_temperature_celsius": memory_celsius or None,  # cards with no sensor answer 0
        "fan_percent": gpu.ask("nvmlDeviceGetFanSpeed") if has_fan else None,
        "memory_clock_mhz": gpu.ask("nvmlDeviceGetClockInfo", binding.NVML_CLOCK_MEM),
        "recovery_action": recovery_action,
        **read_links(gpu),
    }
