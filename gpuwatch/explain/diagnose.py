"""From pasted text to its causes, likeliest first."""

from collections.abc import Collection, Iterable
from typing import IO, NamedTuple

from msgspec import structs

from gpuwatch.explain.catalog import phrases
from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.causes.devices import device_causes
from gpuwatch.explain.causes.faults import fault_causes
from gpuwatch.explain.causes.kernels import kernel_causes
from gpuwatch.explain.causes.memory import memory_causes
from gpuwatch.explain.causes.network import network_causes
from gpuwatch.explain.causes.preallocation import preallocation_causes
from gpuwatch.explain.causes.program import program_causes
from gpuwatch.explain.causes.releases import release_causes
from gpuwatch.explain.causes.stack import stack_causes
from gpuwatch.explain.causes.stated import stated_causes
from gpuwatch.explain.causes.tables import table_causes
from gpuwatch.explain.document import Document
from gpuwatch.explain.ending import MACHINE_KINDS, Timeline
from gpuwatch.explain.facts import Facts, narrowed, read_facts
from gpuwatch.explain.intake.decoding import BLOCK, utf8_blocks
from gpuwatch.explain.intake.prefilter import select_excerpts
from gpuwatch.explain.ranking import ranked
from gpuwatch.model.finding import Finding
from gpuwatch.model.snapshot import Snapshot

RULES = (
    release_causes,
    stack_causes,
    memory_causes,
    preallocation_causes,
    device_causes,
    kernel_causes,
    network_causes,
    fault_causes,
    table_causes,
    stated_causes,
    program_causes,
)
# When one rank dies, the others print a few more steps before they notice.
MAX_STEPS_AFTER_DEATH = 50
# Python flushes up to 8 KiB of buffered output as it exits, which may be after its traceback.
MAX_CHARS_AFTER_DEATH = 10_000
# An error of these kinds is worth a mention even if the job carried on. The others are noise from libraries that
# look for a GPU and do without.
_NOTABLE_KINDS = ("oom_", "kernel_fault", "launch_resources", "network_fault", "memory_leak", "program_error")
_WENT_ON = "The log goes on after this, with no failure at its end."


class LogDiagnosis(NamedTuple):
    findings: list[Finding]
    failed: bool  # False if the findings are only states of the machine, or errors that the job survived
    note: str = ""  # how the job ended, if somebody interrupted it


def diagnose_stream(stream: IO[bytes]) -> LogDiagnosis:
    """Reads a stream of any size once. Raises UserError if it is not text."""
    return _diagnose(utf8_blocks(stream), None, ())


def diagnose_text(text: str, seen: Snapshot | None = None, pids: Collection[int] = ()) -> LogDiagnosis:
    """`seen` holds a command's GPUs, in CUDA's order, just before its processes `pids` failed with this output."""
    data = text.encode(errors="replace")
    return _diagnose((data[start : start + BLOCK] for start in range(0, len(data), BLOCK)), seen, pids)


def explain_text(text: str, seen: Snapshot | None = None, pids: Collection[int] = ()) -> list[Finding]:
    return diagnose_text(text, seen, pids).findings


def _diagnose(blocks: Iterable[bytes], seen: Snapshot | None, pids: Collection[int]) -> LogDiagnosis:
    document = Document(select_excerpts(blocks, list(phrases())))
    timeline = Timeline(document)
    whole = read_facts(document, timeline, seen, pids)
    facts = narrowed(whole, timeline.last_advance)
    causes = _causes(facts)
    if _ended_earlier(timeline, facts, causes):
        facts = narrowed(whole, timeline.before_outlived)
        causes = _causes(facts)
    if any(map(_is_failure, causes)):
        return LogDiagnosis(ranked(causes, seen), failed=True)
    if interrupt := next((error.quote for error in facts.errors if error.role == "interrupt"), None):
        note = f"The job did not fail by itself: it was stopped from outside, by Ctrl-C or a signal ({interrupt})."
        return LogDiagnosis(ranked(causes, seen), failed=False, note=note)
    if timeline.last_advance:
        ended = [error for error in narrowed(whole, timeline.before_outlived).errors if error.ended_process]
        earlier = _causes(structs.replace(whole, errors=ended))
        causes += [_as_survived(cause) for cause in earlier if _is_notable(timeline, cause)]
    return LogDiagnosis(ranked(causes, seen), failed=False)


def _causes(facts: Facts) -> list[Cause]:
    """What the rules find, less the states and warnings that the job worked on after."""
    causes = [cause for rule in RULES for cause in rule(facts)]
    failed = {cause.kind for cause in causes if cause.weight != "state"}
    judged = (cause if failed.intersection(cause.underlies) else _judged(facts, cause) for cause in causes)
    return [cause for cause in judged if cause]


def _judged(facts: Facts, cause: Cause) -> Cause | None:
    """None if the job certainly survived it, and marked as survived if the job probably did."""
    timeline = facts.timeline
    if not (last := max(filter(None, cause.quotes), default=None)):
        return cause
    if cause.weight != "state":
        goes_on = not facts.errors and _is_only_warning(timeline, cause) and timeline.goes_on_after(last)
    elif any(error.ended_process and error.start > last.position for error in facts.errors):
        return None
    elif cause.kind == "memory_leak":  # it is read from the steps themselves, so only the job's end clears it
        if timeline.progress.finished_at > cause.position:
            return None
        goes_on = False
    elif last.position < timeline.last_advance:
        return None
    else:
        goes_on = timeline.goes_on_after(last) or (last.text.startswith("|") and timeline.has_output_after(last))
    return _as_survived(cause) if goes_on else cause


def _ended_earlier(timeline: Timeline, facts: Facts, causes: list[Cause]) -> bool:
    """Whether the cause is a failure that the log goes on after."""
    if not timeline.outlived or any(cause.weight in ("proof", "error") for cause in causes):
        return False
    position = timeline.outlived.quote.position
    is_near_end = (
        timeline.progress.steps_after(position) <= MAX_STEPS_AFTER_DEATH
        or len(facts.document.text) - position <= MAX_CHARS_AFTER_DEATH
    )
    if facts.errors or any(map(_is_failure, causes)):
        return is_near_end
    # Every process of a job that Slurm ends may flush its buffer, or work on through the grace period.
    return (is_near_end or "*** JOB" in timeline.outlived.text) and timeline.progress.finished_at < position


def _is_failure(cause: Cause) -> bool:
    return cause.weight not in ("state", "survived")


def _is_only_warning(timeline: Timeline, cause: Cause) -> bool:
    first = next(filter(None, cause.quotes), None)
    if cause.kind in MACHINE_KINDS and cause.weight in ("proof", "error"):
        return False
    return cause.weight in ("vague", "warning") or bool(first and timeline.is_warning(first))


def _is_notable(timeline: Timeline, cause: Cause) -> bool:
    if cause.weight not in ("proof", "error") or _is_only_warning(timeline, cause):
        return False
    return cause.kind.startswith(_NOTABLE_KINDS)


def _as_survived(cause: Cause) -> Cause:
    return structs.replace(
        cause,
        weight="survived",
        severity="info",
        confidence="low",
        reasoning=[*cause.reasoning, _WENT_ON],
        maybe=(),
        detected=cause.detected and structs.replace(cause.detected, severity="info"),
    )
