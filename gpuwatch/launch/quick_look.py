"""Findings about processes that end before an alert would have fired."""

from collections import deque
from collections.abc import Collection

from msgspec import Struct

from gpuwatch.config.settings import Settings
from gpuwatch.detect.clock import SteadyClock
from gpuwatch.detect.placement.glance import glance
from gpuwatch.detect.stack.detector import StackDetector
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.finding import Finding
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.resolve import Ownership

_SCENES = 5  # what a glance looks back on
_VOTES = 5  # enough that one sample in the middle of a start or an exit is outvoted

Place = tuple[int, str]  # a pid on a GPU


class _Suspicion(Struct):
    finding: Finding
    places: set[Place]
    votes: deque[bool]  # whether it held, in the last samples that showed its processes there


class QuickLook:
    """A program that is starting often looks like a stray for a while, so what counts is how a process ends up."""

    def __init__(self, node: str, settings: Settings) -> None:
        self._settings = settings
        self._clock = SteadyClock()
        self._ownership = Ownership(node, settings)
        self._stack = StackDetector(settings)
        self._scenes: deque[AttributedSnapshot] = deque(maxlen=_SCENES)
        self._worked: set[Place] = set()
        self._open: dict[str, _Suspicion] = {}
        self._settled: dict[str, Finding] = {}

    def observe(self, snapshot: Snapshot, ours: Collection[int]) -> None:
        attributed = self._ownership.attributed(snapshot, self._clock.advance(snapshot))
        self._scenes.append(attributed)
        if not snapshot.gpus or not (ours or self._open):
            return
        work = {(a.pid, gpu.uuid): a.sm_utilization for gpu in snapshot.gpus for a in gpu.allocations or ()}
        self._worked = {place for place, share in work.items() if share or place in self._worked}
        misfits = [condition.finding for condition in self._stack.observe(attributed).conditions]
        holding = set()
        for finding in [*glance(self._scenes, self._settings), *misfits]:
            places = {(pid, uuid) for pid in finding.pids if pid in ours for uuid in finding.gpu_uuids}
            if places - self._worked if finding.kind == "stray_context" else places:
                earlier = self._open.get(finding.key)
                votes = earlier.votes if earlier else deque(self._earlier_sightings(places), maxlen=_VOTES)
                self._open[finding.key] = _Suspicion(finding, places, votes)
                holding.add(finding.key)
        for key, suspicion in list(self._open.items()):
            if suspicion.places & work.keys():
                suspicion.votes.append(key in holding)
            else:
                self._settle(key)

    def findings(self) -> list[Finding]:
        for key in list(self._open):
            self._settle(key)
        return list(self._settled.values())

    def _earlier_sightings(self, places: set[Place]) -> list[bool]:
        """A vote against, for each earlier attributed snapshot in which the process was there and nothing was wrong."""
        earlier = [attributed.snapshot.gpus for attributed in self._scenes][:-1]
        return [False for gpus in earlier if any((a.pid, g.uuid) in places for g in gpus for a in g.allocations or ())]

    def _settle(self, key: str) -> None:
        suspicion = self._open.pop(key)
        known = self._settled.get(key)
        if 2 * sum(suspicion.votes) >= len(suspicion.votes) and (known is None or known.severity == "info"):
            self._settled[key] = suspicion.finding
