"""The detectors that a node runs."""

from typing import Any

from gpuwatch.detect.base import Detector
from gpuwatch.detect.efficiency.detector import LowUtilization
from gpuwatch.detect.health.driver_mismatch import DriverMismatch
from gpuwatch.detect.health.fabric_fault import FabricFault
from gpuwatch.detect.health.hardware_fault import HardwareFault
from gpuwatch.detect.health.kernel_fault import KernelFault
from gpuwatch.detect.health.link_degraded import LinkDegraded
from gpuwatch.detect.health.stalled_job import StalledJob
from gpuwatch.detect.health.throttled import Throttled
from gpuwatch.detect.memory.detector import MemoryForecast
from gpuwatch.detect.placement.idle_allocation import IdleAllocation
from gpuwatch.detect.placement.idle_holder import IdleHolder
from gpuwatch.detect.placement.misplacement import Misplacement
from gpuwatch.detect.placement.monitor_blind import MonitorBlind
from gpuwatch.detect.placement.orphan_memory import OrphanMemory
from gpuwatch.detect.stack.detector import StackDetector

DETECTORS: list[type[Detector[Any]]] = [
    Misplacement,
    IdleHolder,
    IdleAllocation,
    OrphanMemory,
    MonitorBlind,
    MemoryForecast,
    StalledJob,
    HardwareFault,
    FabricFault,
    LinkDegraded,
    KernelFault,
    Throttled,
    DriverMismatch,
    StackDetector,
    LowUtilization,
]
