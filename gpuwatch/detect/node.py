"""The detectors that a node runs."""

from gpuwatch.detect import efficiency, health, memory, placement, stack

DETECTORS = [*placement.DETECTORS, *memory.DETECTORS, *health.DETECTORS, *stack.DETECTORS, *efficiency.DETECTORS]
