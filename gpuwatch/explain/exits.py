"""The agent's short-lived child, which explains the ends of logs: it reads Tails and writes a ProcessExit for each."""

import contextlib
import os
import re
import sys

import msgspec
from msgspec import structs

from gpuwatch.collect.logs.followed import Tail
from gpuwatch.collect.redaction import redact_log
from gpuwatch.explain.diagnose import explain_text
from gpuwatch.model.exits import ProcessExit
from gpuwatch.model.finding import Finding
from gpuwatch.text import printable

_NICENESS = 5
_MAX_FINDINGS = 4
# These are read from a table or a series that a job printed. They describe a state, and show no failure.
_STATE_KINDS = {
    *("stray_context", "unassigned_gpu", "idle_holder", "idle_allocation", "orphan_memory"),
    *("oom_risk", "memory_leak", "stalled_job", "throttled", "monitor_blind"),
}
# Lines are numbered from the start of what was read, which is not the start of the file.
_QUOTE = re.compile(r"line \d+: (.*)", re.DOTALL)
_NAMES_MEMORY = re.compile(r"oom|memory|alloc|\bshm\b", re.IGNORECASE)
_RANK = re.compile(r"\brank ?(\d{1,6})\b", re.IGNORECASE)


def explain_exit(tail: Tail) -> ProcessExit:
    # The text is redacted first, since a finding may quote a secret without the name that gives it away.
    findings = [each for each in explain_text(redact_log(tail.text.decode(errors="replace"))) if _is_failure(each)]
    # `explain` takes a bare "Killed" for a lack of host memory, but `kill -9` looks the same. The kernel can tell.
    killed = any(map(_is_bare_kill, findings))
    findings = [finding for finding in findings if not _is_bare_kill(finding)]
    if not findings or findings[0].confidence == "low":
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


def _is_failure(finding: Finding) -> bool:
    return finding.kind not in _STATE_KINDS


def _is_bare_kill(finding: Finding) -> bool:
    quotes = (match[1] for line in finding.evidence if (match := _QUOTE.match(line)))
    return finding.kind == "oom_host" and not any(map(_NAMES_MEMORY.search, quotes))


def _reworded(finding: Finding) -> Finding:
    evidence = (f"log: {match[1]}" if (match := _QUOTE.match(line)) else line for line in finding.evidence)
    return structs.replace(finding, summary=printable(finding.summary), evidence=tuple(map(printable, evidence)))


def main() -> None:
    os.nice(_NICENESS)
    for tail in msgspec.msgpack.decode(sys.stdin.buffer.read(), type=list[Tail]):
        answer = ProcessExit(pid=tail.pid, time=tail.time, oom_killed=tail.job_had_oom_kill)
        with contextlib.suppress(Exception):  # one job's binary output must not cost the others their answers
            answer = explain_exit(tail)
        sys.stdout.buffer.write(msgspec.json.encode(answer) + b"\n")
        sys.stdout.buffer.flush()
