"""Names the jobs that a fault of the machine hit, which have often died by the time that it is read."""

from msgspec import structs

from gpuwatch.detect.lookups import bystanders
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.bystanders import merged_bystanders
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Bystander
from gpuwatch.model.gpu import Allocation
from gpuwatch.model.kinds import traits_of

# A job can be gone from its GPU a sample or two before the Xid that killed it is read.
_LEFT_WITHIN_SECONDS = 10


class JobsHit:
    """Fills in `at_risk` for the kinds that have the trait `hits_jobs`. Their alerts then keep those jobs."""

    def __init__(self) -> None:
        # By GPU: its last known allocations with the snapshot that knows their owners, and the jobs that just left.
        self._latest: dict[str, tuple[AttributedSnapshot, tuple[Allocation, ...]]] = {}
        self._left: list[tuple[float, str, Bystander]] = []

    def apply(self, attributed: AttributedSnapshot, evaluation: Evaluation) -> Evaluation:
        self._follow_jobs(attributed)
        return Evaluation([self._with_jobs(condition) for condition in evaluation.conditions], evaluation.unknown)

    def _follow_jobs(self, attributed: AttributedSnapshot) -> None:
        now = attributed.moment.now
        self._left = [entry for entry in self._left if now - entry[0] <= _LEFT_WITHIN_SECONDS]
        for gpu in attributed.snapshot.gpus:
            if gpu.allocations is None:  # an unreadable GPU keeps the jobs that it last had
                continue
            if gpu.uuid in self._latest and not attributed.moment.after_gap:
                before, allocations = self._latest[gpu.uuid]
                pids = {allocation.pid for allocation in gpu.allocations}
                if gone := [allocation for allocation in allocations if allocation.pid not in pids]:
                    self._left += [(now, gpu.uuid, job) for job in bystanders(before, gone)]
            self._latest[gpu.uuid] = attributed, gpu.allocations

    def _with_jobs(self, condition: Condition) -> Condition:
        finding = condition.finding
        if finding.severity == "info" or not traits_of(finding.kind).hits_jobs:
            return condition
        uuids = finding.gpu_uuids or tuple(self._latest)  # with no GPUs, it is about the whole node
        jobs = [job for uuid in uuids if uuid in self._latest for job in bystanders(*self._latest[uuid])]
        left = [job for _, uuid, job in self._left if uuid in uuids]
        return structs.replace(condition, finding=structs.replace(finding, at_risk=merged_bystanders(jobs, left)))
