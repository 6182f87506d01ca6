"""Chooses between stray_context and unassigned_gpu, so that a job on a wrong GPU gets one alert and not both."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct, field

from gpuwatch.config.settings import Settings
from gpuwatch.detect.base import Detector
from gpuwatch.detect.placement import stray_context, unassigned_gpu
from gpuwatch.detect.placement.activity import Activity, Context, ContextIndex
from gpuwatch.detect.placement.conditions import holding, unreadable
from gpuwatch.detect.placement.footprint import Stray, StrayFinder
from gpuwatch.detect.placement.neighbours import is_nearly_full, neighbours_of
from gpuwatch.detect.placement.unassigned_gpu import UnassignedUse
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.contexts import MAX_CONTEXT_BYTES
from gpuwatch.model.evaluation import Evaluation
from gpuwatch.model.finding import Finding

# A neighbour's memory rises and falls. It counts as at risk for this long after the card was nearly full, so that the
# severity does not flap.
_LOW_MEMORY_HOLD_SECONDS = 600


class Reported(Struct):
    """What has been reported about one job on one GPU."""

    as_unassigned: bool = field(default=False, name="trespassing")
    low_memory_at: float | None = field(default=None, name="squeezed_at")


class _State(Struct):
    activity: Activity = field(default_factory=Activity)
    reports: dict[str, Reported] = field(default_factory=dict, name="cases")


class Misplacement(Detector[_State]):
    name = "misplacement"
    kinds = (stray_context.KIND, unassigned_gpu.KIND)
    state_type = _State

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        settings = self.settings.placement
        layout = self.state.activity.observe(attributed)
        earlier = dict(self.state.reports)
        findings = list(misplacements(layout, self.settings, self.state.reports))
        unknown = unreadable(attributed, self.kinds)
        if self.state.activity.observed < settings.misplaced_after:
            unknown |= {(kind, None) for kind in self.kinds}
        for context in layout.contexts:
            key = _job_on_gpu(context)
            if key in earlier and key not in self.state.reports and _lacks_facts(context, attributed):
                self.state.reports[key] = earlier[key]
                unknown |= {(kind, context.gpu.uuid) for kind in self.kinds}
        return Evaluation([holding(finding, attributed, settings) for finding in findings], unknown)


def _lacks_facts(context: Context, attributed: AttributedSnapshot) -> bool:
    if context.allocation.memory_used is None:
        return True
    kind, grant = context.owner.job.kind, context.owner.grant
    return kind in attributed.snapshot.schedulers.unknown and (grant is None or grant.source != kind)


def misplacements(
    layout: ContextIndex, settings: Settings, reports: dict[str, Reported], one_shot: bool = False
) -> Iterator[Finding]:
    """One finding for each job and GPU. `reports` carries what must last from one snapshot to the next."""
    strays: dict[str, list[Stray]] = defaultdict(list)
    for stray in StrayFinder(layout, settings, one_shot).strays():
        strays[_job_on_gpu(stray.context)].append(stray)
    unassigned_uses: dict[str, list[UnassignedUse]] = defaultdict(list)
    for use in unassigned_gpu.unassigned_uses(layout, settings, one_shot):
        unassigned_uses[_job_on_gpu(use.context)].append(use)
    for key in reports.keys() - strays.keys() - unassigned_uses.keys():
        del reports[key]
    for key in sorted(strays.keys() | unassigned_uses.keys()):
        reported = reports.setdefault(key, Reported())
        idle = [stray for stray in strays[key] if not stray.doubtful] or strays[key]
        outside = [use for use in unassigned_uses[key] if not use.doubtful] or unassigned_uses[key]
        reported.as_unassigned = _is_unassigned_use(reported, idle, outside)
        if reported.as_unassigned or not idle:
            at_risk = _jobs_at_risk(reported, [use.context for use in outside], layout)
            yield unassigned_gpu.unassigned_finding(outside, at_risk, layout)
        else:
            yield stray_context.stray_finding(
                idle, _jobs_at_risk(reported, [stray.context for stray in idle], layout), layout
            )


def _job_on_gpu(context: Context) -> str:
    return f"{context.gpu.uuid}|{context.owner.job.kind}:{context.owner.job.id}"


def _is_unassigned_use(reported: Reported, idle: list[Stray], outside: list[UnassignedUse]) -> bool:
    """An idle context outside the grant is a stray. Once reported as unassigned_gpu, it keeps that kind."""
    if not outside or outside[0].doubtful:
        return False
    surely_idle = {stray.context.pid for stray in idle if not stray.doubtful}
    return reported.as_unassigned or any(use.context.pid not in surely_idle for use in outside)


def _jobs_at_risk(reported: Reported, contexts: list[Context], layout: ContextIndex) -> list[list[Context]]:
    now, nearly_full = layout.attributed.moment.now, is_nearly_full(contexts)
    if not nearly_full and (reported.low_memory_at is None or now - reported.low_memory_at > _LOW_MEMORY_HOLD_SECONDS):
        return []
    neighbours = neighbours_of(contexts, layout)
    jobs = [job for job in neighbours if any(other.has_worked or other.memory > MAX_CONTEXT_BYTES for other in job)]
    if jobs and nearly_full:
        reported.low_memory_at = now
    return jobs
