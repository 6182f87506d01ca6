"""Findings about stalls and failing cards and links."""

from typing import Any

from gpuwatch.detect.base import Detector
from gpuwatch.detect.health.driver_mismatch import DriverMismatch
from gpuwatch.detect.health.fabric_fault import FabricFault
from gpuwatch.detect.health.hardware_fault import HardwareFault
from gpuwatch.detect.health.kernel_fault import KernelFault
from gpuwatch.detect.health.link_degraded import LinkDegraded
from gpuwatch.detect.health.stalled_job import StalledJob
from gpuwatch.detect.health.throttled import Throttled

DETECTORS: list[type[Detector[Any]]] = [
    StalledJob,
    HardwareFault,
    FabricFault,
    LinkDegraded,
    KernelFault,
    Throttled,
    DriverMismatch,
]
