"""Usage reports, as the API answers them."""

from typing import Literal

from msgspec import Struct

from gpuwatch.model.finding import Alert
from gpuwatch.model.host_use import HostUse
from gpuwatch.model.job import Job
from gpuwatch.model.postmortem import PostMortem

Grouping = Literal[
    "user", "job", "account", "partition", "namespace", "workload", "node", "model", "day", "week", "month"
]
CALENDAR_GROUPINGS = ("day", "week", "month")
SORT_COLUMNS = ("name", "held", "used", "weighted", "wasted", "idle", "stalled", "stray", "utilization", "kwh", "cost")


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
    weighted_hours: float | None = None  # held time weighted by utilization: an hour at 30% counts 0.3
    cost: float | None = None  # null where no price applies
    unpriced_hours: float | None = None  # held on models with no price, and so not in `cost`; null without such prices


class UsageRow(Usage, frozen=True, kw_only=True):
    name: str | None  # the user, job id, account, NAMESPACE/WORKLOAD and so on; null where it is not known
    user: str | None = None  # by job
    job: Job | None = None  # by job
    no_data_hours: float | None = None  # by node or calendar: GPU-hours about which nothing was recorded
    # By calendar: the part of that UTC day, week or month that was counted.
    since: float | None = None
    until: float | None = None
    # By model or calendar, as in UsageReport.
    mean_gpus_held: float | None = None
    peak_gpus_held: float | None = None


class UsageReport(Struct, frozen=True, kw_only=True):
    by: Grouping
    # The period that was counted: the one asked for, widened to whole hours, and ending no later than now.
    since: float
    until: float
    rows: list[UsageRow]  # as `sort` asks; by default the most held first, and a calendar in its own order
    total: Usage  # of all pages
    # These are about the nodes, whoever held their GPUs.
    observed_hours: float  # GPU-hours with data, held or free
    no_data_hours: float
    unheld_energy_kwh: float | None  # drawn by GPUs that nobody held
    recorded_since: float | None  # when the records begin
    next: str | None
    filters: dict[str, str] = {}
    currency: str | None = None  # null if no price is set
    mean_gpus_held: float | None = None
    # The highest mean over 5 minutes. It is kept for the whole cluster and each model, so other filters leave it null.
    peak_gpus_held: float | None = None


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
    model: str | None = None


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
    # It has no process and no reservation, and its nodes have reported since. A job may be neither running nor ended.
    ended: bool = False
    silent_nodes: list[str] = []  # those that stopped reporting while it was on them
    # Its use of its hosts while charts still cover it. Over several nodes, CPUs and RAM are summed.
    host_mean: HostUse = HostUse()
    host_peak: HostUse = HostUse()
    currency: str | None = None
    low_utilization_percent: float = 0  # below which the verdict calls its use little
    verdict: str = ""  # one sentence
    ending: str | None = None  # how it ended, in words that follow "Ended:"
    advice: list[str] = []  # `backticks` mark what is to be typed


class PostMortemList(Struct, frozen=True, kw_only=True):
    postmortems: list[PostMortem]  # newest first
    next: str | None
