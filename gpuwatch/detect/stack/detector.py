"""arch_unsupported and driver_too_old: a process whose CUDA libraries do not fit its card or the driver."""

from msgspec import Struct

from gpuwatch.detect.base import Detector, subject
from gpuwatch.detect.stack.compatibility import Incompatibility, incompatibilities
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Finding
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.job import Job
from gpuwatch.ownership.launchers import program_of

# A process gets this long to load its other libraries and run a kernel before it is reported.
_PENDING_SECONDS = 15


class MismatchedProcess(Struct):
    """A process whose libraries do not fit one GPU."""

    kinds: list[str]
    has_worked: bool = False


class StackState(Struct):
    suspects: dict[str, MismatchedProcess] = {}


class StackDetector(Detector[StackState]):
    name = "stack"
    kinds = ("arch_unsupported", "driver_too_old")
    state_type = StackState

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        evaluation, before = Evaluation(), self.state.suspects
        self.state.suspects = {}
        for gpu in attributed.snapshot.gpus:
            if gpu.allocations is None:
                evaluation.unknown |= {(kind, gpu.uuid) for kind in self.kinds}
                self.state.suspects |= {key: one for key, one in before.items() if key.startswith(gpu.uuid)}
            else:
                self._observe_gpu(attributed, gpu, before, evaluation)
        return evaluation

    def _observe_gpu(
        self, attributed: AttributedSnapshot, gpu: Gpu, before: dict[str, MismatchedProcess], evaluation: Evaluation
    ) -> None:
        snapshot = attributed.snapshot
        by_job: dict[tuple[str, Job], list[tuple[int, Incompatibility, MismatchedProcess]]] = {}
        for allocation in gpu.allocations or ():
            process, owner = attributed.processes.get(allocation.pid), attributed.owners.get(allocation.pid)
            if process is None or owner is None or owner.ignored or allocation.kind == "graphics":
                continue
            key = f"{gpu.uuid}|{process.identity}"
            if process.libraries is None:
                if key in before:
                    self.state.suspects[key] = before[key]
                    evaluation.unknown |= {(kind, gpu.uuid) for kind in before[key].kinds}
                continue
            problems = incompatibilities(
                process.libraries, gpu.compute_capability, snapshot.driver_version, snapshot.cuda_version
            )
            if problems:
                has_worked = _is_working(gpu, allocation) or (key in before and before[key].has_worked)
                suspect = self.state.suspects[key] = MismatchedProcess(
                    [problem.kind for problem in problems], has_worked
                )
                for problem in problems:
                    by_job.setdefault((problem.kind, owner.job), []).append((process.pid, problem, suspect))
        evaluation.conditions += [
            Condition(_finding(attributed, gpu, found), _PENDING_SECONDS) for found in by_job.values()
        ]


def _is_working(gpu: Gpu, allocation: Allocation) -> bool:
    if allocation.sm_utilization is None:
        return bool(gpu.utilization)  # this may be a neighbour's work, but a false warning would cost more
    return allocation.sm_utilization > 0


def _finding(
    attributed: AttributedSnapshot, gpu: Gpu, found: list[tuple[int, Incompatibility, MismatchedProcess]]
) -> Finding:
    pid, problem, suspect = max(found, key=lambda one: one[1].fatal and not one[2].has_worked)
    failing = problem.fatal and not suspect.has_worked
    card = f"GPU {gpu.index} ({gpu.name})" if gpu.name else f"GPU {gpu.index}"
    working = ("it has run kernels here, so at least part of it works",) if suspect.has_worked else ()
    return Finding(
        kind=problem.kind,
        severity="warning" if failing else "info",
        confidence="high" if failing else "medium",
        **subject(attributed, [gpu], [pid for pid, _, _ in found]),
        summary=f"{program_of(attributed.processes[pid].command)} on {card} {problem.clause}.",
        evidence=(*problem.evidence, *working),
        fix=problem.fix,
    )
