"""Findings about jobs that make little use of their GPUs."""

from typing import Any

from gpuwatch.detect.base import Detector
from gpuwatch.detect.efficiency.detector import LowUtilization

DETECTORS: list[type[Detector[Any]]] = [LowUtilization]
