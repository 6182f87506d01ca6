"""stray_context: a context that a process has no use for."""

from collections.abc import Sequence

from gpuwatch.detect.base import subject
from gpuwatch.detect.placement.activity import Context, ContextIndex
from gpuwatch.detect.placement.fixes import stray_fix
from gpuwatch.detect.placement.footprint import Stray, StrayShape
from gpuwatch.detect.placement.neighbours import bystander, neighbours_of
from gpuwatch.detect.placement.wording import gpus_of, low_memory_clause, sharing_evidence, who
from gpuwatch.detect.wording import sentence
from gpuwatch.model.finding import Confidence, Finding
from gpuwatch.text import counted, format_duration, format_size

KIND = "stray_context"

_EXPLANATIONS = {
    StrayShape.AWAY: "That is the size of a CUDA context, which one call on a GPU is enough to open.",
    StrayShape.COPY: "That is more than a context, and it is on another rank's GPU, as a checkpoint's tensors "
    "would be.",
    StrayShape.HELPER: "That is the size of a CUDA context, in a child that works on no GPU, such as a data loader.",
    StrayShape.LAUNCHER: "That is the size of a CUDA context, in a parent that leaves the GPU work to its children.",
    StrayShape.PEER: "Every rank has a context on another's GPU, which is normal where they share memory.",
    StrayShape.PREALLOCATED: "It took the same share of each card, as TensorFlow and JAX do unless told not to.",
}
_GRAPHICS = "That is a graphics context, which a renderer opens on a GPU of its own choosing."
_HOME_IN_RELATIVE = (StrayShape.HELPER, StrayShape.LAUNCHER)  # these strays' `homes` are a parent's or a child's


def stray_finding(strays: Sequence[Stray], at_risk: Sequence[Sequence[Context]], layout: ContextIndex) -> Finding:
    """`strays` are one job's on one GPU, and `at_risk` the jobs that they leave short of memory."""
    contexts = [stray.context for stray in strays]
    first = max(strays, key=lambda stray: stray.context.memory)
    gpu, wasted = first.context.gpu, sum(context.memory for context in contexts)
    at_risk = () if first.doubtful else at_risk
    summary = f"{who(contexts)} holds {format_size(wasted)} on GPU {gpu.index}{_unused(first, strays)}"
    if at_risk:
        summary += f", {low_memory_clause(contexts, at_risk)}"
    by_pattern = {first.pattern: first} | {
        stray.pattern: stray for stray in strays if stray.pattern is not first.pattern
    }
    return Finding(
        kind=KIND,
        severity="info" if first.doubtful else "critical" if at_risk else "warning",
        confidence=_confidence(first),
        **subject(layout.attributed, [gpu], [context.pid for context in contexts]),
        summary=sentence(summary),
        evidence=(*_evidence(first, contexts), *sharing_evidence(contexts, neighbours_of(contexts, layout))),
        fix=" ".join(dict.fromkeys(stray_fix(stray, layout.attributed) for stray in by_pattern.values())),
        wasted_bytes=wasted,
        at_risk=tuple(map(bystander, at_risk)),
    )


def _unused(stray: Stray, strays: Sequence[Stray]) -> str:
    count, homes = len(strays), [home for other in strays for home in other.homes]
    if len({other.pattern in _HOME_IN_RELATIVE for other in strays}) > 1:
        return f" in {count} processes that do no work there"
    if stray.pattern is StrayShape.HELPER:
        return f" in {counted(count, 'helper process', 'helper processes')} with no GPU work to do"
    if stray.pattern is StrayShape.LAUNCHER:
        return f" though only its children work, on {gpus_of(homes)}"
    return f" though {'it works' if count == 1 else f'these {count} processes work'} on {gpus_of(homes)}"


def _confidence(stray: Stray) -> Confidence:
    if stray.doubtful:
        return "low"
    outside_grant = stray.context.owner.grant and stray.context.gpu.uuid not in stray.context.owner.grant.gpu_uuids
    return "high" if stray.measured and (stray.corroborated or outside_grant) else "medium"


def _evidence(stray: Stray, contexts: list[Context]) -> list[str]:
    context, index = stray.context, stray.context.gpu.index
    size, home_size = format_size(context.memory), format_size(sum(home.memory for home in stray.homes))
    relative = {
        StrayShape.HELPER: f"its parent, pid {stray.homes[0].pid}, holds ",
        StrayShape.LAUNCHER: "its children hold ",
    }
    lines = [
        f"Pid {context.pid} holds {size} on GPU {index}, and {relative.get(stray.pattern, '')}{home_size} on "
        f"{gpus_of(stray.homes)}.",
        _GRAPHICS if context.allocation.kind == "graphics" else _EXPLANATIONS[stray.pattern],
    ]
    if len(contexts) > 1:
        smallest = format_size(min(other.memory for other in contexts))
        each = size if smallest == size else f"from {smallest} to {size}"
        lines.append(f"{len(contexts)} processes of the job hold {each} each there.")
    if stray.measured:
        lines.append(f"It has not been seen working on GPU {index} in the last {format_duration(context.quiet_for)}.")
    else:
        lines.append("This is judged from the footprint, since the process's own utilization is not known.")
    if (grant := context.owner.grant) and context.gpu.uuid not in grant.gpu_uuids:
        lines.append(f"{grant.evidence}.")
    return lines
