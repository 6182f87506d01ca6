"""A job that has little room left, beside the steps in which its memory has been rising. Sizes are MiB.

Real OOMs are seldom leaks. A caching allocator ratchets up whenever a batch is the largest so far, sits level, and
then one request fails. Nothing says when, so this is never a warning.
"""

import math

from msgspec import Struct

from gpuwatch.detect.memory.history import MemoryHistory, min_rise
from gpuwatch.model.attributed import Moment

# Steps count once the process has run kernels for this long. Before that it is taking its working set.
_WARM_UP_SECONDS = 90
# A larger step is a pool that JAX or vLLM claims up front, or a new model, so warm-up begins again.
_MAX_STEP_POOL_FRACTION = 0.3
# Headroom is low below this many of the largest step. On real runs, anything from 1.5 to 4 marks the same OOMs.
_MIN_HEADROOM_STEPS = 2.5
# Headroom is measured at the highest reading in this time, so that memory that swings does not make the alert flap.
_PEAK_WINDOW_SECONDS = 600


class Steps(Struct, array_like=True):
    """The rises of a process's all-time peak since it warmed up."""

    worked_for: float = 0
    largest: int = 0

    def add(self, moment: Moment, rise: int, worked: bool, pool_size: float, after_gap: bool) -> None:
        if rise > _MAX_STEP_POOL_FRACTION * pool_size:
            self.worked_for = self.largest = 0
        elif self.worked_for <= _WARM_UP_SECONDS:
            self.worked_for += moment.observed if worked else 0
        elif not after_gap:  # a rise across a gap in the samples may have been any number of steps
            self.largest = max(self.largest, rise if rise >= min_rise(pool_size) else 0)

    def low_headroom(self, history: MemoryHistory, size: int, free: float, now: float) -> float | None:
        """What the pool has free when the process is at its recent peak, if that is low."""
        if not self.largest:
            return None
        lately = history.extremes(now - _PEAK_WINDOW_SECONDS, math.inf)
        left = max(0, free + size - max(size, lately.high if lately else 0))
        return left if left < _MIN_HEADROOM_STEPS * self.largest else None
