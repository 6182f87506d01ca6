"""Finds the lines with which programs, launchers and shells say that a process has failed, whatever the reason."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

from gpuwatch.explain.document import Document, Quote

# exception: the program says what went wrong.
# complaint: a line such as "command not found", which scripts often carry on after.
# signal: the process crashed or was killed.
# relay: another process failed first, and this one only reports that or suffers from it.
# interrupt: somebody stopped the process.
ErrorRole = Literal["exception", "complaint", "signal", "relay", "interrupt"]


class LoggedError(NamedTuple):
    role: ErrorRole
    quote: Quote
    text: str  # from the exception's name on, without the logger's prefix
    start: int  # of its traceback, if it has one
    end: int  # of its message
    ended_process: bool  # False where the program may have caught and printed it
    rank: int | None
    frame: Quote | None = None  # the innermost one outside the libraries
    handled: bool = False  # the next exception was raised while this one was handled
    script: str = ""  # the file that was run, if nothing caught the exception

    @property
    def reach(self) -> int:
        """How far its message may go, since nothing marks the end of one that was wrapped or has several lines."""
        return max(self.end, self.quote.position + _USUAL_MESSAGE_CHARS)


_USUAL_MESSAGE_CHARS = 400
_TRACEBACK = "traceback (most recent call last)"
# Only lines with one of these are looked at, apart from those that follow a frame.
_KEYWORD = re.compile(
    r"error|exception|traceback \(most|file \"|fatal|fail|kill|abort|exit|interrupt|signal|terminat|fault|core dumped"
    r"|not found|no such|no module|can't open|denied|no space|quota|panic|assert|what\(\)|nccl warn|cancelled|illegal"
    r"|\.py:\d+ in "
)
# As Python prints a frame, or as Rich does in its box.
_FRAME = re.compile(
    r'(?:File "|^\| (?=\S{1,300}\.py:\d+ in ))(?P<path>[^"]{1,300}?)(?:", line |:(?=\d+ in ))\d+'
    r"(?:,? in (?P<function>[^\s|]+))?"
)
_LIBRARY_PATH = re.compile(r"-packages|[/\\][Ll]ib[/\\]|^<")
# Python prints a caught exception's frames only from the handler down, so these show that nothing caught it.
_OUTERMOST_FUNCTIONS = {"<module>", "_run_module_as_main", "_bootstrap"}
_TORCH_RANK = re.compile(r"\[rank\d+\]:")  # PyTorch puts this on the tracebacks that end a rank
_MODULE = r"(?:[A-Za-z_]\w{0,40}\.){0,8}"
_NAMED_AS_ERROR = rf"{_MODULE}(?:_?[A-Z]\w{{0,60}})?(?:Error|Exception|Interrupt)(?:\(\w{{1,60}}\))?"
_EXCEPTION = re.compile(rf"(?P<name>{_NAMED_AS_ERROR})(?::(?: |$)|$)")
_EXCEPTION_AFTER_FRAME = re.compile(
    rf"(?:^|(?<=[\]|:-] )|(?<=[\]|]))(?P<name>{_NAMED_AS_ERROR}|{_MODULE}(?:[A-Z][a-z]{{1,20}}){{2,6}}"
    r"|(?:\w{1,40}\.){1,8}(?:_?[A-Z][a-z]\w{0,40}|\w{0,10}error|timeout))(?::(?: |$)|$)"
)
_MAX_LINES_AFTER_FRAME = 6  # its source, which may take several lines, and the carets below that
_CHAINED = re.compile(r"During handling of the above exception|The above exception was the direct cause")
# Python prints these tracebacks and carries on.
_IGNORED = re.compile(r"Exception ignored|--- Logging error ---|Error in atexit")
_MAX_IGNORED_HEADING_CHARS = 300

_INTERRUPT = re.compile(
    r"KeyboardInterrupt|BdbQuit|SignalException|SIGTERMException|killed by signal: (?:Terminated|Hangup|Interrupt)"
    r"|\bSIG(?:TERM|INT|HUP) received|^Terminated$|\d Terminated |received signal 15"
)
_RELAYED_EXCEPTION = re.compile(
    r"ChildFailedError|CalledProcessError|Process(?:Raised|Exited)Exception|Caught \w+ in |RayTaskError|RemoteTraceback"
    r"|RayActorError|Actor(?:Died|Unavailable)Error|WorkerCrashedError|TuneError|TrainingFailedError|BrokenPipe"
    r"|BrokenProcessPool"
    r"|EngineDeadError|Engine (?:core initialization|process) failed|WorkerProc initialization failed|SystemExit"
    r"|^EOFError$|Connection (?:reset|closed) by|[Ff]ailed to recv|Rendezvous(?:Connection|Closed)Error|queue\.Empty"
    r"|exited unexpectedly|Pin memory thread|subprocesses has abruptly died|Horovod (?:detected that|has been shut)"
)
# The first that matches gives a line its role, and says whether a process has certainly ended.
_LINES: tuple[tuple[ErrorRole, bool, re.Pattern[str]], ...] = (
    (
        "signal",
        True,
        re.compile(
            r"(?m)(?:^|\d |\]|Fatal Python error: |: tasks? [\d,-]{1,40}: |signal:? |signal \d{1,2} \()"
            r"(?:Segmentation fault|Aborted|Illegal instruction|Floating point exception|Bus error|Killed)"
            r"(?! process)(?: |$|\)|:)|\(core dumped\)|Signal \d+ \(SIG(?:SEGV|ABRT|ILL|FPE|BUS|KILL)\)"
            r"|SIGSEGV received"
            r"|\*\*\* JOB \d+ ON|PBS: job killed|^TERM_[A-Z_]+: |Detected \d+ oom.kill"
        ),
    ),
    (
        "relay",
        True,
        re.compile(
            r"(?m)failed \(exitcode: -?\d+\)|exits with return code = -?[1-9]|Exited with exit code [1-9]|MPI_ABORT was"
            r"|terminated with (?:exit )?code -?[1-9]|exited with non-zero status|^Execution halted"
            r"|^Set the environment variable HYDRA_FULL_ERROR=1"
        ),
    ),
    (
        "exception",
        True,
        re.compile(
            r"(?m)^what\(\): .|terminate called (?:after throwing|without)|Fatal Python error: "
            r"|: Assertion [`'].{1,300}' failed"
            r"|^F\d{4} [\d:.]+ .|(?:^|: )F [\w/.-]+:\d+\] |Check\s?failed:|thread '.{1,60}' panicked at|^panic: "
            r"|^LoadError: |^[\w.-]{1,80}\.py: error: "
            r"|python[\d.]*: (?:can't open file|No module named|Error while finding)"
            r"|error while loading shared libraries"
            r"|^Error: (?:No such (?:option|command)|Missing option|Invalid value)"
            r"|^(?:sbatch|srun): (?:error: (?:Unable to (?:create|allocate)|Batch job submission)|fatal: )"
            r"|execve\(\): "
        ),
    ),
    (
        "complaint",
        False,
        re.compile(
            r"(?m): command not found|^[\w./-]{1,200}: .{1,300}: (?:No such file or directory|Permission denied)$"
            r"|: unbound variable|: syntax error"
            r"|No space left on device|[Dd]isk quota exceeded|^make(?:\[\d+\])?: \*\*\*|^Error in .{1,200} :"
            r"|^Could not override|^(?:[\w./-]{1,80}: )?(?i:fatal(?: error)?|error): \D|\bFATAL\b|NCCL WARN"
            r"|(?i:\b(?:cuda|cudnn|cublas|nccl)\s(?:runtime |driver )?(?:error|failure)\b)"
            r"|\bCUDA_ERROR_[A-Z]|\bcudaError[A-Z]"
        ),
    ),
)
_NOT_A_COMPLAINT = re.compile(r"slurmstepd|^srun: |[Ww]arning|\b[WI](?:\d{4})? |NCCL INFO|no error|shared object")
_LOGGED_ERROR = re.compile(r"ERROR\]?(?::| -)? $")
_SOURCE_CODE = re.compile(
    r"(?:-+> )?(?:\d+ )?(?:(?:raise|assert|except|echo|printf) |\++ "
    r"|(?![\w.]*(?:Error|Exception)\()[\w.]{1,60}\(f?[\"']"
    r"|[a-z_][\w.]{0,60} = \(?f?[\"']|f[\"'])"
)
_RANK = re.compile(r"(?i:rank|default)[ :_-]?(\d+)|\[\d+,(\d+)\]<|^ *(\d{1,4}): ")
_SPAWNED_RANK = re.compile(r"-- Process (\d+) terminated")
_INNER_TRACEBACK = re.compile(r"-- Process \d+ terminated|Traceback \(most")
_RELAYED_RANK = re.compile(r"(?:local_rank:|: task|[Pp]rocess(?: rank)?) (\d{1,4})\b")
_CONTINUATION = re.compile(r"[a-z]{1,20}[ ,.][^|=\[\]]*$")

_MAX_LINE_CHARS = 1000  # of a longer line, only this much around the keyword is read
_MAX_MESSAGE_LINES = 3
_MAX_WRAPPED_CHARS = 200
_MAX_WRAPPED_WORD_CHARS = 8
# Each of a thousand ranks may print the same error, and the first and the last are the ones that matter.
_MAX_ERRORS_FROM_EACH_END = 200


def is_source_code(line: str) -> bool:
    """Whether the line is a statement that would raise or print a message, as when a job prints its own source."""
    return bool(_SOURCE_CODE.match(line))


def read_errors(document: Document) -> list[LoggedError]:
    errors = _Reader(document).errors()
    first = list(islice(errors, _MAX_ERRORS_FROM_EACH_END))
    return [*first, *deque(errors, _MAX_ERRORS_FROM_EACH_END)]


@dataclass
class _Traceback:
    start: int
    ignored: bool = False  # Python printed it and carried on
    uncaught: bool = False
    script: str = ""
    frame: tuple[int, int] | None = None


class _Reader:
    def __init__(self, document: Document) -> None:
        self._document, self._text = document, document.text
        self._open: dict[int | None, _Traceback] = {}  # by rank, since ranks write into one another's tracebacks
        self._lines_after_frame = _MAX_LINES_AFTER_FRAME
        self._spawned_rank: int | None = None

    def errors(self) -> Iterator[LoggedError]:
        for start, end in self._lines():
            line = self._text[start:end]
            self._lines_after_frame += 1
            if spawned := _SPAWNED_RANK.search(line):
                self._spawned_rank = int(spawned[1])
            elif _TRACEBACK in line.lower():
                self._begin(start)
            elif frame := _FRAME.search(line):
                self._add_frame(start, frame)
            elif not is_source_code(line) and (error := self._exception(start, end) or self._other(start, end)):
                yield error

    def _lines(self) -> Iterator[tuple[int, int]]:
        position = 0
        while position < len(self._text):
            start = position
            if self._lines_after_frame >= _MAX_LINES_AFTER_FRAME:
                if not (keyword := _KEYWORD.search(self._document.lower, position)):
                    return
                start = max(position, keyword.start() - _MAX_LINE_CHARS // 2)
                start = max(start, self._text.rfind("\n", start, keyword.start()) + 1)
            end = self._line_end(start)
            yield start, end
            position = end + 1

    def _line_end(self, start: int) -> int:
        end = self._text.find("\n", start, start + _MAX_LINE_CHARS)
        return end if end >= 0 else min(len(self._text), start + _MAX_LINE_CHARS)

    def _rank_at(self, position: int) -> int | None:
        match = _RANK.search(self._document.prefix_at(position))
        return int(match[match.lastindex or 0]) if match else None

    def _begin(self, start: int) -> None:
        heading = "\n".join(self._text[max(0, start - _MAX_IGNORED_HEADING_CHARS) : start].split("\n")[-2:])
        rank = self._rank_at(start)
        if not (_CHAINED.search(heading) and rank in self._open):
            self._open[rank] = _Traceback(start, ignored=bool(_IGNORED.search(heading)))

    def _add_frame(self, start: int, frame: re.Match[str]) -> None:
        traceback = self._open.setdefault(self._rank_at(start), _Traceback(start))
        # A syntax error's frame names no function.
        traceback.uncaught |= not frame["function"] or frame["function"] in _OUTERMOST_FUNCTIONS
        # multiprocessing prints what fails while it tidies up, such as a folder that NFS will not yet remove.
        traceback.ignored |= frame["function"] == "_run_finalizers"
        if not _LIBRARY_PATH.search(frame["path"]):
            if frame["function"] in (None, "<module>"):
                traceback.script = traceback.script or frame["path"]
            traceback.frame = start + frame.start(), start + frame.end()
        self._lines_after_frame = 0

    def _exception(self, start: int, end: int) -> LoggedError | None:
        line, rank = self._text[start:end], self._rank_at(start)
        follows_frame = self._lines_after_frame <= _MAX_LINES_AFTER_FRAME
        match = _EXCEPTION_AFTER_FRAME.search(line) if follows_frame else _EXCEPTION.match(line)
        if not match or match["name"].endswith("Warning") or (match["name"] == "Error" and not follows_frame):
            return None
        self._lines_after_frame = _MAX_LINES_AFTER_FRAME
        end = self._message_end(start, end)
        handled = bool(_CHAINED.search(self._text, end, self._line_end(end + 1)))
        traceback = self._open.get(rank) if handled else self._open.pop(rank, None)
        traceback = traceback or _Traceback(start)
        if traceback.ignored:
            return None
        text = self._text[start + match.start() : end].replace("\n", " ")
        role: ErrorRole = "exception"
        if _INTERRUPT.search(text):
            role = "interrupt"
        elif _RELAYED_EXCEPTION.search(text) or (text.endswith(":") and _INNER_TRACEBACK.match(self._text, end + 1)):
            role = "relay"
        return LoggedError(
            role,
            self._document.quote(start + match.start(), end),
            text,
            traceback.start,
            end,
            traceback.uncaught or bool(_TORCH_RANK.search(self._document.prefix_at(start))),
            self._spawned_rank if rank is None else rank,
            self._document.quote(*traceback.frame) if traceback.frame else None,
            handled,
            traceback.script,
        )

    def _message_end(self, start: int, end: int) -> int:
        """A message goes on in the next line after a colon, or where that line begins in mid-sentence."""
        for _ in range(_MAX_MESSAGE_LINES - 1):
            following = self._text[end + 1 : self._line_end(end + 1)]
            goes_on = self._text[end - 1] == ":" or _CONTINUATION.match(following)
            is_new = _TRACEBACK in following.lower() or _FRAME.search(following) or _EXCEPTION.match(following)
            if is_new or not goes_on or not following[:1].isalnum() or self._rank_at(end + 1) != self._rank_at(start):
                break
            end += 1 + len(following)
        return end

    def _classified(self, start: int, end: int) -> tuple[ErrorRole | None, bool, int]:
        """The line's role, whether it ends a process, and where the words that say so begin."""
        # The last word of the line above is included, for a phrase that was wrapped.
        word = max(0, start - _MAX_WRAPPED_WORD_CHARS)
        for role, ended_process, pattern in _LINES:
            if match := next((one for one in pattern.finditer(self._text, word, end) if one.end() > start), None):
                return role, ended_process, match.start()
        return None, False, start

    def _other(self, start: int, end: int) -> LoggedError | None:
        line = self._text[start:end]
        role, ended_process, position = self._classified(start, end)
        if not role and _INTERRUPT.search(line):
            role, ended_process = "interrupt", True
        elif not role and _LOGGED_ERROR.search(self._document.prefix_at(start)):
            role = "complaint"
        # A line that begins in mid-sentence may be the rest of a warning that was wrapped.
        sentence = self._text[max(0, start - _MAX_WRAPPED_CHARS) if _CONTINUATION.match(line) else start : end]
        if not role or (role == "complaint" and _NOT_A_COMPLAINT.search(sentence)):
            return None
        # C++ prints the exception's type on one line, and its message on the next.
        if "terminate called after" in line and self._text.startswith("what():", end + 1):
            return None
        rank = self._rank_at(start)
        if rank is None and role in ("relay", "signal") and (relayed := _RELAYED_RANK.search(line)):
            rank = int(relayed[1])
        # The line may begin with a progress bar that the process left unfinished.
        quote = self._document.quote(position, end)
        return LoggedError(role, quote, quote.text.removeprefix("what(): "), start, end, ended_process, rank)
