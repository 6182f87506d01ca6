"""The host's memory, boot and clock."""

import re
import time

from gpuwatch.collect.procfs import PROC, read_file, read_text

# A smaller difference may only mean that this thread was descheduled between reading the two clocks.
_MIN_CLOCK_STEP_SECONDS = 0.5


def read_boot_id() -> str | None:
    return read_text(f"{PROC}/sys/kernel/random/boot_id").strip() or None


def read_host_memory() -> tuple[int | None, int | None]:
    """Total and available bytes."""
    kibibytes = dict(re.findall(rb"Mem(Total|Available): +(\d+) kB", read_file(f"{PROC}/meminfo", 256) or b""))
    total, available = (int(kibibytes[name]) * 1024 if name in kibibytes else None for name in (b"Total", b"Available"))
    return total, available


class WallClock:
    """Detects steps of the wall clock by its offset from CLOCK_BOOTTIME, which slewing and suspends leave alone."""

    def __init__(self) -> None:
        self._offset: float | None = None

    def read(self) -> tuple[float, float]:
        """The time, and how far it was stepped since the last call."""
        now = time.time()
        previous, self._offset = self._offset, now - time.clock_gettime(time.CLOCK_BOOTTIME)
        step = 0 if previous is None else self._offset - previous
        return round(now, 3), round(step, 3) if abs(step) >= _MIN_CLOCK_STEP_SECONDS else 0
