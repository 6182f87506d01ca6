"""A snapshot with its owners worked out: the input of a node's detectors."""

from collections.abc import Sequence

from msgspec import Struct

from gpuwatch.model.finding import Alert
from gpuwatch.model.gpu_sizes import GpuSize
from gpuwatch.model.host_use import JobHostUse
from gpuwatch.model.job import Owner, Reservation
from gpuwatch.model.process import Process
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.model.unaccounted import Unaccounted


class Moment(Struct, frozen=True):
    """A snapshot's place in time. Rules measure with this, never with the wall clock."""

    now: float  # seconds on a scale that never goes back, and carries on across restarts
    elapsed: float = 0  # since the previous snapshot; 0 for the first
    # Samples are missing before this one, or the clock jumped: nobody saw what happened during `elapsed`.
    after_gap: bool = False

    @property
    def observed(self) -> float:
        """The seconds since the previous snapshot, or 0 if samples are missing."""
        return 0 if self.after_gap else self.elapsed


class AttributedSnapshot(Struct, frozen=True, kw_only=True):
    node: str
    moment: Moment
    snapshot: Snapshot
    processes: dict[int, Process]  # the snapshot's, by pid; a hidden or vanished process is absent
    owners: dict[int, Owner]  # for every pid that has an allocation
    unaccounted: Sequence[Unaccounted] = ()  # the GPUs with memory or pids that no visible process accounts for
    reservations: tuple[Reservation, ...] = ()
    only_for: dict[str, str] = {}  # as in NodeReport
    host_use: tuple[JobHostUse, ...] = ()
    firing: Sequence[Alert] = ()  # the node's own alerts, as of the previous snapshot
    cluster_gpu_sizes: tuple[GpuSize, ...] = ()  # what the hub last said that the cluster has
