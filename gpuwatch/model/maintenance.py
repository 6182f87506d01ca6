"""The ways in which people and schedulers take a node out of service."""

from typing import Literal

from msgspec import Struct


class Maintenance(Struct, frozen=True, kw_only=True):
    """A time during which some nodes are silenced and not offered."""

    id: str
    nodes: str  # names, wildcards or a host list
    reason: str
    author: str
    starts_at: float
    ends_at: float
    state: Literal["planned", "active", "ended"]


class SchedulerDrain(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Slurm or Kubernetes starts no new job on the node."""

    scheduler: Literal["slurm", "kubernetes"]
    state: str  # drained, down, failing, reserved for maintenance, awaiting a reboot, or cordoned
    reason: str | None = None

    def describe(self) -> str:
        return f"{self.state} in {self.scheduler.capitalize()}" + (f": {self.reason}" if self.reason else "")
