"""A job's report in words: the verdict, the figures behind it, and advice. The command, page and mail share them."""

import re
from collections.abc import Iterator

from msgspec import structs

from gpuwatch.model.finding import SEVERITY_RANK, Alert
from gpuwatch.model.kinds import title_of, traits_of
from gpuwatch.model.postmortem import PostMortem
from gpuwatch.model.usage import JobGpu, JobReport
from gpuwatch.text import counted, format_amount, format_duration, format_size, listed

# A shorter job is mostly start-up, so its mean utilization says nothing about the program.
_MIN_JUDGED_SECONDS = 600
# Loading data and saving checkpoints take less than this of a healthy job's time.
_MIN_MENTIONED_WASTE_FRACTION = 0.25
# The mean of a GPU that the job never gave work. A context alone causes a little.
_MAX_UNUSED_PERCENT = 1
# From here a job has used nearly all the CPUs or RAM that it was granted.
_MIN_EXHAUSTED_FRACTION = 0.9
# Loading data in the background keeps a healthy job's I/O wait below this.
_MIN_BLAMED_IO_WAIT_PERCENT = 30
# A job that peaked below this part of its card's memory would fit a MIG slice or a much smaller card.
_MAX_SMALL_JOB_MEMORY_FRACTION = 0.25
_MAX_ADVICE = 5

# These kinds' fixes say how to end or inspect the live job, which an ended job's owner cannot do.
_NEXT_TIME = {
    "idle_holder": "Next time, let the program exit when its work is done, so that the GPU is free for others.",
    "idle_allocation": "Next time, ask only for the GPUs that the program uses, and only for as long as it uses them.",
    "stalled_job": "Next time, set a timeout on collectives and data loading, so that a hang ends the job.",
    "oom_risk": "If its memory was still growing, find what each step keeps before you run it for longer.",
    "memory_leak": (
        "Before the next run, look for tensors that are kept from step to step, such as a loss that is logged without "
        ".item()."
    ),
}
_NEXT_TIME_AFTER_STRAGGLER = {
    "idle_rank": "Before the next run, look at the slow rank's data loader, its share of the data and its CPUs.",
    "shared_gpu": "Next time, run it on GPUs that no other job uses.",
}
_ACTS_ON_A_LIVE_JOB = re.compile(
    r"`(?:sudo )?(?:scancel|kill|fg|py-spy|scontrol (?:requeue|suspend)"
    r"|(?:docker|podman|kubectl)[^`]* (?:stop|kill|exec|delete|scale))\b"
)
_SENTENCE_BREAK = re.compile(r"(?<=\.) (?=[A-Z])")


def with_verdict(report: JobReport) -> JobReport:
    """Fills in the words from the figures. Only `advice` can quote the job's log, through a post-mortem's fix."""
    return structs.replace(
        report,
        verdict=_verdict(report),
        ending=_ending(report),
        advice=list(dict.fromkeys(filter(None, _advice(report))))[:_MAX_ADVICE],
    )


def facts(report: JobReport) -> list[tuple[str, str]]:
    """The figures as labels and texts, in the order in which a report gives them. Unknown ones are left out."""
    usage, mean, peak = report.usage, report.host_mean, report.host_peak
    amounts = {
        "held": usage.held_hours,
        "used": usage.used_hours,
        "weighted by utilization": usage.weighted_hours,
        "idle, stalled or stray": usage.wasted_hours or None,
        "unknown": usage.unknown_hours or None,
    }
    hours = [f"{format_amount(amount)} {label}" for label, amount in amounts.items() if amount is not None]
    known = "not known" if usage.mean_utilization is None else f"{usage.mean_utilization:.0f}% mean utilization"
    found = [("Efficiency", known), ("GPU-hours", ", ".join(hours))]
    fullest = _fullest(report)
    if fullest.peak_memory is not None:
        place = f"{fullest.node} GPU {fullest.gpu}"
        found.append(("Peak memory", f"{_size_of(fullest.peak_memory, fullest.memory_total)}, on {place}"))
    if mean.cpus_used is not None:
        granted = f" of {peak.cpus_granted:g}" if peak.cpus_granted else ""
        found.append(("CPU", f"{mean.cpus_used:.1f}{granted} cores on average"))
    if peak.ram_used is not None:
        found.append(("RAM", f"{_size_of(peak.ram_used, peak.ram_limit)} at its peak"))
    if usage.energy_kwh:
        found.append(("Energy", f"{format_amount(usage.energy_kwh)} kWh"))
    if usage.cost is not None:
        cost = f"{format_amount(usage.cost)} {report.currency}"
        if usage.unpriced_hours:
            cost += f", without {format_amount(usage.unpriced_hours)} GPU-hours that have no price"
        found.append(("Cost", cost))
    return [*found, ("Ended", report.ending)] if report.ending else found


def fix_of(alert: Alert, report: JobReport) -> str:
    """What the job's owner can do about one of the report's findings. It may be empty."""
    if not is_own(alert, report):
        return ""
    if not report.ended:
        return alert.fix
    if alert.kind == "straggler":
        hardware = f"Tell the admin of the slow rank on {alert.node}, and avoid that node until it is repaired."
        return _NEXT_TIME_AFTER_STRAGGLER.get(alert.reason or "", hardware)
    sentences = _SENTENCE_BREAK.split(alert.fix)
    return _NEXT_TIME.get(alert.kind) or " ".join(each for each in sentences if not _ACTS_ON_A_LIVE_JOB.search(each))


def is_own(alert: Alert, report: JobReport) -> bool:
    """False for the fault of a machine or of another job, which put this job at risk."""
    return alert.job is not None and any(alert.job.id == job.id for job in report.jobs)


def _is_another_jobs(alert: Alert, report: JobReport) -> bool:
    return not is_own(alert, report) and not traits_of(alert.kind).about_machine


def _verdict(report: JobReport) -> str:
    length = format_duration(report.last_seen - report.first_seen)
    if report.silent_nodes and not report.running and not _failure(report):
        verb = "is" if len(report.silent_nodes) == 1 else "are"
        return f"Whether the job still runs is not known, since {listed(report.silent_nodes, 3)} {verb} not reporting."
    if failure := _failure(report):
        # An array's other tasks, or a job's other processes, may have gone on.
        who = "The job failed" if report.ended and _is_one_run(report) else "A part of the job failed"
        after = format_duration(max(0, failure.time - report.first_seen))
        return f"{who} after {after}, on {failure.node} GPU {failure.gpu}: {_cause(failure)}."
    usage, cards = report.usage, _cards(report)
    held = f"The job {'held' if report.ended else 'has held'} {cards} for {length}"
    if usage.mean_utilization is None:
        sentence = f"{held}, and no reading {'told' if report.ended else 'tells'} how much work it did"
    elif _is_wasteful(report):
        parts = {"idle": usage.idle_hours, "stalled": usage.stalled_hours, "a stray context": usage.stray_hours}
        kinds = " or ".join(kind for kind, hours in parts.items() if hours >= usage.wasted_hours / 10)
        sentence = f"{held}, and wasted {usage.wasted_hours / usage.held_hours:.0%} of that time ({kinds})"
    elif _is_underused(report):
        made = "made" if report.ended else "has made"
        sentence = f"The job {made} little use of {cards}: {usage.mean_utilization:.0f}% utilization over {length}"
    else:
        sentence = f"{held} at {usage.mean_utilization:.0f}% utilization"
    # The sentence has already said what these kinds say.
    said = {"low_utilization", *(("idle_holder", "idle_allocation", "stalled_job") if _is_wasteful(report) else ())}
    titles = dict.fromkeys(
        _lowercase(title_of(alert.kind)) + (" (another job's)" if _is_another_jobs(alert, report) else "")
        for alert in _worst_first(report)
        if alert.severity != "info" and (alert.kind not in said or _is_another_jobs(alert, report))
    )
    return f"{sentence}; gpuwatch found: {listed(titles, 3)}." if titles else f"{sentence}."


def _ending(report: JobReport) -> str | None:
    if not report.ended:
        return None
    if failure := _failure(report):
        return f"{'failed' if _is_one_run(report) else 'a part failed'}: {_cause(failure)}"
    if report.postmortems:
        return "with a post-mortem whose cause no log confirms"
    return "with no failure seen; gpuwatch does not know its exit status"


def _advice(report: JobReport) -> Iterator[str]:
    failure = _failure(report)
    if failure and failure.findings:
        yield failure.findings[0].fix
    elif report.ended and report.postmortems:
        yield "If it failed, `gpuwatch explain LOG` reads its log."
    kinds = set()
    for alert in _worst_first(report):
        if alert.kind in kinds or _is_another_jobs(alert, report) or not (report.ended or alert.state == "firing"):
            continue
        kinds.add(alert.kind)
        if not traits_of(alert.kind).about_machine:
            yield fix_of(alert, report)
        elif alert.severity != "info":
            yield f"Tell the admin of the finding on {alert.node}: {_lowercase(title_of(alert.kind))}."
    if not kinds & {"low_utilization", *_NEXT_TIME} and not failure:
        yield from _efficiency_advice(report)
    used, limit = report.host_peak.ram_used, report.host_peak.ram_limit
    if used and limit and used >= limit * _MIN_EXHAUSTED_FRACTION:
        yield f"Its RAM reached {used / limit:.0%} of its limit. Ask for more, or use fewer data loaders."


def _efficiency_advice(report: JobReport) -> Iterator[str]:
    """From the whole job's means, for a job that no alert explains, such as one that ended within the hour."""
    if not _is_long_enough(report):
        return
    mean, fullest = report.host_mean, _fullest(report)
    known = [gpu.mean_utilization for gpu in report.gpus if gpu.mean_utilization is not None]
    unused = sum(percent < _MAX_UNUSED_PERCENT for percent in known)
    if 0 < unused < len(known):
        yield f"It gave no work to {unused} of its {len(report.gpus)} GPUs. Ask for fewer, or start a rank on each."
    elif _is_wasteful(report):
        yield "Hold a GPU only while the program uses it: prepare data, and work interactively, without one."
    elif not _is_underused(report):
        return
    elif mean.cpus_used and mean.cpus_granted and mean.cpus_used >= mean.cpus_granted * _MIN_EXHAUSTED_FRACTION:
        yield "It kept all its CPUs busy, so they likely held the GPU back. Ask for more CPUs, and add data loaders."
    elif (waited := max(mean.io_wait or 0, mean.io_pressure or 0)) >= _MIN_BLAMED_IO_WAIT_PERCENT:
        yield f"It waited on I/O for {waited:.0f}% of the time. Copy its data to a local disk, or read larger files."
    elif 0 < (fullest.peak_memory or 0) < (fullest.memory_total or 0) * _MAX_SMALL_JOB_MEMORY_FRACTION:
        size = _size_of(fullest.peak_memory or 0, fullest.memory_total)
        yield f"Its memory peaked at {size}. Try larger batches, or else a smaller card or a MIG slice."
    else:
        yield "The readings name no reason. Profile a few steps to see what the GPU waits for."


def _failure(report: JobReport) -> PostMortem | None:
    """The latest confirmed failure."""
    return next((postmortem for postmortem in report.postmortems if postmortem.confirmed), None)


def _cause(failure: PostMortem) -> str:
    return _lowercase(title_of(failure.findings[0].kind)) if failure.findings else "its post-mortem has the cause"


def _worst_first(report: JobReport) -> list[Alert]:
    return sorted(report.findings, key=lambda alert: (-SEVERITY_RANK[alert.severity], -traits_of(alert.kind).priority))


def _is_one_run(report: JobReport) -> bool:
    return len({job.run for job in report.jobs}) == 1


def _is_long_enough(report: JobReport) -> bool:
    return report.last_seen - report.first_seen >= _MIN_JUDGED_SECONDS


def _is_wasteful(report: JobReport) -> bool:
    usage = report.usage
    return _is_long_enough(report) and usage.wasted_hours > usage.held_hours * _MIN_MENTIONED_WASTE_FRACTION


def _is_underused(report: JobReport) -> bool:
    percent = report.usage.mean_utilization
    return _is_long_enough(report) and percent is not None and percent < report.low_utilization_percent


def _fullest(report: JobReport) -> JobGpu:
    return max(report.gpus, key=lambda gpu: gpu.peak_memory or 0)


def _cards(report: JobReport) -> str:
    """`2 GPUs (H100 80GB HBM3)`."""
    models = dict.fromkeys(gpu.model.removeprefix("NVIDIA ") for gpu in report.gpus if gpu.model)
    return counted(len(report.gpus), "GPU") + (f" ({listed(models, 2)})" if models else "")


def _size_of(size: int, capacity: int | None) -> str:
    return format_size(size) + (f" of {format_size(capacity)}" if capacity else "")


def _lowercase(title: str) -> str:
    """A title for the middle of a sentence. One that starts with a name such as GPU or NVLink keeps its capital."""
    return title if title[1:2].isupper() else title[:1].lower() + title[1:]
