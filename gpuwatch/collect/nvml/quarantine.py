"""The GPUs that the reader skips because they failed, and when each is probed again."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass

log = logging.getLogger(__name__)

_PROBE_INTERVAL_SECONDS = 20
_RELAPSE_WINDOW_SECONDS = 600  # a GPU that fails again this soon after recovering is faulty without a second probe
_DEFINITE_FAULTS = ("lost", "reset_required")  # NVML reports these itself, so they need no confirmation


def next_probe() -> float:
    return time.monotonic() + _PROBE_INTERVAL_SECONDS


@dataclass
class _QuarantinedGpu:
    fault: str
    confirmed: bool
    probe_due: float


class Quarantine:
    """One slow call or one killed child is not yet a broken GPU. A probe follows at once, and its failure confirms."""

    def __init__(self, second_chance: bool) -> None:
        self._second_chance = second_chance
        self._gpus: dict[int, _QuarantinedGpu] = {}
        self._released_at: dict[int, float] = {}

    def indices(self) -> Collection[int]:
        return self._gpus.keys()

    def faults(self) -> dict[int, str | None]:
        """Returns each GPU's fault by index, or None for a fault that is not yet confirmed."""
        return {index: gpu.fault if gpu.confirmed else None for index, gpu in self._gpus.items()}

    def failed(self, index: int, fault: str) -> None:
        now = time.monotonic()
        relapsed = index in self._released_at and now - self._released_at[index] < _RELAPSE_WINDOW_SECONDS
        confirmed = index in self._gpus or relapsed or fault in _DEFINITE_FAULTS or not self._second_chance
        if confirmed and self.faults().get(index) != fault:
            log.info("GPU %d is set aside (%s), and is tried again every %d s", index, fault, _PROBE_INTERVAL_SECONDS)
        self._gpus[index] = _QuarantinedGpu(fault, confirmed, next_probe() if confirmed else now)

    def confirm(self, index: int) -> None:
        if index in self._gpus and not self._gpus[index].confirmed:
            self.failed(index, self._gpus[index].fault)

    def postpone(self) -> None:
        for gpu in self._gpus.values():
            gpu.probe_due = next_probe()

    def hasten(self) -> None:
        for gpu in self._gpus.values():
            gpu.probe_due = 0

    def due(self) -> list[int]:
        return [index for index, gpu in self._gpus.items() if gpu.probe_due <= time.monotonic()]

    def release(self, index: int) -> None:
        if self.faults().get(index):
            log.info("GPU %d answers again", index)
        self._gpus.pop(index, None)
        self._released_at[index] = time.monotonic()

    def clear(self) -> None:
        self._gpus.clear()
