"""This node's latest sample, and whether it still describes the present."""

import time

from gpuwatch.config.settings import CurrentSettings
from gpuwatch.model.gpu_sizes import GpuSize
from gpuwatch.server.cluster import Cluster, LiveNode
from gpuwatch.text import format_duration

# Quarantining a hung GPU takes a few NVML deadlines, during which no new sample arrives.
_MAX_SAMPLE_DELAY_SECONDS = 30


class LatestSample:
    def __init__(self, node: str, cluster: Cluster, settings: CurrentSettings) -> None:
        self.node, self._cluster, self._settings = node, cluster, settings
        self.taken_at: float | None = None  # by the monotonic clock
        self.cluster_gpu_sizes: tuple[GpuSize, ...] = ()  # from the hub's latest receipt, for the next sample

    def get(self) -> LiveNode | None:
        return self._cluster.get(self.node)

    def is_stale(self) -> bool:
        max_age = 2 * self._settings.value.agent.interval + _MAX_SAMPLE_DELAY_SECONDS
        return self.taken_at is not None and time.monotonic() - self.taken_at > max_age

    def not_ready(self) -> str | None:
        """Why the agent's data cannot be relied on, or None."""
        live = self.get()
        if self.taken_at is None or live is None or live.report is None:
            return "The first sample has not been taken yet."
        if self.is_stale():
            return f"The latest sample is {format_duration(time.monotonic() - self.taken_at)} old."
        return None if live.report.is_released else live.report.blindness  # a release is meant, and is no outage
