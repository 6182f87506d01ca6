"""Findings and alerts, in the shape that the API, webhooks and `--json` share."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field, structs

from gpuwatch.model.job import Job
from gpuwatch.model.kinds import traits_of

Severity = Literal["info", "warning", "critical"]
Confidence = Literal["low", "medium", "high"]
Source = Literal["agent", "hub"]
NextAction = Literal["inspect", "reset", "reboot", "replace"]
ACTION_RANK: dict[str | None, int] = {None: 0, "inspect": 1, "reset": 2, "reboot": 3, "replace": 4}
SEVERITY_RANK: dict[str, int] = {"info": 0, "warning": 1, "critical": 2}


class Bystander(Struct, frozen=True, kw_only=True):
    """A job that someone else's problem puts at risk."""

    user: str | None
    job: Job | None
    pids: tuple[int, ...]
    memory_used: int | None = None


class Finding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The fields without a default are always written; the others only where they apply.

    All text is plain. In `fix`, `backticks` mark what is to be typed or copied.
    """

    kind: str
    severity: Severity
    confidence: Confidence
    gpus: tuple[int, ...]
    gpu_uuids: tuple[str, ...]
    pids: tuple[int, ...]
    users: tuple[str, ...]
    job: Job | None
    summary: str
    evidence: tuple[str, ...]
    fix: str
    mig_uuid: str | None = None
    wasted_bytes: int | None = None
    at_risk: tuple[Bystander, ...] = ()
    eta_seconds: float | None = None
    eta_range_seconds: tuple[float, float] | None = None
    growth_bytes_per_second: float | None = None
    # For a fault of the machine: `fix` in one word, and stable names for what was seen, the worst first. A name such
    # as `xid_79` or `pcie_width` is the same each time that the fault returns.
    next_action: NextAction | None = None
    symptoms: tuple[str, ...] = ()
    recurring: bool = False  # it stands for a mild fault that keeps coming back, and lasts between the repeats
    headroom_bytes: int | None = None  # what is free when the job is at its recent peak
    # For `low_utilization`: the likeliest of cpu_limit, data_loaders, cpu_bound, io_wait, unused_gpus and small_job,
    # or unknown. For `straggler`: slow_clock, pcie_link, nvlink, network_link, shared_gpu or idle_rank.
    reason: str | None = None

    @property
    def key(self) -> str:
        """What makes two findings on one node the same problem: kind, GPU and job, never the pids."""
        job = f"{self.job.kind}:{self.job.id}" if self.job else ""
        return f"{self.kind}|{self.mig_uuid or ','.join(sorted(self.gpu_uuids))}|{job}"

    @property
    def owner(self) -> tuple[str, ...]:
        """Whose share of a limit it counts against. A pod may name no user, and then its namespace stands for one."""
        return self.users or ((self.job.namespace,) if self.job and self.job.namespace else ())

    @property
    def is_notice(self) -> bool:
        return self.severity == "info" and traits_of(self.kind).notice_at_info

    @property
    def is_problem(self) -> bool:
        return not self.is_notice and not traits_of(self.kind).tile_only


def node_finding(
    kind: str,
    severity: Severity,
    summary: str,
    evidence: Sequence[str],
    fix: str,
    confidence: Confidence = "high",
    **optional: Any,
) -> Finding:
    """A finding about no GPU, process or job in particular. `optional` are the fields that have a default."""
    return Finding(
        kind=kind,
        severity=severity,
        confidence=confidence,
        gpus=(),
        gpu_uuids=(),
        pids=(),
        users=(),
        job=None,
        summary=summary,
        evidence=tuple(evidence),
        fix=fix,
        **optional,
    )


class Alert(Finding, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    state: Literal["firing", "resolved"]
    started_at: float
    time: float  # of its latest change of state, severity or pids
    node: str  # the one most at fault
    revision: int  # counts those changes, so that their order does not depend on a clock
    # When the text and values were last brought up to date; `eta_seconds` counts from here.
    observed_at: float
    # A factory, unlike a plain default, makes msgspec always write the field.
    source: Source = field(default_factory=lambda: "agent")
    nodes: tuple[str, ...] = ()  # all that it concerns, `node` included

    def __post_init__(self) -> None:
        """Fills in `source` and `nodes`, which the alerts that release 0.1.0 stores and sends do not have."""
        if not self.nodes:
            structs.force_setattr(self, "nodes", (self.node,))
            if traits_of(self.kind).found_by == "hub":
                structs.force_setattr(self, "source", "hub")
