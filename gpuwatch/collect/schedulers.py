"""Polls the schedulers in the background and caches their answers, so that a slow one never delays a sample."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from gpuwatch.collect import procfs
from gpuwatch.collect.containers import ContainerSource
from gpuwatch.collect.kubelet import KubeletSource
from gpuwatch.collect.slurm import SlurmSource
from gpuwatch.config.settings import Settings
from gpuwatch.model.process import Process
from gpuwatch.model.schedulers import SchedulerFacts
from gpuwatch.ownership.cgroups import read_cgroup

log = logging.getLogger(__name__)

Fact = TypeVar("Fact", covariant=True)
_MIN_POLL_SECONDS = 1  # even when jobs change at every sample, since the kubelet rate-limits its callers
# Slurm's step daemons outlive a job's processes by a few seconds. For this long after those have left the GPUs, the
# daemons are looked for every second, so that the job is not charged for a whole poll more than it ran.
_SLURM_WIND_DOWN_SECONDS = 10


class SchedulerSource(Protocol[Fact]):
    name: str
    poll_seconds: float  # the time between readings while the set of jobs stays the same

    def is_present(self) -> bool: ...

    def job_of(self, process: Process) -> str | None:
        """The id of the process's job, if that is one of this source's."""

    def read(self, processes: Sequence[Process]) -> tuple[tuple[Fact, ...], bool]:
        """Returns the facts, and whether they are complete. The call may be slow."""


class _SchedulerPoller(Generic[Fact]):
    """Each source has a thread of its own, so that one that hangs holds up no other."""

    def __init__(
        self, source: SchedulerSource[Fact], after_read: Callable[[], None] = lambda: None, wind_down_seconds: float = 0
    ) -> None:
        self._source, self._after_read = source, after_read
        self._wind_down_seconds, self._winding_down_until = wind_down_seconds, 0.0
        self._jobs: dict[str, Process] = {}
        self._wake = threading.Event()
        self._closed = threading.Event()
        self.latest: tuple[tuple[Fact, ...], bool] = (), not source.is_present()
        self.name = source.name
        threading.Thread(target=self._run, name=f"watch-{source.name}", daemon=True).start()

    def update(self, processes: Sequence[Process]) -> None:
        earlier = self._jobs
        self._jobs = {job: process for process in processes if (job := self._source.job_of(process))}
        if earlier.keys() - self._jobs.keys():
            self._winding_down_until = time.monotonic() + self._wind_down_seconds
        if self._jobs.keys() != earlier.keys():
            self._wake.set()

    def close(self) -> None:
        self._closed.set()
        self._wake.set()

    def _run(self) -> None:
        failed = False
        while not self._closed.is_set():
            self._wake.clear()
            try:
                self.latest = self._source.read(list(self._jobs.values()))
                self._after_read()
            except Exception:
                if not failed:
                    log.exception("reading %s failed", self.name)
                failed, self.latest = True, (self.latest[0], False)
            if not self._closed.wait(_MIN_POLL_SECONDS) and time.monotonic() >= self._winding_down_until:
                self._wake.wait(self._source.poll_seconds)


class SchedulerWatcher:
    def __init__(self, settings: Settings) -> None:
        self.slurm_source = SlurmSource(settings.slurm)
        self._slurm = _SchedulerPoller(self.slurm_source, self.slurm_source.read_drain, _SLURM_WIND_DOWN_SECONDS)
        self._kubelet_source = KubeletSource(settings.kubernetes, settings.agent.node_name)
        self._kubelet = _SchedulerPoller(self._kubelet_source)
        self._containers = _SchedulerPoller(ContainerSource(settings.containers))
        self._pollers = (self._slurm, self._kubelet, self._containers)
        own = procfs.read_cgroup_path(os.getpid())
        self._own_cgroup = own if read_cgroup(own) else None

    def facts(self, processes: Sequence[Process]) -> SchedulerFacts:
        """What is known so far. It never waits: a job that is new in `processes` is in a later answer."""
        for poller in self._pollers:
            poller.update(processes)
        (jobs, slurm_known), (pods, kubelet_known) = self._slurm.latest, self._kubelet.latest
        known = {self._slurm.name: slurm_known, self._kubelet.name: kubelet_known}
        return SchedulerFacts(
            slurm_jobs=jobs,
            pods=pods,
            containers=self._containers.latest[0],
            unknown=tuple(name for name in known if not known[name]),
            own_cgroup=self._own_cgroup,
            cordoned=self._kubelet_source.cordoned,
            slurm_drain=self.slurm_source.drain,
        )

    def close(self) -> None:
        for poller in self._pollers:
            poller.close()
