"""Whether a process that has vanished may have run out of memory, and what the cause would then have been."""

from collections.abc import Sequence

from msgspec import Struct

from gpuwatch.detect.lookups import name_of
from gpuwatch.detect.memory.pools import Pool
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.finding import Alert
from gpuwatch.text import format_duration, format_size, listed

_NEARLY_FULL_FREE_FRACTION = 0.05
_MIN_RISE_POOL_FRACTION = 0.03  # a smaller rise is ordinary variation, and is not blamed
# A job takes its memory in its first moments, and that is not growth.
_START_UP_SECONDS = 60
# An OOM forecast for this soon counts as a full pool, since the last allocation is too brief to be sampled.
_DUE_WITHIN_SECONDS = 60
_SURVIVED_SECONDS = 60  # a size that it held this long before its end did not kill it
DYING_SECONDS = 10  # a dying process frees its memory over several samples


class ExitDiagnosis(Struct, frozen=True):
    kind: str  # growth, neighbour, stray or unknown
    reason: str  # completes "..., because"
    last: Pool  # the pool at its fullest in the victim's last seconds
    was_forecast: bool = False  # an alert forecast the OOM; without one, a normal exit looks much the same


def is_nearly_full(pool: Pool) -> bool:
    return pool.free is not None and pool.total is not None and pool.free <= _NEARLY_FULL_FREE_FRACTION * pool.total


def held(pool: Pool, pid: int) -> int | None:
    """The bytes that the process holds, or None if it is not in the pool."""
    return next((a.memory_used or 0 for a in pool.allocations or () if a.pid == pid), None)


def diagnose(
    attributed: AttributedSnapshot, pid: int, past: list[tuple[float, Pool]], alerts: Sequence[Alert]
) -> ExitDiagnosis | None:
    """`attributed` is the last snapshot with the process. `past` (newest first) and `alerts` are its pool's."""
    life = [(now, pool) for now, pool in past if held(pool, pid) is not None]
    strays = [stray for alert in alerts if alert.kind == "stray_context" for stray in alert.pids]
    if not life or pid in strays or attributed.owners[pid].system:
        return None
    final = [pool for number, (now, pool) in enumerate(life) if number < 2 or life[0][0] - now <= DYING_SECONDS]
    last = min(final, key=lambda pool: pool.free or 0)
    forecasts = [alert for alert in alerts if alert.kind in ("oom_risk", "memory_leak") and alert.severity != "info"]
    if cause := _from_forecasts(attributed, pid, last, forecasts):
        return cause
    if is_nearly_full(last):
        return _from_recent_change(attributed, pid, last, life, past) or _from_strays(attributed, last, strays)
    if any(alert.kind == "oom_risk" and pid in alert.pids for alert in forecasts):
        return ExitDiagnosis("unknown", "its memory was growing, but had not yet run out", last)
    return None


def _from_forecasts(
    attributed: AttributedSnapshot, pid: int, last: Pool, forecasts: list[Alert]
) -> ExitDiagnosis | None:
    for alert in sorted(forecasts, key=lambda alert: pid not in alert.pids):
        earliest = alert.eta_range_seconds[0] if alert.eta_range_seconds else 0
        due = is_nearly_full(last) or earliest <= _DUE_WITHIN_SECONDS + attributed.moment.elapsed
        if alert.growth_bytes_per_second is None:
            if pid in alert.pids:
                return ExitDiagnosis(
                    "neighbour", "a neighbour had taken the room that its recurring peak needs", last, True
                )
        elif due and pid in alert.pids:
            return ExitDiagnosis("growth", "its memory had been growing steadily", last, True)
        elif is_nearly_full(last):
            grower = listed(name_of(attributed, other) for other in alert.pids) or "a process that gpuwatch cannot see"
            return ExitDiagnosis("neighbour", f"the memory of {grower} had been growing steadily", last, True)
    return None


def _from_recent_change(
    attributed: AttributedSnapshot, pid: int, last: Pool, life: list[tuple[float, Pool]], past: list[tuple[float, Pool]]
) -> ExitDiagnosis | None:
    notable, size = _MIN_RISE_POOL_FRACTION * (last.total or 0), held(last, pid) or 0
    job = attributed.owners[pid].job
    others = [a for a in last.allocations or () if a.pid in attributed.owners and attributed.owners[a.pid].job != job]
    born = life[-1][0] if len(life) < len(past) else float("-inf")
    settled = [(now, pool) for now, pool in life if now - born >= _START_UP_SECONDS]
    if not settled:
        largest = max(others, key=lambda allocation: allocation.memory_used or 0, default=None)
        if largest and (largest.memory_used or 0) > size:
            taken = format_size(largest.memory_used or 0)
            return ExitDiagnosis(
                "neighbour", f"it had only just started, and {name_of(attributed, largest.pid)} held {taken}", last
            )
        return None
    then, first = settled[-1]
    rises = {a.pid: (a.memory_used or 0) - (held(first, a.pid) or 0) for a in others}
    # The victim's rise is measured from its earlier maximum, so its load and the peaks that it survived do not count.
    survived = [pool for now, pool in settled[1:] if life[0][0] - now >= _SURVIVED_SECONDS] or [first]
    rises[pid] = size - max(held(pool, pid) or 0 for pool in survived)
    riser = max(rises, key=lambda other: rises[other])
    if rises[riser] < notable:
        return None
    taken = format_size(rises[riser])
    if riser == pid:
        return ExitDiagnosis("growth", f"it had just taken {taken} more", last)
    during = format_duration(life[0][0] - then)
    return ExitDiagnosis("neighbour", f"{name_of(attributed, riser)} took {taken} more in the last {during}", last)


def _from_strays(attributed: AttributedSnapshot, last: Pool, strays: list[int]) -> ExitDiagnosis:
    wasted = sum(held(last, stray) or 0 for stray in set(strays))
    # A stray context is blamed only if it held at least a quarter as much as was still free.
    if wasted and 4 * wasted >= (last.free or 0):
        names = listed((name_of(attributed, stray) for stray in sorted(set(strays))), 3)
        return ExitDiagnosis("stray", f"a stray context of {names} held {format_size(wasted)}", last)
    return ExitDiagnosis("unknown", "the memory was nearly full, but nothing had changed", last)
