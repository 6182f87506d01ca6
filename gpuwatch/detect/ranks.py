"""The ranks of a distributed job, as the rules for stalls and stragglers see them."""

from collections.abc import Collection, Iterable

from gpuwatch.detect.commands import process_command
from gpuwatch.model.finding import Alert
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.job import Job
from gpuwatch.text import MIB

JobKey = tuple[str | None, ...]

# Utilization and activity are in percent.
# A spinning kernel on an H200 gave utilization 100, SM activity 0.8 and memory utilization 0.
_MIN_BUSY_UTILIZATION = 95
MAX_SPIN_ACTIVITY = 3
_MAX_TENSOR_ACTIVITY = 0.5
_MAX_NVLINK_BYTES_PER_SECOND = 256 * MIB  # more than this is a transfer, however few SMs it takes
IDLE_UTILIZATION = 5  # a GPU at or below this does no work
# The states in /proc in which a rank cannot take part in a collective, each with the words for it.
HALTED_STATES = {"T": "is stopped", "t": "is stopped by a debugger", "Z": "has died"}
BLOCKED_STATES = HALTED_STATES | {"D": "is blocked on I/O"}


def job_key(job: Job, user: str | None) -> JobKey:
    """A scheduler's id is unique. A group is not: two users or namespaces can have the same MASTER_ADDR and port."""
    return (job.group, user, job.namespace) if job.group else (job.id,)


def alerts_by_job(alerts: Iterable[Alert], kind: str) -> dict[JobKey, list[Alert]]:
    jobs: dict[JobKey, list[Alert]] = {}
    for alert in alerts:
        if alert.kind == kind and alert.job:
            jobs.setdefault(job_key(alert.job, next(iter(alert.users), None)), []).append(alert)
    return jobs


def may_be_spinning(gpu: Gpu) -> bool:
    """Whether the GPU reads as fully busy while it moves no data, as when a collective waits in a spin loop."""
    nvlink_traffic = max(gpu.nvlink_tx_bytes_per_second or 0, gpu.nvlink_rx_bytes_per_second or 0)
    return (
        (gpu.utilization or 0) >= _MIN_BUSY_UTILIZATION
        and max(gpu.memory_utilization or 0, gpu.dram_activity or 0) <= MAX_SPIN_ACTIVITY
        and (gpu.tensor_activity or 0) <= _MAX_TENSOR_ACTIVITY
        and nvlink_traffic <= _MAX_NVLINK_BYTES_PER_SECOND
    )


def rank_gpus(gpus: Iterable[Gpu], pids: Collection[int]) -> dict[int, Gpu]:
    """The ranks among a job's processes, each with its own GPU."""
    return rank_gpus_among((gpu, each) for gpu in gpus for each in gpu.allocations or () if each.pid in pids)


def rank_gpus_among(allocations: Iterable[tuple[Gpu, Allocation]]) -> dict[int, Gpu]:
    """As `rank_gpus`, from the job's allocations.

    A process's own GPU is the one where it holds the most memory. Of the processes that share an own GPU, the largest
    is the rank, and the others are data loaders.
    """
    largest: dict[int, tuple[int, Gpu]] = {}
    for gpu, allocation in allocations:
        size = allocation.memory_used or 0
        if size >= largest.get(allocation.pid, (0,))[0]:
            largest[allocation.pid] = size, gpu
    by_gpu = {gpu.uuid: (pid, gpu) for pid, (_, gpu) in sorted(largest.items(), key=lambda item: item[1][0])}
    return dict(by_gpu.values())


def stall_fix(pid: int | None, node: str | None = None, job: Job | None = None) -> str:
    dump = process_command("py-spy dump --pid PID", pid or "PID", job, node)
    return (
        f"See where it waits with {dump}, then restart the "
        "job from its last checkpoint. For a hung collective, `NCCL_DEBUG=INFO` and a timeout on the process group "
        "show which rank never arrived."
    )
