"""One thing that is wrong with a part of the machine, and the finding that gathers all those of one part."""

from collections.abc import Sequence

from msgspec import Struct

from gpuwatch.detect.base import explicit_subject
from gpuwatch.model.evaluation import Condition
from gpuwatch.model.finding import ACTION_RANK, SEVERITY_RANK, Confidence, Finding, NextAction, Severity
from gpuwatch.model.gpu import Gpu


class Symptom(Struct, frozen=True):
    name: str  # is public, in `Finding.symptoms`, so never change one
    what: str  # completes "GPU 3 ...", or a sentence that starts with `subject`
    action: NextAction
    fix: str
    severity: Severity = "critical"
    confidence: Confidence = "high"
    detail: str | None = None
    pending_for: float = 0
    subject: str | None = None  # where that is not the finding's own
    recurring: bool = False


def symptoms_condition(
    kind: str, subject: str, gpus: Sequence[Gpu], symptoms: Sequence[Symptom], *notes: str
) -> Condition:
    """Of the most severe symptoms, the first gives the summary, and the one that needs the most done gives the fix."""
    worst, *others = ordered = sorted(symptoms, key=lambda symptom: -SEVERITY_RANK[symptom.severity])
    most_severe = [symptom for symptom in symptoms if symptom.severity == worst.severity]
    remedy = max(most_severe, key=lambda symptom: ACTION_RANK[symptom.action])
    evidence = [worst.detail]
    for symptom in others:
        is_same_subject = symptom.subject == worst.subject
        start = "It also" if is_same_subject else symptom.subject or subject
        evidence += [f"{start} {symptom.what}.", symptom.detail]
    finding = Finding(
        kind=kind,
        severity=worst.severity,
        confidence=worst.confidence,
        **explicit_subject(gpus),
        summary=f"{worst.subject or subject} {worst.what}.",
        evidence=tuple(filter(None, [*evidence, *notes])),
        fix=remedy.fix,
        next_action=None if worst.severity == "info" else remedy.action,
        symptoms=tuple(dict.fromkeys(symptom.name for symptom in ordered)),
        recurring=all(symptom.recurring for symptom in most_severe),
    )
    return Condition(finding, min(symptom.pending_for for symptom in most_severe))
