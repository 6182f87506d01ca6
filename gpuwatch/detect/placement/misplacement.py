"""Chooses between stray_context and unassigned_gpu, so that a job on a wrong GPU gets one alert and not both."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct, field

from gpuwatch.config.placement import PlacementSettings
from gpuwatch.detect.base import Detector
from gpuwatch.detect.placement import stray_context, unassigned_gpu
from gpuwatch.detect.placement.activity import Activity, Context, Layout
from gpuwatch.detect.placement.conditions import holding, unreadable
from gpuwatch.detect.placement.footprint import LARGEST_CONTEXT, Footprints, Stray
from gpuwatch.detect.placement.neighbours import is_tight, neighbours_of
from gpuwatch.detect.placement.unassigned_gpu import Trespass
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Evaluation
from gpuwatch.model.finding import Finding

_SQUEEZE_REMEMBERED = 600  # a neighbour's memory rises and falls, and the severity must not follow each turn


class Case(Struct):
    """What has been said about one job on one GPU."""

    trespassing: bool = False
    squeezed_at: float | None = None


class State(Struct):
    activity: Activity = field(default_factory=Activity)
    cases: dict[str, Case] = {}


class Misplacement(Detector[State]):
    name = "misplacement"
    kinds = (stray_context.KIND, unassigned_gpu.KIND)
    state_type = State

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        settings = self.settings.placement
        layout = self.state.activity.observe(attributed)
        earlier = dict(self.state.cases)
        findings = list(misplacements(layout, settings, self.state.cases))
        unknown = unreadable(attributed, self.kinds)
        if self.state.activity.observed < settings.misplaced_after:
            unknown |= {(kind, None) for kind in self.kinds}
        for context in layout.contexts:
            key = _case_key(context)
            if key in earlier and key not in self.state.cases and _lacks_facts(context, attributed):
                self.state.cases[key] = earlier[key]
                unknown |= {(kind, context.gpu.uuid) for kind in self.kinds}
        return Evaluation([holding(finding, attributed, settings) for finding in findings], unknown)


def _lacks_facts(context: Context, attributed: AttributedSnapshot) -> bool:
    if context.allocation.memory_used is None:
        return True
    kind, grant = context.owner.job.kind, context.owner.grant
    return kind in attributed.snapshot.schedulers.unknown and (grant is None or grant.source != kind)


def misplacements(
    layout: Layout, settings: PlacementSettings, cases: dict[str, Case], brief: bool = False
) -> Iterator[Finding]:
    """One finding for each job and GPU. `cases` carries what must last from one attributed snapshot to the next."""
    strays: dict[str, list[Stray]] = defaultdict(list)
    for stray in Footprints(layout, settings, brief).strays():
        strays[_case_key(stray.context)].append(stray)
    trespasses: dict[str, list[Trespass]] = defaultdict(list)
    for trespass in unassigned_gpu.trespasses(layout, settings, brief):
        trespasses[_case_key(trespass.context)].append(trespass)
    for key in cases.keys() - strays.keys() - trespasses.keys():
        del cases[key]
    for key in sorted(strays.keys() | trespasses.keys()):
        case = cases.setdefault(key, Case())
        idle = [stray for stray in strays[key] if not stray.doubtful] or strays[key]
        outside = [trespass for trespass in trespasses[key] if not trespass.doubtful] or trespasses[key]
        case.trespassing = _trespass_says_more(case, idle, outside)
        if case.trespassing or not idle:
            victims = _victims(case, [trespass.context for trespass in outside], layout)
            yield unassigned_gpu.trespass_finding(outside, victims, layout)
        else:
            yield stray_context.stray_finding(idle, _victims(case, [stray.context for stray in idle], layout), layout)


def _case_key(context: Context) -> str:
    return f"{context.gpu.uuid}|{context.owner.job.kind}:{context.owner.job.id}"


def _trespass_says_more(case: Case, idle: list[Stray], outside: list[Trespass]) -> bool:
    """An idle context outside the grant is a stray. Once the job has been told that it trespasses, that stands."""
    if not outside or outside[0].doubtful:
        return False
    surely_idle = {stray.context.pid for stray in idle if not stray.doubtful}
    return case.trespassing or any(trespass.context.pid not in surely_idle for trespass in outside)


def _victims(case: Case, contexts: list[Context], layout: Layout) -> list[list[Context]]:
    now, tight = layout.attributed.moment.now, is_tight(contexts)
    if not tight and (case.squeezed_at is None or now - case.squeezed_at > _SQUEEZE_REMEMBERED):
        return []
    neighbours = neighbours_of(contexts, layout)
    jobs = [job for job in neighbours if any(other.has_worked or other.memory > LARGEST_CONTEXT for other in job)]
    if jobs and tight:
        case.squeezed_at = now
    return jobs
