"""What a process's log and the kernel say about how it ended."""

from collections.abc import Iterable

from msgspec import Struct, structs

from gpuwatch.model.finding import Finding, node_finding
from gpuwatch.model.kinds import title_of


class OomKill(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The kernel logged that it killed a process for lack of host memory."""

    pid: int
    by_cgroup: bool = False  # a cgroup reached its limit; otherwise the whole node ran out


class ProcessExit(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A GPU process has exited, and its log has been read. A launcher's late report can bring a second one."""

    pid: int
    time: float  # Unix seconds
    findings: tuple[Finding, ...] = ()  # the failure that its log shows, the cause first
    failed_rank: int | None = None  # the rank that the log names for that failure, since ranks may share a log
    killed: bool = False  # the log shows a SIGKILL, and no reason for it
    oom_killed: bool = False  # the kernel's counters show an OOM kill in its job as it ended


def without_log_text(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Keeps what kind each finding is. Its summary, evidence and fix can all quote the log, which is private."""
    # The fields to keep are listed, so that one that is added to Finding later is private until it is listed too.
    return tuple(
        structs.replace(
            node_finding(each.kind, each.severity, f"{title_of(each.kind)}.", (), "", each.confidence),
            gpus=each.gpus,
            gpu_uuids=each.gpu_uuids,
            pids=each.pids,
            users=each.users,
            job=each.job,
        )
        for each in findings
    )
