"""Findings about processes that end before an alert would have fired."""

from collections import deque
from collections.abc import Collection

from msgspec import Struct

from gpuwatch.config.settings import Settings
from gpuwatch.model.finding import Finding
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.pipeline.one_shot import OneShotCheck

_KINDS = ("stray_context", "unassigned_gpu", "arch_unsupported", "driver_too_old")
# A finding must hold in half of a process's last samples, so that one taken during its start or exit cannot decide.
_DECIDING_SAMPLES = 5

PidOnGpu = tuple[int, str]


class _BriefFinding(Struct):
    finding: Finding
    contexts: set[PidOnGpu]
    held: deque[bool]  # whether the finding held, in the last samples that showed those contexts


class ShortLivedFindings:
    """A program that is starting often looks like a stray for a while, so a process is judged by its last samples."""

    def __init__(self, settings: Settings) -> None:
        self._check = OneShotCheck(settings, _KINDS)
        self._earlier: deque[set[PidOnGpu]] = deque(maxlen=_DECIDING_SAMPLES - 1)  # each sample's contexts
        self._worked: set[PidOnGpu] = set()
        self._candidates: dict[str, _BriefFinding] = {}
        self._confirmed: dict[str, Finding] = {}

    def observe(self, snapshot: Snapshot, our_pids: Collection[int]) -> None:
        findings = self._check.observe(snapshot).findings
        if not snapshot.gpus:
            return
        present = {(a.pid, gpu.uuid): a.sm_utilization for gpu in snapshot.gpus for a in gpu.allocations or ()}
        self._worked = {context for context, utilization in present.items() if utilization or context in self._worked}
        holding = set()
        for finding in findings:
            contexts = {(pid, uuid) for pid in finding.pids if pid in our_pids for uuid in finding.gpu_uuids}
            if not contexts or (finding.kind == "stray_context" and contexts <= self._worked):
                continue
            # Each earlier sample that showed these contexts without the finding counts against a new candidate.
            against = deque((False for sample in self._earlier if sample & contexts), maxlen=_DECIDING_SAMPLES)
            known = self._candidates.get(finding.key)
            self._candidates[finding.key] = _BriefFinding(finding, contexts, known.held if known else against)
            holding.add(finding.key)
        for key, candidate in list(self._candidates.items()):
            if candidate.contexts & present.keys():
                candidate.held.append(key in holding)
            else:
                self._decide(key)
        self._earlier.append(set(present))

    def findings(self) -> list[Finding]:
        for key in list(self._candidates):
            self._decide(key)
        return list(self._confirmed.values())

    def _decide(self, key: str) -> None:
        candidate, known = self._candidates.pop(key), self._confirmed.get(key)
        mostly_held = 2 * sum(candidate.held) >= len(candidate.held)
        if mostly_held and (known is None or known.severity == "info"):
            self._confirmed[key] = candidate.finding
