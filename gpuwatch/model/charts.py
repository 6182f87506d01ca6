"""History as the API answers it: columns of equal length, in which null is a gap."""

from msgspec import Struct

from gpuwatch.model.host_use import HostUse
from gpuwatch.model.job import Job

Column = list[float | None]


class Band(Struct, kw_only=True):
    """One reading's lowest, mean and highest value in each step."""

    min: Column
    mean: Column
    max: Column


class Chart(Struct, kw_only=True):
    times: list[int]  # the start of each step, in Unix seconds
    step: int  # seconds
    source: str  # sqlite or prometheus
    unavailable: str | None = None  # why there is no data, as a sentence


class ProcessSeries(Struct, kw_only=True):
    """Null while it was not on the GPU. With no pid, it is a sum: of a job's processes, or of those left unlisted."""

    pid: int | None
    name: str
    user: str | None
    job: Job | None
    memory: Column  # bytes, the mean over the step, so that the processes stack up to the GPU's mean
    peak_memory: Column
    utilization: Column  # percent


class GpuSeries(Struct, kw_only=True):
    uuid: str
    index: int
    memory_total: int | None = None
    power_limit_watts: float | None = None
    # The readings that history keeps, by their names and in their units in Gpu. One with no value in range is absent.
    readings: dict[str, Band] = {}
    clock_event_reasons: list[int | None]  # NVML's bit mask of every reason seen in the step


class GpuHistory(Chart, kw_only=True):
    node: str
    gpu: GpuSeries | None = None  # null if nothing was recorded in this range
    processes: list[ProcessSeries] = []  # in order of appearance


class NodeHistory(Chart, kw_only=True):
    node: str
    gpus: list[GpuSeries] = []


class ShareSeries(Struct, kw_only=True):
    """A job's or a user's processes on one GPU, summed."""

    node: str
    gpu: int
    uuid: str
    memory: Column  # bytes, the mean over the whole step, so that the GPUs add up to the owner's mean
    peak_memory: Column
    utilization: Column  # percent, the mean over the part of the step in which any of the processes was there
    clock_event_reasons: list[int | None] = []  # the GPU's, as in GpuSeries, while the processes were on it


class HostSeries(Struct, kw_only=True):
    """A job's use of its hosts. Over several nodes, CPUs and RAM are summed, and a percentage is the highest."""

    # The readings by their names and in their units in HostUse. One with no value in range is absent.
    mean: dict[str, Column] = {}
    max: dict[str, Column] = {}
    overall_mean: HostUse = HostUse()  # over the steps that have a value
    overall_max: HostUse = HostUse()


class NodeGap(Struct, kw_only=True):
    """Steps in which a node has no readings, though the job or user was on it, or was when it last reported."""

    node: str
    since: int
    until: int


class OwnerHistory(Chart, kw_only=True):
    """A job or a user, on all nodes. What is combined over nodes is null in the steps of `gaps`."""

    memory: Column = []  # bytes, on all its GPUs together
    peak_memory: Column = []  # the sum of each GPU's peak, though they may have peaked at different times in a step
    utilization: Column = []  # percent, the mean over its GPUs
    gpu_count: list[int | None] = []
    gpus: list[ShareSeries] = []  # a user's with the most memory; a job's whose utilization is furthest from its median
    gpus_left_out: int = 0  # they count in the totals
    host: HostSeries | None = None  # only for a job, and null if nothing of it was recorded
    gaps: list[NodeGap] = []  # the latest steps are often among them, until every node has pushed
    nodes_left_out: list[str] = []  # those with no readings in the whole range, which count in no total
