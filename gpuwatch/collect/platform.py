"""What can be learnt without NVML when it does not start: whether there are GPUs, and where the collector runs."""

import os
import time
from pathlib import Path

from msgspec.structs import replace

from gpuwatch.collect.procfs import read_text
from gpuwatch.model.snapshot import DriverProblem

ROOT = Path("/")
_NVIDIA_VENDOR = "0x10de"
# These are the classes that NVIDIA's module binds to as GPUs. NVSwitches and audio functions have others.
_GPU_CLASSES = ("0x0300", "0x0302")
# A GPU that is bound to a driver with one of these in its name is meant for a virtual machine.
_PASSTHROUGH_DRIVERS = ("vfio", "pci-stub", "pciback")
_RESCAN_SECONDS = 10


def pci_gpu_drivers() -> list[str]:
    """The name of the driver of each NVIDIA GPU that this machine should use itself, or "" where it has none."""
    drivers = []
    for device in (ROOT / "sys/bus/pci/devices").glob("*"):
        vendor, device_class = read_text(device / "vendor").strip(), read_text(device / "class")
        if vendor != _NVIDIA_VENDOR or not device_class.startswith(_GPU_CLASSES):
            continue
        try:
            driver = (device / "driver").readlink().name
        except OSError:
            driver = ""
        is_virtual_function = os.path.lexists(device / "physfn")
        is_meant_for = f"{driver} {read_text(device / 'driver_override')}"
        if not is_virtual_function and not any(name in is_meant_for for name in _PASSTHROUGH_DRIVERS):
            drivers.append(driver)
    return drivers


def read_platform() -> str:
    """Returns a value of `DriverProblem.platform`."""
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        # A pod cannot see the node's files, so the node's kind is a guess from its kernel and firmware.
        if "bottlerocket" in read_text(ROOT / "proc/cmdline").lower() + read_text(ROOT / "proc/version").lower():
            return "bottlerocket"
        return "gke" if "Google" in read_text(ROOT / "sys/class/dmi/id/product_name") else "kubernetes"
    if os.access(ROOT / "run/.containerenv", os.F_OK):
        return "podman"
    return "docker" if os.access(ROOT / ".dockerenv", os.F_OK) else "host"


class ProblemContext:
    """Adds those facts to a driver's problem. A node without GPUs has one at every sample, so the result is cached."""

    def __init__(self) -> None:
        self._cached: dict[DriverProblem, DriverProblem] = {}
        self._expires_at = 0.0

    def add_to(self, problem: DriverProblem | None) -> DriverProblem | None:
        if problem is None:
            return None
        if problem not in self._cached or time.monotonic() >= self._expires_at:
            drivers = pci_gpu_drivers()
            described = replace(
                problem,
                pci_gpus=len(drivers),
                module_loaded="nvidia" in drivers or os.access(ROOT / "sys/module/nvidia", os.F_OK),
                rival_module=next((driver for driver in drivers if driver not in ("", "nvidia")), None),
                platform=read_platform(),
            )
            self._cached, self._expires_at = {problem: described}, time.monotonic() + _RESCAN_SECONDS
        return self._cached[problem]
