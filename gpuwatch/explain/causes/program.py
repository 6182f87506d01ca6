"""The error that ended the job, where no known message says what it means."""

import re
from collections.abc import Iterator

from msgspec import structs

from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.ending import MENTIONS_GPU
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.errors import LoggedError
from gpuwatch.explain.readers.hits import Hit, failure_kind
from gpuwatch.text import named, shortened

_MAX_SUMMARY_MESSAGE_CHARS = 200
_MAX_OTHER_ERRORS = 2
_MAX_CHARS_BEFORE_ABORT = 120  # C programs print CUDA's error, and then abort
_OF_OTHER_PROCESSES = ("collective_timeout", "network_fault", "scheduler_kill")
_OF_GPU_LIBRARY = re.compile(
    r"(?i)\b(?:cuda|cudnn|cublas|nccl) (?:runtime |driver )?(?:error|failure|warn)|cuda_?error|nccl\w+error|_status_"
    r"|distbackenderror|acceleratorerror"
)
_FAULT = re.compile(r"Segmentation fault|SIGSEGV|Illegal instruction|SIGILL|Floating point exception|SIGFPE")
_UNKNOWN_LIBRARY_ERROR = (
    "gpuwatch does not know this error. Run again with `CUDA_LAUNCH_BLOCKING=1` and `NCCL_DEBUG=INFO` to see which "
    "call fails, and look for an Xid with `sudo dmesg -T | grep NVRM`."
)
_CRASH = (
    "Run again with `PYTHONFAULTHANDLER=1`, or under `gdb`, to see where it crashes. The usual cause is a native "
    "library that was built for another version of the framework."
)
_ELSEWHERE = (
    "Read the lines above the report. If they give no reason, read the job's error file or the log of the rank's "
    "node. `sacct -j JOB` or `sudo dmesg -T` shows whether it was killed."
)
_FIXES = (
    (
        re.compile(r"(?i)no space left|quota exceeded|file write failed|unexpected pos \d"),
        "Check `df -h` and your quota where the job writes. Free some space, or keep fewer checkpoints.",
    ),
    (
        re.compile(r"No module named|ImportError|command not found"),
        "Check that the job activates the environment that you expect, and that the package is installed in it.",
    ),
    (re.compile(r"\.py: error: |No such option"), "Correct the command's arguments; its `--help` lists them."),
    (
        re.compile(r"same device|Input type \(torch"),
        "Move the model and every input to one device with `.to(device)`, tensors made inside the model included.",
    ),
)


def program_causes(facts: Facts) -> Iterator[Cause]:
    """Nothing that follows an interrupt counts, since stopping a program makes its workers fail."""
    interrupt = next((error for error in facts.errors if error.role == "interrupt"), None)
    errors = [error for error in facts.errors if not interrupt or error.end <= interrupt.start]
    known = [hit for hit in facts.hits if failure_kind(hit.name) and hit.name != "library_failure"]
    loose = [hit for hit in known if not any(error.frame and _is_in(error, hit) for error in errors)]
    unknown = [
        error
        for error in errors
        if not any(_is_in(error, hit) for hit in known) and not any(_is_beside(error, hit) for hit in loose)
    ]
    # What a rank raises after its own timeout is a result of that.
    timeouts = facts.hits.reading("rank", "collective_values")
    exceptions = [
        error
        for error in unknown
        if error.role == "exception"
        and not error.handled
        and not any(hit.number("rank") == error.rank and hit.end < error.start for hit in timeouts)
    ]
    if exceptions:
        yield _own_error(facts, [error for error in exceptions if error.ended_process] or exceptions)
        return
    crash = next((error for error in unknown if error.role == "signal" and _FAULT.search(error.text)), None)
    if crash and not any(hit.end < crash.start for hit in known):
        # As aftermath, a crash and the other ranks' timeouts are ordered by which came first.
        yield structs.replace(_death(facts, [crash], errors), weight="aftermath")
        return
    # What is left is reported only if no other rule finds a cause.
    for role in ("exception", "complaint", "signal", "relay"):
        if found := [error for error in errors if error.role == role]:
            is_death = role in ("signal", "relay")
            yield _death(facts, found, errors) if is_death else _own_error(facts, found, as_last_resort=True)
            return


def _is_in(error: LoggedError, hit: Hit) -> bool:
    return error.start < hit.end and hit.quote.position < error.end


def _is_beside(error: LoggedError, hit: Hit) -> bool:
    """Whether the known message is so near the error that the two tell of one failure."""
    is_near = error.start - _MAX_CHARS_BEFORE_ABORT < hit.end and hit.quote.position < error.reach
    return is_near and hit.name != "killed" and failure_kind(hit.name) not in _OF_OTHER_PROCESSES


def _own_error(facts: Facts, errors: list[LoggedError], as_last_resort: bool = False) -> Cause:
    first = next((error for error in errors if not _OF_GPU_LIBRARY.search(error.text)), errors[0])
    ranks = sorted({error.rank for error in errors if error.rank is not None and error.text == first.text})
    who = named("Rank", ranks) if ranks else "The program"
    chain = [error for error in facts.errors if error.handled and error.start == first.start]
    others = {error.text: error for error in errors if error.text != first.text}
    is_library_error = bool(_OF_GPU_LIBRARY.search(first.text))
    fix = next((fix for pattern, fix in _FIXES if pattern.search(first.text)), "")
    # An exception may only wrap the failure of a GPU that another line names, so the order of the two decides.
    is_sure = first.role == "exception" and not MENTIONS_GPU.search(first.text)
    return Cause(
        kind="program_error",
        weight="last_resort" if is_library_error or as_last_resort else "proof" if is_sure else "error",
        confidence="low" if is_library_error or first.role == "complaint" else None,
        severity="info",
        summary=f"{who} failed with: {shortened(first.text, _MAX_SUMMARY_MESSAGE_CHARS)}",
        quotes=[
            first.quote,
            first.frame,
            *(error.quote for error in [*chain[:1], *list(others.values())[-_MAX_OTHER_ERRORS:]]),
        ],
        fix=fix or (_UNKNOWN_LIBRARY_ERROR if is_library_error else ""),
    )


def _death(facts: Facts, errors: list[LoggedError], reports: list[LoggedError]) -> Cause:
    first = errors[0]
    rank = next((error.rank for error in [*errors, *reports] if error.rank is not None), None)
    who = "A process" if rank is None else f"Rank {rank}"
    crashed = first.role == "signal"
    # A program that exits by itself may give its reason in any words, which are then the last that it printed.
    above = first.start - 1
    last_words = facts.document.quote(facts.document.text.rfind("\n", 0, above) + 1, above) if above > 0 else None
    return Cause(
        kind="program_error",
        weight="last_resort",
        confidence="medium" if crashed else "low",
        severity="info",
        summary=f"{who} died with no error of its own: {shortened(first.text, _MAX_SUMMARY_MESSAGE_CHARS)}"
        if crashed
        else f"{who} failed, and this text has the report of that, but no error that gpuwatch can recognise.",
        quotes=[first.quote, errors[-1].quote, last_words],
        fix=_CRASH if crashed and "Killed" not in first.text else _ELSEWHERE,
    )
