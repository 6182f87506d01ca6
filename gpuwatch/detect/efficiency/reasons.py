"""Why a job makes little use of its GPUs: the likeliest reason, its evidence, and what to do."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuwatch.detect.commands import gpu_request
from gpuwatch.detect.efficiency.devices import JobDevice
from gpuwatch.detect.efficiency.window import UtilizationWindow
from gpuwatch.knowledge.versions import parse_version
from gpuwatch.model.finding import Confidence
from gpuwatch.model.gpu_sizes import GpuSize
from gpuwatch.model.job import Job
from gpuwatch.text import counted, format_size, listed

MAX_UNUSED_PERCENT = 1
# A job that is short of CPUs still pauses now and then, as for its GPU's steps and between epochs.
_MIN_SATURATED_FRACTION = 0.85
# Checkpoints and logging block a healthy job for a few percent of its time.
_MIN_WAITING_PERCENT = 30
_MIN_MEAN_BUSY_WORKERS = 0.5
_MIN_RAM_FRACTION_NEAR_LIMIT = 0.9
_MAX_SMALL_MEMORY_FRACTION = 1 / 3
# A card is suggested only if it leaves room above the job's peak, and is clearly smaller than the present one.
_MIN_FIT_PEAKS = 1.25
_MAX_FIT_FRACTION = 0.75
# Current frameworks have dropped the cards before Volta, so a job on a newer card may not run on those.
_MIN_FIT_CAPABILITY = (7, 0)


class JobUse(NamedTuple):
    job: Job
    window: UtilizationWindow
    devices: Sequence[JobDevice]
    empty_gpus: int  # granted to it, with none of its processes
    threshold: float
    sizes: Sequence[GpuSize]  # that the cluster offers

    @property
    def uuids(self) -> list[str]:
        return [device.uuid for device in self.devices]

    @property
    def utilization(self) -> float:
        return self.window.utilization(self.uuids)

    @property
    def peak_memory(self) -> float | None:
        """On any one of its devices."""
        return self.window.peak_memory(self.uuids)

    @property
    def memory_total(self) -> int | None:
        return min((size for device in self.devices if (size := device.memory_total)), default=None)


class LowUtilizationCause(NamedTuple):
    reason: str
    confidence: Confidence
    clause: str  # ends the alert's summary
    fix: str
    evidence: tuple[str, ...] = ()


def explain_low_use(use: JobUse) -> LowUtilizationCause:
    means = [use.window.utilization([uuid]) for uuid in use.uuids]
    working = [mean for mean in means if mean >= MAX_UNUSED_PERCENT]
    unused = _unused_gpus(use, len(working))
    # The host is the reason only if the GPUs that do work are short of work too.
    if unused and sum(working) / len(working) >= use.threshold:
        explanation = unused
    else:
        explanation = _held_back_by_host(use) or unused or _small_job(use) or _no_reason(use)
    if explanation.reason != "small_job" and (fit := _smaller_gpu(use)):
        explanation = explanation._replace(fix=f"{explanation.fix} At this pace, it would also fit on {fit}.")
    evidence = [*explanation.evidence, *_host_evidence(use.window)]
    if len(means) > 1:
        each = (f"{mean:.0f}% on GPU {device.gpu.index}" for mean, device in zip(means, use.devices, strict=True))
        evidence.append(f"It averaged {listed(each)}.")
    if use.peak_memory and use.memory_total:
        evidence.append(f"Its GPU memory peaked at {format_size(use.peak_memory)} of {format_size(use.memory_total)}.")
    return explanation._replace(evidence=tuple(evidence))


def serving_fix(use: JobUse) -> str:
    fit = _smaller_gpu(use)
    return f"If traffic stays this low, run fewer replicas or share the GPU{f', or move it to {fit}' if fit else ''}."


def _unused_gpus(use: JobUse, working: int) -> LowUtilizationCause | None:
    held = len(use.devices) + use.empty_gpus
    if not 0 < working < held:
        return None
    return LowUtilizationCause(
        "unused_gpus",
        "high",
        f"it uses only {working} of its {held} GPUs",
        f"Give it only what it uses, with {gpu_request(use.job, working) or '`CUDA_VISIBLE_DEVICES`'}, or start a "
        f"process for each GPU, as with `torchrun --nproc-per-node={held}`.",
    )


def _held_back_by_host(use: JobUse) -> LowUtilizationCause | None:
    mean = use.window.host_mean
    used, granted = mean("cpus_used") or 0, mean("cpus_granted")
    more_cpus = {"slurm": "`--cpus-per-task`", "kubernetes": "its `cpu` request and limit", "docker": "`--cpus`"}
    ask = f"Raise {more_cpus[use.job.kind]}" if use.job.kind in more_cpus else "Give it more CPUs"
    # A job cannot use its CPUs while it waits for its turn on them, so it is measured against the rest of the time.
    if granted and used > _MIN_SATURATED_FRACTION * granted * (1 - (mean("cpu_pressure") or 0) / 100):
        fix = f"{ask}, and run a data loader worker on each, as with `DataLoader(num_workers=...)`."
        return LowUtilizationCause("cpu_limit", "high", f"it is starved by its {_cpus(granted)}", fix)
    if max(mean("io_wait") or 0, mean("io_pressure") or 0) >= _MIN_WAITING_PERCENT:
        fix = "Copy its data to the node's own disk, pack small files into larger ones, or write less often."
        peak, limit = use.window.host_peak("ram_used"), mean("ram_limit")
        if peak and limit and peak >= _MIN_RAM_FRACTION_NEAR_LIMIT * limit:
            fix = f"Give it more RAM: it is near its limit, which leaves no room to cache files. {fix}"
        return LowUtilizationCause("io_wait", "high", "it is waiting on I/O", fix)
    if (mean("cpu_pressure") or 0) >= _MIN_WAITING_PERCENT:
        fix = f"{ask}. If it has enough, check that it is not bound to a few of them, and that nothing else uses them."
        return LowUtilizationCause("cpu_limit", "medium", "it is starved of CPU time", fix)
    if (workers := mean("busy_workers") or 0) >= _MIN_MEAN_BUSY_WORKERS:
        return LowUtilizationCause(
            "data_loaders",
            "medium",
            "its data loaders cannot keep up",
            "Run more of them, as with `DataLoader(num_workers=...)`, prepare the data beforehand, or move decoding "
            "and augmentation to the GPU.",
            (f"It had {counted(max(round(workers), 1), 'worker process', 'worker processes')} at nearly a full core.",),
        )
    if (mean("busiest_process_cpu") or 0) >= 100 * _MIN_SATURATED_FRACTION:
        return LowUtilizationCause(
            "cpu_bound",
            "medium",
            "it is starved by the CPU work of one process",
            "Load data in worker processes, as with `DataLoader(num_workers=...)`, or use larger batches. "
            "`py-spy top --pid PID` shows where a Python program spends its time.",
        )
    return None


def _small_job(use: JobUse) -> LowUtilizationCause | None:
    peak, total = use.peak_memory, use.memory_total
    # A job that has done no work is not small: it is doing something else.
    if not peak or not total or peak > _MAX_SMALL_MEMORY_FRACTION * total or use.utilization < MAX_UNUSED_PERCENT:
        return None
    fit = _smaller_gpu(use)
    other_ways = "use larger batches, or run several such jobs on one GPU"
    return LowUtilizationCause(
        "small_job",
        "low" if use.window.host_mean("cpus_used") is None else "medium",
        "it looks too small for the card",
        f"Run it on {fit}, {other_ways}." if fit else f"No smaller GPU that would fit it is known, so {other_ways}.",
    )


def _no_reason(use: JobUse) -> LowUtilizationCause:
    fix = (
        "Profile a few steps, as with `torch.profiler`. It may be waiting on the network, on other ranks or on a user."
    )
    return LowUtilizationCause("unknown", "low", "the readings do not show why", fix)


def _smaller_gpu(use: JobUse) -> str | None:
    """The smallest card or MIG profile that has room for the job's memory and, going by its size, for its work."""
    peak, total = use.peak_memory, use.memory_total
    if not peak or not total:
        return None
    working = [mean for uuid in use.uuids if (mean := use.window.utilization([uuid])) >= MAX_UNUSED_PERCENT]
    needed = max(peak * _MIN_FIT_PEAKS, total * max(working, default=0) / 100)
    min_capability = min(_capability(use.devices[0].gpu.compute_capability), _MIN_FIT_CAPABILITY)
    fitting = (
        size
        for size in use.sizes
        if needed <= size.memory_total <= total * _MAX_FIT_FRACTION
        and _capability(size.compute_capability) >= min_capability
        and not (size.is_mig and len(working) > 1)  # NCCL cannot join MIG instances
    )
    if best := min(fitting, key=lambda size: size.memory_total, default=None):
        what = f"a {best.name} MIG instance" if best.is_mig else f"the smaller {best.name}"
        return f"{what} ({format_size(best.memory_total)}, as on {best.node})"
    return None


def _capability(text: str | None) -> tuple[int, ...]:
    return parse_version(text or "") or _MIN_FIT_CAPABILITY


def _cpus(count: float) -> str:
    return "1 CPU" if round(count, 1) == 1 else f"{round(count, 1):g} CPUs"


def _host_evidence(window: UtilizationWindow) -> list[str]:
    mean = window.host_mean
    used, granted = mean("cpus_used"), mean("cpus_granted")
    if used is None:
        return ["Its use of CPUs and its I/O could not be read."]
    cpus = f"{used:.1f} of its {_cpus(granted)}" if granted else _cpus(used)
    busiest = mean("busiest_process_cpu")
    lines = [f"It used {cpus}" + ("." if busiest is None else f", and its busiest process {busiest:.0f}% of a core.")]
    io = [value for value in (mean("io_wait"), mean("io_pressure")) if value is not None]
    waits = {"on I/O": max(io, default=None), "for a CPU": mean("cpu_pressure")}
    if known := [f"{what} for {share:.0f}% of the time" for what, share in waits.items() if share is not None]:
        lines.append(f"Some part of it waited {listed(known)}.")
    if (peak := window.host_peak("ram_used")) and (limit := mean("ram_limit")):
        lines.append(f"Its RAM peaked at {format_size(peak)} of {format_size(limit)}.")
    return lines
