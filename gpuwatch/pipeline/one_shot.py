"""Evaluates a node from a few samples or one pasted table, for the commands that cannot wait for alerts to fire."""

from collections import deque
from collections.abc import Collection, Iterable

from msgspec import Struct, structs

from gpuwatch.alerts.inhibition import without_symptoms
from gpuwatch.alerts.lifecycle import open_alert
from gpuwatch.alerts.search import harm
from gpuwatch.config.settings import Settings
from gpuwatch.detect import placement
from gpuwatch.detect.clock import SteadyClock
from gpuwatch.detect.engine import Engine
from gpuwatch.detect.health.jobs_hit import JobsHit
from gpuwatch.detect.node import DETECTORS
from gpuwatch.detect.sanity import plausible
from gpuwatch.model.attributed import AttributedSnapshot, Moment
from gpuwatch.model.finding import Finding
from gpuwatch.model.kinds import KINDS
from gpuwatch.model.report import NodeReport
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.resolve import Ownership
from gpuwatch.pipeline.reporting import Reporter

ONE_SHOT_KINDS = frozenset(name for name, kind in KINDS.items() if kind.one_shot)
# The placement rules look back on this many samples, which is all that `status` takes.
_MAX_RECENT_SAMPLES = 5


class OneShotResult(Struct, frozen=True):
    report: NodeReport
    findings: list[Finding]  # the most harmful first, without those that are symptoms of another


class OneShotCheck:
    """Finds the given kinds by the agent's rules, without the alert lifecycle: a finding counts as soon as it holds."""

    def __init__(self, settings: Settings, kinds: Collection[str] = ONE_SHOT_KINDS) -> None:
        self._settings, self._kinds = settings, set(kinds)
        self._clock = SteadyClock()
        self._ownership = Ownership(settings.agent.node_name, settings)
        self._jobs_hit = JobsHit()
        self._reporter = Reporter()
        self._recent: deque[AttributedSnapshot] = deque(maxlen=_MAX_RECENT_SAMPLES)
        from_detectors = self._kinds - placement.ONE_SHOT_KINDS
        self._engine = Engine(settings, [one for one in DETECTORS if from_detectors.intersection(one.kinds)])

    def observe(self, snapshot: Snapshot, *, lasted: float = 0) -> OneShotResult:
        """With `lasted`, the detectors judge the snapshot as if nothing had changed for that many seconds."""
        snapshot = plausible(snapshot)
        attributed = self._ownership.attributed(snapshot, self._clock.advance(snapshot))
        self._recent.append(attributed)
        evaluation = self._jobs_hit.apply(attributed, self._engine.observe(attributed))
        if lasted:
            later = structs.replace(attributed, moment=Moment(attributed.moment.now + lasted, elapsed=lasted))
            evaluation = self._jobs_hit.apply(later, self._engine.observe(later))
        findings = [condition.finding for condition in evaluation.conditions]
        if self._kinds & placement.ONE_SHOT_KINDS:
            findings += placement.one_shot_findings(self._recent, self._settings)
        findings = [finding for finding in findings if finding.kind in self._kinds]
        findings = [finding for finding in findings if not self._settings.overrides.turn_off(finding)]
        findings.sort(key=lambda finding: harm(open_alert(finding, attributed.node, snapshot.time)))
        return OneShotResult(self._reporter.report(attributed), without_symptoms(findings))


def check_once(
    snapshots: Iterable[Snapshot], settings: Settings, kinds: Collection[str] = ONE_SHOT_KINDS, *, lasted: float = 0
) -> OneShotResult:
    """The result as of the last of the snapshots, of which there must be at least one."""
    check = OneShotCheck(settings, kinds)
    *_, result = (check.observe(snapshot, lasted=lasted) for snapshot in snapshots)
    return result
