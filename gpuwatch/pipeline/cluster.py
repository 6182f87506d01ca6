"""The cluster's pipeline: what the nodes reported, cluster detectors, lifecycle."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct, structs

from gpuwatch.alerts.lifecycle import Lifecycle
from gpuwatch.config.settings import Settings
from gpuwatch.detect.clock import SteadyClock
from gpuwatch.detect.cluster import DETECTORS
from gpuwatch.detect.engine import Engine
from gpuwatch.model.cluster import ClusterNode, ClusterSnapshot
from gpuwatch.model.finding import Alert

EVALUATION_INTERVAL_SECONDS = 1


class ClusterStep(Struct, frozen=True):
    """All that follows from one evaluation of the cluster."""

    time: float
    changes: list[Alert]
    firing: list[Alert]


class ClusterPipeline:
    def __init__(self, settings: Settings, firing: Iterable[Alert] = ()) -> None:
        """`firing` are the hub's alerts from before a restart, which keep their ids."""
        self._engine = Engine(settings, DETECTORS)
        self._lifecycle = Lifecycle(None, firing)
        self._clock = SteadyClock(intervals=[EVALUATION_INTERVAL_SECONDS])
        self._listening_since: float | None = None

    @property
    def detector_failures(self) -> Counter[str]:
        return self._engine.failures

    def step(
        self, nodes: Sequence[ClusterNode], time: float, now: float, refused_at: Mapping[str, float] | None = None
    ) -> ClusterStep:
        """`time` is in Unix seconds, and `now` is on the monotonic scale that the nodes' times use."""
        moment = structs.replace(self._clock.advance_to(now), now=now)
        if self._listening_since is None or moment.after_gap:
            self._listening_since = now
        firing = self._lifecycle.firing
        cluster = ClusterSnapshot(
            moment=moment,
            nodes=nodes,
            listening_since=self._listening_since,
            firing=firing,
            refused_at=refused_at or {},
        )
        changes = self._lifecycle.step(self._engine.observe(cluster), moment, time)
        return ClusterStep(time, changes, self._lifecycle.firing)

    def retire(self, node: str) -> None:
        self._lifecycle.forget(node)

    def reconfigure(self, settings: Settings) -> None:
        self._engine.reconfigure(settings)
