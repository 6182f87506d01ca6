"""One node's pipeline: snapshot, ownership, detection, lifecycle."""

import logging
from collections import Counter
from collections.abc import Iterable

import msgspec

from gpuwatch.alerts.lifecycle import Lifecycle, Timers, gpus_observed
from gpuwatch.config.settings import Settings
from gpuwatch.decode_errors import describe_error
from gpuwatch.detect.clock import SteadyClock
from gpuwatch.detect.cluster.straggler.detector import Straggler
from gpuwatch.detect.engine import Engine
from gpuwatch.detect.health.escalation import Escalation
from gpuwatch.detect.health.jobs_hit import JobsHit
from gpuwatch.detect.node import DETECTORS
from gpuwatch.detect.postmortem.recorder import PostMortemRecorder
from gpuwatch.detect.sanity import plausible
from gpuwatch.model.attributed import AttributedSnapshot, Moment
from gpuwatch.model.cluster import ClusterNode, ClusterSnapshot
from gpuwatch.model.finding import Alert
from gpuwatch.model.gpu_sizes import GpuSize
from gpuwatch.model.postmortem import PostMortemRecord
from gpuwatch.model.report import NodeReport
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.resolve import Ownership
from gpuwatch.pipeline.reporting import Reporter

log = logging.getLogger(__name__)


class Step(msgspec.Struct, frozen=True):
    """All that follows from one snapshot."""

    report: NodeReport
    changes: list[Alert]  # of state, severity or pids
    firing: list[Alert]
    postmortems: list[PostMortemRecord]

    @property
    def time(self) -> float:
        return self.report.time


class _Checkpoint(msgspec.Struct):
    clock: SteadyClock = msgspec.field(default_factory=SteadyClock)
    timers: dict[str, Timers] = {}
    detectors: dict[str, bytes] = {}
    ownership: bytes = b""
    escalation: Escalation = msgspec.field(default_factory=Escalation)


class Pipeline:
    def __init__(
        self,
        node: str,
        settings: Settings,
        firing: Iterable[Alert] = (),
        checkpoint: bytes = b"",
        *,
        has_hub: bool = False,
    ) -> None:
        """`firing` and `checkpoint` are what an earlier run left, so that ids, timers and trends carry on.

        A hub compares the ranks of every job. Without one, the node compares its own, as a cluster of one.
        """
        saved = _read_checkpoint(checkpoint)
        self._node = node
        self._clock = saved.clock
        self._ownership = Ownership(node, settings, saved.ownership)
        self._engine = Engine(settings, DETECTORS)
        self._engine.restore(saved.detectors)
        self._cluster_engine = Engine(settings, [] if has_hub else [Straggler])
        self._jobs_hit = JobsHit()
        self._escalation = saved.escalation
        self._lifecycle = Lifecycle(node, firing, saved.timers)
        self._recorder = PostMortemRecorder()
        self._reporter = Reporter()
        self.cluster_gpu_sizes: tuple[GpuSize, ...] = ()

    @property
    def detector_failures(self) -> Counter[str]:
        return self._engine.failures + self._cluster_engine.failures

    @property
    def last_sample_time(self) -> float | None:
        return self._clock.last_time

    def step(self, snapshot: Snapshot) -> Step:
        if snapshot.is_released:
            # Nothing was read, so no detector is asked, and every alert and timer stays as it is.
            moment = self._clock.pause(snapshot)
            unread = AttributedSnapshot(node=self._node, moment=moment, snapshot=snapshot, processes={}, owners={})
            return Step(self._reporter.report(unread), [], self._lifecycle.firing, [])
        snapshot = plausible(snapshot)
        attributed = self._ownership.attributed(snapshot, self._clock.advance(snapshot))
        attributed = msgspec.structs.replace(
            attributed, firing=self._lifecycle.firing, cluster_gpu_sizes=self.cluster_gpu_sizes
        )
        # The recorder goes first: it needs the alerts that were firing when a process was last seen.
        postmortems = self._engine.attempt("postmortem", self._recorder.observe, attributed) or []
        evaluation = self._engine.observe(attributed)
        evaluation = self._engine.attempt("jobs_hit", self._jobs_hit.apply, attributed, evaluation) or evaluation
        evaluation = self._engine.attempt("escalation", self._escalation.apply, attributed, evaluation) or evaluation
        report = msgspec.structs.replace(self._reporter.report(attributed), awaited_jobs=self._recorder.awaited_jobs)
        across_gpus = self._cluster_engine.observe(_cluster_of_one(report, attributed.moment, self._lifecycle.firing))
        evaluation.conditions += across_gpus.conditions
        evaluation.unknown |= across_gpus.unknown
        changes = self._lifecycle.step(
            evaluation, attributed.moment, snapshot.time, lambda uuids: gpus_observed(uuids, evaluation, snapshot)
        )
        if self._lifecycle.omitted:
            report = msgspec.structs.replace(report, omitted_alerts=self._lifecycle.omitted)
        return Step(report, changes, self._lifecycle.firing, postmortems)

    def checkpoint(self) -> bytes:
        saved = _Checkpoint(
            self._clock, self._lifecycle.timers, self._engine.save(), self._ownership.save(), self._escalation
        )
        return msgspec.msgpack.encode(saved)

    def reconfigure(self, settings: Settings) -> None:
        self._ownership = Ownership(self._node, settings, self._ownership.save())
        self._engine.reconfigure(settings)
        self._cluster_engine.reconfigure(settings)


def _cluster_of_one(report: NodeReport, moment: Moment, firing: list[Alert]) -> ClusterSnapshot:
    now = moment.now
    node = ClusterNode(
        name=report.node, push_interval=0, last_push_at=now, last_sample_at=now, report=report, firing=firing
    )
    return ClusterSnapshot(moment=moment, nodes=[node], listening_since=0, firing=firing)


def _read_checkpoint(checkpoint: bytes) -> _Checkpoint:
    try:
        return msgspec.msgpack.decode(checkpoint, type=_Checkpoint) if checkpoint else _Checkpoint()
    except msgspec.DecodeError as error:
        log.warning(
            "timers and trends start afresh: the saved ones cannot be read (%s)", describe_error(error, _Checkpoint)
        )
        return _Checkpoint()
