"""The agent's short-lived child, which explains the ends of logs: it reads Tails and writes a ProcessExit for each."""

import contextlib
import os
import re
import sys

import msgspec
from msgspec import structs

from gpuwatch.collect.logs.followed import Tail
from gpuwatch.collect.redaction import redact_log
from gpuwatch.explain.diagnose import diagnose_text
from gpuwatch.model.exits import ProcessExit
from gpuwatch.model.finding import Finding
from gpuwatch.text import printable

_NICENESS = 5
_MAX_FINDINGS = 4
# Lines are numbered from the start of what was read, which is not the start of the file.
_QUOTE = re.compile(r"line \d+: (.*)", re.DOTALL)
_NAMES_MEMORY = re.compile(
    r"\boom|out of memory|memory ?(?:error|limit|usage)|alloc|shared memory|\bshm\b|mem_?limit", re.IGNORECASE
)
_KILL = re.compile(r"kill|-9\b|signal:? 9\b|\b137\b", re.IGNORECASE)
# A shell repeats the command, whose flags may well mention memory.
_SHELL_KILL = re.compile(r"^(?:.*: +\d+ Killed\b.*|Killed$)", re.MULTILINE)
_RANK = re.compile(r"\brank ?(\d{1,6})\b", re.IGNORECASE)


def explain_exit(tail: Tail) -> ProcessExit:
    # The text is redacted first, since a finding may quote a secret without the name that gives it away.
    diagnosis = diagnose_text(redact_log(tail.text.decode(errors="replace")))
    findings = diagnosis.findings if diagnosis.failed else []
    # `explain` takes a bare "Killed" for a lack of host memory, but `kill -9` looks the same. The kernel can tell.
    killed = any(map(_is_bare_kill, findings))
    findings = [finding for finding in findings if not _is_bare_kill(finding)]
    # Whoever pastes a log says that its job failed. Nobody says so here, so a warning at its end shows nothing.
    if findings and findings[0].confidence == "low" and "warn" in _quotes(findings[0]).lower():
        findings = []
    rank = _RANK.search(" ".join([findings[0].summary, *findings[0].evidence[:1]])) if findings else None
    return ProcessExit(
        pid=tail.pid,
        time=tail.time,
        findings=tuple(map(_reworded, findings[:_MAX_FINDINGS])),
        failed_rank=int(rank[1]) if rank else None,
        killed=killed,
        oom_killed=tail.job_had_oom_kill or (killed and tail.node_had_oom_kill),
    )


def _quotes(finding: Finding) -> str:
    return "\n".join(match[1] for line in finding.evidence if (match := _QUOTE.match(line)))


def _is_bare_kill(finding: Finding) -> bool:
    quotes = _quotes(finding)
    if finding.kind == "oom_host":
        return _KILL.search(quotes) is not None and not _NAMES_MEMORY.search(_SHELL_KILL.sub("", quotes))
    return finding.kind == "program_error" and bool(_SHELL_KILL.match(quotes))


def _reworded(finding: Finding) -> Finding:
    evidence = (f"log: {match[1]}" if (match := _QUOTE.match(line)) else line for line in finding.evidence)
    return structs.replace(finding, summary=printable(finding.summary), evidence=tuple(map(printable, evidence)))


def main() -> None:
    os.nice(_NICENESS)
    for tail in msgspec.msgpack.decode(sys.stdin.buffer.read(), type=list[Tail]):
        answer = tail.unexplained()
        with contextlib.suppress(Exception):  # one job's binary output must not cost the others their answers
            answer = explain_exit(tail)
        sys.stdout.buffer.write(msgspec.json.encode(answer) + b"\n")
        sys.stdout.buffer.flush()
