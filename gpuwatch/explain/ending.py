"""Tells what ended a job from what it survived.

A job was alive for as long as its counters moved, so its cause of death is in the stretch of the log that follows.
"""

import re
from collections.abc import Iterable

from gpuwatch.explain.catalog import advice, messages
from gpuwatch.explain.document import Document, Quote
from gpuwatch.explain.readers.errors import LoggedError, read_errors
from gpuwatch.explain.readers.hits import Hit, Hits, failure_kind
from gpuwatch.explain.readers.progress import Progress

# A launcher's report, a summary of wandb or a scheduler's epilogue is shorter than this. More lines after a warning
# or a table mean that the job went on, though it printed no counter.
MAX_CLOSING_LINES = 60
# A line such as "command not found" is blamed only if the log ends, or a process is said to have failed, this soon.
MAX_LINES_AFTER_COMPLAINT = 5
# What people write below a table that they paste is shorter than this.
MAX_REMARK_CHARS = 500
# These are faults of the machine, and are reported whether or not a job survived them.
MACHINE_KINDS = ("hardware_fault", "fabric_fault", "throttled")

# An error that a GPU's trouble could cause. A path, a missing name or a tensor on the wrong device is none.
MENTIONS_GPU = re.compile(
    r"(?i)^(?!(?:Key|Name|Type|Attribute|FileNotFound|ModuleNotFound)Error|.*\bcpu\b).*?"
    r"(?<![/\w-])(?:cuda(?!:\d|\.\w+tensor)|gpus?\b|nccl|cudnn|cublas|nvidia|nvml|triton|xla|dnn |blas )"
)
# TensorFlow and XLA log at their error level what they carry on after. NCCL's warnings are its errors.
_LOGGED_AS_WARNING = re.compile(
    r"(?<!NCCL )WARN|[Ww]arning|(?:^|[\[ ])[WI](?:\d{3,4})? |(?<!NCCL )\bINFO\b|\bE (?:tensorflow|external)/|\bE0000 "
)
# A program that caught an error often says, in the same line, that it does without that piece of work.
_CARRIES_ON = re.compile(r"(?i)(?<![\w/-])(?:skip(?:ping|ped)?|ignoring)(?![\w/=-])")
_BETWEEN_RANKS = re.compile(r"(?i)nccl|gloo|time[d ]*out|socket|store|rank")
_PROMPT = re.compile(r"(?:\(\S{1,40}\) )?\S{0,80}[$#] \w")
_MAX_TABLE_CHARS = 16_000
_LINE_START_CHARS = 400


class Timeline:
    def __init__(self, document: Document) -> None:
        self._document = document
        self.progress = Progress(document)
        self._errors = read_errors(document)
        self.last_advance = max(self.progress.last_advance(len(document.text)), _last_rerun(self._errors))
        ends = [one for one in self._errors if one.ended_process and one.quote.position < self.last_advance]
        # The last failure that the log goes on after: one rank's, or one of several commands in a script.
        self.outlived = next((error for error in reversed(ends) if error.role != "interrupt"), None)
        self.before_outlived = self.progress.last_advance(self.outlived.start) if self.outlived else 0

    def failures_from(self, start: int, hits: Hits) -> tuple[list[LoggedError], Hits]:
        """The errors from `start` on that may have ended the job, and the hits less the failures that it survived."""
        errors = [error for error in self._errors if error.quote.position >= start]
        ends = [error for error in errors if error.ended_process]
        errors = [error for error in errors if error.ended_process or self._may_be_last(error, ends)]
        current = [hit for hit in hits if hit.quote.position >= start or _outlasts_jobs(hit)]
        survived = self._survived_warnings(current, errors)
        return errors, Hits(hit for hit in current if _outlasts_jobs(hit) or hit.quote not in survived)

    def goes_on_after(self, quote: Quote) -> bool:
        """Whether the job finished after this line, or wrote much more, or said that it would go on and did."""
        max_lines = 0 if self._says_it_carries_on(quote) else MAX_CLOSING_LINES
        return self.progress.finished_at > quote.position or self._document.lines_after(quote) > max_lines

    def has_output_after(self, row: Quote) -> bool:
        """Whether a program wrote on below the table that has this row. A shell's prompt shows a person at work."""
        lines = self._document.text[row.position : row.position + _MAX_TABLE_CHARS].split("\n")[1:]
        output = [line for line in lines if not line.startswith(("|", "+"))]
        return sum(map(len, output)) > MAX_REMARK_CHARS and not any(map(_PROMPT.match, output))

    def is_warning(self, quote: Quote) -> bool:
        before = self._document.around(quote.position, quote.position, _LINE_START_CHARS)[0]
        is_logged_so = _LOGGED_AS_WARNING.search(self._document.prefix_at(quote.position) + before)
        return bool(is_logged_so) or self._says_it_carries_on(quote)

    def _says_it_carries_on(self, quote: Quote) -> bool:
        line = "".join(self._document.around(quote.position, quote.position, _LINE_START_CHARS))
        return bool(_CARRIES_ON.search(line))

    def _may_be_last(self, error: LoggedError, ends: list[LoggedError]) -> bool:
        following = next((end.quote for end in ends if end.quote.position > error.quote.position), None)
        lines = self._document.lines_after(error.quote)
        if not following and self.last_advance <= self.progress.finished_at < error.start:
            return False  # the work was done, and this came from tidying up
        # Job scripts say "training finished" whatever happened, so those words do not clear an exception.
        if error.role != "complaint":
            return bool(following) or lines <= MAX_CLOSING_LINES
        if lines and self._says_it_carries_on(error.quote):
            return False
        lines -= self._document.lines_after(following) if following else 0
        return lines <= MAX_LINES_AFTER_COMPLAINT

    def _is_mere_warning(self, hit: Hit, errors: list[LoggedError]) -> bool:
        if self.is_warning(hit.quote):
            return not any(error.quote.position < hit.end <= error.end for error in errors)
        is_weak = messages()[hit.name].weight in ("vague", "warning")
        return is_weak and not any(error.quote.position < hit.end <= error.reach for error in errors)

    def _survived_warnings(self, hits: list[Hit], errors: list[LoggedError]) -> set[Quote]:
        """A warning counts only if the error that followed may be its result, as "no GPU" is of an old driver."""
        failures = [hit for hit in hits if failure_kind(hit.name) and not _outlasts_jobs(hit)]
        fatal = [error for error in errors if error.role != "complaint"]
        warnings = [hit for hit in failures if self._is_mere_warning(hit, fatal)]
        if not fatal:  # a guess from a few words is too weak to stand without an error
            return {hit.quote for hit in warnings if messages()[hit.name].near and self.goes_on_after(hit.quote)}
        stated = [hit for hit in failures if hit not in warnings and hit.name != "library_failure"]
        mentions_gpu = any(error.role == "exception" and MENTIONS_GPU.search(error.text) for error in fatal)
        if mentions_gpu and all(messages()[hit.name].weight == "vague" for hit in stated):
            return set()
        kinds = {failure_kind(hit.name) for hit in stated}
        last = fatal[-1].quote.position
        has_own_error = any(error.role in ("exception", "interrupt") for error in fatal) or bool(stated)
        return {
            hit.quote
            for hit in warnings
            if not _may_lead_to(failure_kind(hit.name), kinds)
            and (has_own_error or (hit.quote.position < last and self.goes_on_after(hit.quote)))
        }


def _last_rerun(errors: list[LoggedError]) -> int:
    """Where the last attempt begins, in a file such as nohup.out to which each run of one script appends; or 0.

    The ranks of one run also fail in one script, so a launcher's report must come between the two errors. Where
    no launcher reports on them, they must be of one rank, which can die only once.
    """
    last_report = max((error.start for error in errors if _is_launchers_report(error)), default=-1)
    rerun, previous, report = 0, None, None
    for error in errors:
        if _is_launchers_report(error):
            report = error
        elif error.role in ("exception", "interrupt") and error.script and not error.handled:
            if previous and error.script == previous.script and not _BETWEEN_RANKS.search(error.text):
                if report:
                    rerun = report.end
                elif last_report < error.start and error.rank == previous.rank and error.text != previous.text:
                    rerun = previous.end
            previous, report = error, None
    return rerun


def _is_launchers_report(error: LoggedError) -> bool:
    return error.role == "relay" and error.ended_process and (not error.script or "ChildFailed" in error.text)


def _outlasts_jobs(hit: Hit) -> bool:
    """Whether the message counts wherever it stands, as versions, settings and the machine's faults do."""
    kind = failure_kind(hit.name)
    return not kind or (kind in MACHINE_KINDS and messages()[hit.name].weight in ("proof", "error"))


def _may_lead_to(kind: str, results: Iterable[str]) -> bool:
    return any(
        kind == result or kind in advice()[result].follows or (kind.startswith("oom_") and result.startswith("oom_"))
        for result in results
    )
