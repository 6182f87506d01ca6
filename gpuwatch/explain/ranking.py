"""Puts causes in order, drops those that merely follow from another, and words them as findings."""

from collections.abc import Iterable, Iterator

from msgspec import structs

from gpuwatch.explain.catalog import advice
from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.document import Quote
from gpuwatch.model.finding import Confidence, Finding
from gpuwatch.model.snapshot import Snapshot

MAX_QUOTES = 8
# Proofs and errors rank alike, by which came first: a later error is usually a result of the first.
_TIER = {"proof": 0, "error": 0, "aftermath": 1, "vague": 2, "last_resort": 3, "state": 4, "warning": 5, "survived": 6}
_CONFIDENCE: dict[str, Confidence] = {"proof": "high", "error": "medium", "aftermath": "medium", "state": "medium"}


def ranked(causes: Iterable[Cause], seen: Snapshot | None) -> list[Finding]:
    all_causes = sorted(_with_late_kills_demoted(list(causes)), key=lambda cause: (_TIER[cause.weight], cause.position))
    all_causes = _causes_before_effects(all_causes)
    independent = [cause for cause in all_causes if not _is_explained(cause, all_causes)]
    groups: dict[object, list[Cause]] = {}
    for cause in independent or all_causes[:1]:
        groups.setdefault(cause.detected or cause.kind, []).append(cause)
    findings: list[Finding] = []
    candidates: list[Finding] = []
    for group in groups.values():
        primary = min(group, key=lambda cause: (_TIER[cause.weight], not cause.reasoned, cause.weight != "proof"))
        findings.append(_finding(primary, group, seen))
        if len(findings) == 1:
            candidates = list(_candidates(primary, findings[0]))
    # Candidates come straight after the cause that they compete with.
    kinds = {finding.kind for finding in findings}
    return [*findings[:1], *(one for one in candidates if one.kind not in kinds), *findings[1:]]


def _with_late_kills_demoted(causes: list[Cause]) -> Iterator[Cause]:
    """A job whose rank has crashed or timed out often hangs until its time limit, which is then only a result."""
    for cause in causes:
        is_late = cause.kind == "scheduler_kill" and any(
            other.weight == "aftermath" and other.kind != cause.kind and other.position < cause.position
            for other in causes
        )
        # A failed node is why the ranks lost each other, though the scheduler notices last.
        yield structs.replace(cause, weight="aftermath") if is_late and cause.severity == "info" else cause


def _causes_before_effects(causes: list[Cause]) -> list[Cause]:
    """Moves each cause up to just before the first of its results."""

    def place(index: int) -> float:
        results = (at for at, other in enumerate(causes[:index]) if other.kind in causes[index].underlies)
        return next((at - 0.5 for at in results), index)

    return [causes[index] for index in sorted(range(len(causes)), key=place)]


def _is_explained(cause: Cause, all_causes: list[Cause]) -> bool:
    overruled = {kind for other in all_causes for kind in other.replaces}
    for other in all_causes:
        if other.kind == cause.kind:
            continue
        failed = _TIER[other.weight] == 0
        follows = failed and cause.kind in advice() and other.kind in advice()[cause.kind].follows
        if cause.kind in other.replaces or (follows and other.kind not in overruled):
            return True
        # A job that is stopped or killed often fails on its way out, and so does its script's next command.
        was_killed = other.kind in ("scheduler_kill", "oom_host") and _TIER[other.weight] <= _TIER["aftermath"]
        if cause.kind == "program_error" and was_killed and other.position < cause.position:
            return True
        if cause.weight == "last_resort" and other.weight not in ("state", "survived"):
            return True
        is_surer = _TIER[other.weight] < _TIER[cause.weight] and other.weight not in ("state", "last_resort")
        if cause.weight in ("vague", "warning") and is_surer:
            return True
        # Aftermath is dropped after any earlier failure: when one rank dies, the others time out or are killed.
        failed_before = _TIER[other.weight] <= _TIER["aftermath"] and other.position < cause.position
        if cause.weight == "aftermath" and failed_before:
            return True
    return False


def _finding(primary: Cause, group: list[Cause], seen: Snapshot | None) -> Finding:
    quotes: dict[int, Quote] = {}
    for quote in (quote for cause in [primary, *group] for quote in cause.quotes if quote):
        if len(quotes) < MAX_QUOTES:
            quotes.setdefault(quote.line, quote)
    evidence = (*map(str, sorted(quotes.values())), *filter(None, primary.reasoning))
    if primary.detected:
        return structs.replace(primary.detected, evidence=(*evidence, *primary.detected.evidence))
    fix = primary.fix or advice()[primary.kind].fix
    if primary.maybe:
        asks = dict.fromkeys(ask for kind in (primary.kind, *primary.maybe) if (ask := advice()[kind].ask))
        fix += f" To be sure of the cause, paste this again with {'; '.join(asks)}."
    users = {process.user for process in seen.processes if process.pid in primary.pids and process.user} if seen else ()
    return Finding(
        kind=primary.kind,
        severity=primary.severity
        or ("critical" if primary.kind == "hardware_fault" and primary.weight == "proof" else "warning"),
        confidence=primary.confidence or _CONFIDENCE.get(primary.weight, "low"),
        gpus=primary.gpus,
        gpu_uuids=tuple(gpu.uuid for gpu in seen.gpus if gpu.index in primary.gpus) if seen else (),
        pids=primary.pids,
        users=tuple(sorted(users)),
        job=None,
        summary=primary.summary,
        evidence=evidence,
        fix=fix,
    )


def _candidates(primary: Cause, finding: Finding) -> Iterator[Finding]:
    for kind in primary.maybe:
        yield structs.replace(
            finding,
            kind=kind,
            severity="warning",
            confidence="low",
            summary=f"It could also be that {advice()[kind].candidate}.",
            evidence=finding.evidence[:1],
            fix=advice()[kind].fix,
        )
