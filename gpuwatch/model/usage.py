"""Usage reports, as the API answers them."""

from typing import Literal

from msgspec import Struct

from gpuwatch.model.finding import Alert
from gpuwatch.model.job import Job
from gpuwatch.model.postmortem import PostMortem

Grouping = Literal["user", "job", "account", "namespace", "workload", "node"]


class Usage(Struct, frozen=True, kw_only=True):
    """GPU-hours. Held time that is not used, wasted or unknown is pauses of under a minute."""

    held_hours: float
    used_hours: float
    wasted_hours: float  # the sum of the next three
    idle_hours: float
    stalled_hours: float
    stray_hours: float
    unknown_hours: float  # held, with no reading that tells whether it worked
    mean_utilization: float | None  # percent, while held
    energy_kwh: float | None


class UsageRow(Usage, frozen=True, kw_only=True):
    name: str | None  # the user, job id, account, NAMESPACE/WORKLOAD and so on; null where it is not known
    user: str | None = None  # by job
    job: Job | None = None  # by job
    no_data_hours: float | None = None  # by node: GPU-hours about which nothing was recorded


class UsageReport(Struct, frozen=True, kw_only=True):
    by: Grouping
    # The period that was counted: the one asked for, widened to whole hours, and ending no later than now.
    since: float
    until: float
    rows: list[UsageRow]  # most held first
    total: Usage  # of all pages
    # These are about the nodes, whoever held their GPUs.
    observed_hours: float  # GPU-hours with data, held or free
    no_data_hours: float
    unheld_energy_kwh: float | None  # drawn by GPUs that nobody held
    recorded_since: float | None  # when the records begin
    next: str | None


class JobGpu(Struct, frozen=True, kw_only=True):
    node: str
    gpu: int
    uuid: str
    first_seen: float
    last_seen: float
    peak_memory: int | None
    memory_total: int | None
    held_hours: float
    mean_utilization: float | None


class JobReport(Struct, frozen=True, kw_only=True):
    id: str  # as asked for
    jobs: list[Job]  # more than one for a whole Slurm array, or a run of several pods
    users: list[str]
    running: bool  # it has processes on a GPU now
    first_seen: float
    last_seen: float
    peak_memory: int | None  # on any one GPU
    usage: Usage
    gpus: list[JobGpu]
    findings: list[Alert]  # about it, or that put it at risk; newest first
    postmortems: list[PostMortem]  # one for each failure, newest first
    awaiting_log: bool = False  # a process has just ended and its log is being read, so a post-mortem may follow


class PostMortemList(Struct, frozen=True, kw_only=True):
    postmortems: list[PostMortem]  # newest first
    next: str | None
