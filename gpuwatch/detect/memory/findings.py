"""Puts forecasts, squeezes and low headroom into words."""

from gpuwatch.config.forecast import MemorySettings
from gpuwatch.detect.base import subject
from gpuwatch.detect.lookups import bystanders, name_of
from gpuwatch.detect.memory.growth import CRITICAL, LEAK, Forecast
from gpuwatch.detect.memory.pools import Pool
from gpuwatch.detect.memory.squeeze import Squeeze
from gpuwatch.detect.memory.track import UNKNOWN_OWNER, Track
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.finding import Finding
from gpuwatch.text import MIB, counted, format_duration, format_size, listed

_FIND_THE_LEAK = (
    "Save a checkpoint while there is time. Then look for tensors kept from step to step: log `loss.item()` and not "
    "`loss`, `.detach().cpu()` what goes into lists, and evaluate under `torch.no_grad()`. "
    "`torch.cuda.memory._record_memory_history()` shows what piles up. A cache that is meant to fill will stop, and "
    "this alert then resolves."
)
_MAKE_ROOM = (
    "Most such jobs finish, but save checkpoints often, so that an OOM costs little. For more room, lower the batch "
    "size or cap the sequence length, or try `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
)
# The odds are those that `python -m benchmarks.real_runs` measures.
_HEADROOM_ODDS = (
    "Most such jobs finish. On real training runs, this marked about half of those that ran out of memory and a "
    "sixth of the rest, so it is shown and never sent."
)
_FIND_THE_OWNER = (
    "Have the jobs on this GPU save a checkpoint. To see whose memory it is, run gpuwatch on the host, or in the "
    "host's PID namespace (`--pid=host`, `hostPID: true`)."
)


def growth_finding(
    attributed: AttributedSnapshot, pool: Pool, forecasts: list[Forecast], tracks: list[Track]
) -> Finding:
    """`forecasts` are those of one job's processes in the pool."""
    forecasts = sorted(forecasts, key=lambda forecast: -forecast.growth.trend.rate)
    first = min(forecasts, key=lambda forecast: forecast.eta)
    pids = [forecast.track.pid for forecast in forecasts if forecast.track.pid != UNKNOWN_OWNER]
    rate = sum(forecast.growth.trend.rate for forecast in forecasts) * MIB
    urgency = max(forecast.growth.urgency for forecast in forecasts)
    warned = any(forecast.growth.warned for forecast in forecasts)
    outcome = "will" if warned else "at that pace would"
    at_risk = bystanders(attributed, pool.allocations, but=attributed.owners[pids[0]].job if pids else None)
    when = f"in about {format_duration(first.eta)}" if first.eta >= 5 else "at any moment"
    if pids:
        who = name_of(attributed, pids[0]) + (f" with {counted(len(pids) - 1, 'sibling')}" if pids[1:] else "")
        summary = f"{who} is growing by {_format_rate(rate)}, and {pool.label} {outcome} run out of memory {when}."
    else:
        summary = f"{pool.label} is filling by {_format_rate(rate)} and {outcome} run out of memory {when}; "
        summary += "the owner is unknown."
    evidence = [line for forecast in forecasts[:3] for line in _climb_evidence(attributed, forecast)]
    earliest, latest = format_duration(first.earliest), format_duration(first.latest)
    evidence.append(f"{_format_free(pool)}; at this pace that lasts {earliest} to {latest}.")
    if not warned:
        evidence.append(
            "Growth this young, or this far from the limit, usually stops by itself, so nothing is sent yet."
        )
    if others := [track for track in tracks if track.growth and track.pid not in (*pids, first.track.pid)]:
        evidence.append(f"The forecast also counts the growth of {listed(_who(attributed, t) for t in others)}.")
    if at_risk:
        sharers = (f"{name_of(attributed, job.pids[0])} with {format_size(job.memory_used or 0)}" for job in at_risk)
        evidence.append(f"Whoever allocates next fails, and the memory is shared with {listed(sharers, 5)}.")
    return Finding(
        kind="memory_leak" if urgency == LEAK else "oom_risk",
        severity="info" if not warned else "critical" if urgency == CRITICAL else "warning",
        confidence="low" if not warned else "high" if first.eta <= first.growth.trend.span else "medium",
        **subject(attributed, [pool.gpu], pids),
        summary=summary,
        evidence=tuple(evidence),
        fix=_FIND_THE_LEAK if pids else _FIND_THE_OWNER,
        mig_uuid=pool.mig.uuid if pool.mig else None,
        at_risk=at_risk,
        eta_seconds=round(first.eta, 1),
        eta_range_seconds=(round(first.earliest, 1), round(first.latest, 1)),
        growth_bytes_per_second=round(rate, 1),
    )


def squeeze_finding(attributed: AttributedSnapshot, pool: Pool, squeeze: Squeeze, settings: MemorySettings) -> Finding:
    victim, peak = squeeze.victim, squeeze.peak
    since_peak = attributed.moment.now - peak.last_at
    eta = max(0, peak.period - since_peak)
    name = name_of(attributed, victim.pid)
    newcomers = listed((_who(attributed, track) for track, _ in squeeze.newcomers), 3)
    taken = format_size(sum(size for _, size in squeeze.newcomers) * MIB)
    short_by = format_size(squeeze.short_by * MIB)
    seen_once = peak.count == 1
    if seen_once:
        seen = "its peak is so brief that samples may miss it; one caught it"
    else:
        seen = f"was seen at its peak {peak.count} times, about every {format_duration(peak.period)}, last"
    return Finding(
        kind="oom_risk",
        severity="critical" if eta <= settings.critical_within and not seen_once else "warning",
        confidence="low" if seen_once else "high" if peak.count > 2 else "medium",
        **subject(attributed, [pool.gpu], [victim.pid]),
        summary=f"{name} peaks at {format_size(peak.size * MIB)}, which no longer fits on {pool.label} since "
        f"{newcomers} took {taken}.",
        evidence=(
            f"It holds {format_size(victim.size * MIB)} now, and {seen} {format_duration(since_peak)} ago.",
            f"{_format_free(pool)}, which is {short_by} too little for the next peak.",
        ),
        fix=f"Move {newcomers} to another GPU, or free {short_by} before the next peak. Failing that, have {name} "
        "save a checkpoint now.",
        mig_uuid=pool.mig.uuid if pool.mig else None,
        at_risk=bystanders(attributed, (a for a in pool.allocations or () if a.pid == victim.pid)),
        eta_seconds=round(eta, 1),
        eta_range_seconds=(round(max(0, eta - peak.period / 4), 1), round(eta + peak.period / 2, 1)),
    )


def headroom_finding(attributed: AttributedSnapshot, pool: Pool, track: Track, left: float) -> Finding:
    return Finding(
        kind="low_headroom",
        severity="info",
        confidence="low",
        **subject(attributed, [pool.gpu], [track.pid]),
        summary=f"{name_of(attributed, track.pid)} has {format_size(left * MIB)} of headroom on {pool.label}, and has "
        f"grown by up to {format_size(track.steps.largest * MIB)} at a time since it warmed up.",
        evidence=(f"It holds {format_size(track.size * MIB)}, and {_format_free(pool)}.", _HEADROOM_ODDS),
        fix=_MAKE_ROOM,
        mig_uuid=pool.mig.uuid if pool.mig else None,
        headroom_bytes=round(left * MIB),
    )


def _climb_evidence(attributed: AttributedSnapshot, forecast: Forecast) -> list[str]:
    track, growth, trend = forecast.track, forecast.growth, forecast.growth.trend
    whose = "Memory that no visible process accounts for" if track.pid == UNKNOWN_OWNER else f"Pid {track.pid}"
    lines = [
        f"{whose} went from {format_size(growth.base * MIB)} to {format_size(track.size * MIB)} "
        f"in {format_duration(attributed.moment.now - growth.since)}."
    ]
    if trend.excess > 2 * trend.rate * trend.pause:
        lines.append(f"Its peaks stand {format_size(trend.excess * MIB)} above its troughs, and must fit too.")
    return lines


def _who(attributed: AttributedSnapshot, track: Track) -> str:
    return "a process that gpuwatch cannot see" if track.pid == UNKNOWN_OWNER else name_of(attributed, track.pid)


def _format_free(pool: Pool) -> str:
    return f"{format_size(pool.free or 0)} of {format_size(pool.total or 0)} is free"


def _format_rate(bytes_per_second: float) -> str:
    if bytes_per_second * 60 >= 10 * MIB:
        return f"{format_size(bytes_per_second * 60)} a minute"
    return f"{format_size(bytes_per_second * 3600)} an hour"
