"""A job whose recurring peak no longer fits, because a neighbour has taken the room. Sizes are MiB."""

import math

from msgspec import Struct

from gpuwatch.detect.memory.peaks import RecurringPeak
from gpuwatch.detect.memory.track import UNKNOWN_OWNER, Track
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.contexts import MAX_CONTEXT_BYTES
from gpuwatch.text import MIB


class Squeeze(Struct, frozen=True):
    victim: Track
    peak: RecurringPeak
    newcomers: list[tuple[Track, int]]  # each with the MiB that it has taken since the last peak, largest first
    short_by: float


def find_squeeze(victim: Track, tracks: list[Track], free: float, attributed: AttributedSnapshot) -> Squeeze | None:
    if victim.peak <= victim.size + free or victim.pid == UNKNOWN_OWNER or victim.growth:
        return None
    neighbours = [track for track in tracks if _could_squeeze(track, victim, attributed)]
    peak = victim.recurring_peak(attributed.moment) if neighbours else None
    if peak is None or peak.size <= victim.size + free:
        return None
    short_by = peak.size - victim.size - free
    taken = [(track, _taken_since(track, peak)) for track in neighbours]
    if sum(size for _, size in taken) < short_by:
        return None
    taken.sort(key=lambda pair: -pair[1])
    return Squeeze(victim, peak, [(track, size) for track, size in taken if size > taken[0][1] / 10], short_by)


def _could_squeeze(track: Track, victim: Track, attributed: AttributedSnapshot) -> bool:
    if track is victim or track.growth:  # a growing neighbour's alert already counts this peak
        return False
    owner = attributed.owners.get(track.pid)
    if owner and owner.job == attributed.owners[victim.pid].job:
        return False
    # A small neighbour that does no work here is a stray context, whose own alert names those it puts at risk.
    return track.size * MIB > MAX_CONTEXT_BYTES or (track.pid != UNKNOWN_OWNER and track.has_worked)


def _taken_since(track: Track, peak: RecurringPeak) -> int:
    """Its size above its earlier maximum, so that two jobs whose peaks have always alternated raise nothing."""
    before = track.history.extremes(-math.inf, peak.last_at + 1)
    return max(0, track.size - (before.high if before else 0))
