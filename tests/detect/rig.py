"""Builds snapshots, and plays them through the real pipeline."""

from msgspec.structs import replace

from benchmarks.synthetic import START, card, detectors_in, process
from gpuwatch.config.settings import Settings
from gpuwatch.model.gpu import Allocation
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.node import Pipeline
from gpuwatch.text import GIB

KINDS = {kind for detector in detectors_in("memory", "health") for kind in detector.kinds}


def holding(pid, gib, utilization=50, **fields):
    return Allocation(pid=pid, memory_used=int(gib * GIB), sm_utilization=utilization, **fields)


def gpu(*allocations, index=0, gib=80, **fields):
    return replace(card(index, gib * GIB, list(allocations)), **fields)


def node(*gpus, processes=None, **fields):
    """A snapshot with no time yet. Each pid is a job of its own, and pid 200 is user2's."""
    if processes is None:
        pids = {allocation.pid for gpu in gpus for allocation in gpu.allocations or ()}
        processes = [process(pid, f"user{pid // 100}") for pid in sorted(pids)]
    return Snapshot(time=0, gpus=gpus, processes=tuple(processes), **fields)


class Rig:
    def __init__(self, interval=2, **sections):
        self.settings, self.interval = Settings(**sections), interval
        self.pipeline = Pipeline("node-01", self.settings)
        self.now, self.clock_offset = 0, 0
        self.changes, self.postmortems, self._firing = [], [], []

    def play(self, seconds, snapshot):
        """`snapshot` may be a function of the seconds since the rig began. At least one sample is taken."""
        end = self.now + seconds
        while True:
            shown = snapshot(self.now) if callable(snapshot) else snapshot
            step = self.pipeline.step(replace(shown, time=START + self.now + self.clock_offset))
            assert not self.pipeline.detector_failures
            self.changes += [alert for alert in step.changes if alert.kind in KINDS]
            self.postmortems += step.postmortems
            self._firing = step.firing
            self.now += self.interval
            if self.now >= end:
                return self

    def restart(self, down_for=0):
        self.pipeline = Pipeline("node-01", self.settings, self._firing, self.pipeline.checkpoint())
        self.now += down_for

    @property
    def firing(self):
        return [alert for alert in self._firing if alert.kind in KINDS]

    @property
    def alert(self):
        (only,) = self.firing
        return only

    @property
    def story(self):
        return [(alert.kind, alert.state, alert.severity) for alert in self.changes]
