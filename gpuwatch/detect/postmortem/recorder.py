"""Keeps the node's recent snapshots, and writes a post-mortem when a process fails, or leaves a nearly full pool."""

import functools
from collections import deque
from collections.abc import Callable, Iterator

from msgspec import structs

from gpuwatch.detect.lookups import with_last_known
from gpuwatch.detect.memory.pools import Pool, pools_of
from gpuwatch.detect.postmortem.departure import Departure, departure_of, postmortem_of
from gpuwatch.detect.postmortem.diagnosis import DYING_SECONDS, diagnose, held, is_nearly_full
from gpuwatch.detect.postmortem.rate_limit import RateLimiter
from gpuwatch.detect.postmortem.ring_buffer import RingBuffer
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.exits import OomKill
from gpuwatch.model.fair_share import round_robin
from gpuwatch.model.gpu import XidDetail
from gpuwatch.model.postmortem import PostMortem, PostMortemRecord

# A process can hang in its exit, or on a lost GPU until NCCL's 10 minute timeout, and its log is read only then.
_DEPARTURE_KEPT_SECONDS = 900
_MAX_DEPARTURES = _MAX_KERNEL_EVENTS = 256
# A process notices an Xid at its next synchronisation, and a large one takes many seconds to free its memory.
_KERNEL_EVENT_WITHIN_SECONDS = 30
# History refuses a post-mortem above 256 KiB, which a neighbour's hundreds of processes or alerts could bring about.
_MAX_HOLDERS = _MAX_EVIDENCE_LINES = 32
# The fix for these alerts is to end the process, so its end is no surprise.
_ASKED_TO_END_KINDS = ("stray_context", "unassigned_gpu", "idle_holder", "stalled_job")


class PostMortemRecorder:
    def __init__(self) -> None:
        self._ring_buffer = RingBuffer()
        self._limiter = RateLimiter()
        self._previous: AttributedSnapshot | None = None
        self._pools: dict[str, Pool] = {}
        self._full_at: dict[str, float] = {}
        self._departures: dict[int, Departure] = {}  # by pid, oldest first
        self._awaited: set[int] = set()
        self._xids: deque[tuple[float, str, XidDetail]] = deque(maxlen=_MAX_KERNEL_EVENTS)
        self._oom_kills: deque[tuple[float, OomKill]] = deque(maxlen=_MAX_KERNEL_EVENTS)

    @property
    def awaited_jobs(self) -> tuple[str, ...]:
        """The ids of the jobs that may be about to get a post-mortem."""
        jobs = (self._departures[pid].draft.victim.job for pid in self._awaited)
        return tuple(sorted({job.id for job in jobs if job}))

    def observe(self, attributed: AttributedSnapshot) -> list[PostMortemRecord]:
        now, snapshot = attributed.moment.now, attributed.snapshot
        attributed = with_last_known(attributed, self._previous)
        self._ring_buffer.add(now, snapshot.without_log_text())
        pools = {pool.uuid: pool for gpu in snapshot.gpus for pool in pools_of(gpu, snapshot)}
        self._note_kernel_events(attributed)
        departed = self._note_departures(attributed, pools)
        postmortems: dict[str, PostMortem] = {}
        # The rank that failed first goes first. Failing that, it is probably the one with a cause on the fullest card.
        for departure, postmortem in sorted(
            self._postmortems(attributed, departed),
            key=lambda each: (each[1].precedence, each[1].likely_cause == "unknown", each[1].memory_free or 0),
        ):
            was_forecast = departure.diagnosis is not None and departure.diagnosis.was_forecast
            if admitted := self._limiter.admit(now, postmortem, departure.place, was_forecast):
                postmortems[admitted.id] = admitted
        self._full_at = {
            uuid: now if is_nearly_full(pool) else self._full_at[uuid]
            for uuid, pool in pools.items()
            if uuid in self._full_at or is_nearly_full(pool)
        }
        self._previous, self._pools = attributed, pools
        recording = self._ring_buffer.recording(attributed.node) if postmortems else b""
        return [PostMortemRecord(_bounded(postmortem), recording) for postmortem in postmortems.values()]

    def _note_kernel_events(self, attributed: AttributedSnapshot) -> None:
        now = attributed.moment.now
        self._oom_kills += ((now, kill) for kill in attributed.snapshot.oom_kills)
        for gpu in attributed.snapshot.gpus:
            if gpu.xids or gpu.xid_details:
                self._xids += (
                    (now, gpu.uuid, each) for each in (*(XidDetail(code=c) for c in gpu.xids), *gpu.xid_details)
                )

    def _note_departures(self, attributed: AttributedSnapshot, pools: dict[str, Pool]) -> set[int]:
        """Returns the pids that have just left. NVML may go on listing one that has exited."""
        before, now = self._previous, attributed.moment.now
        exited = {each.pid for each in attributed.snapshot.exits}
        if len(self._departures) > _MAX_DEPARTURES:
            kept = round_robin(reversed(self._departures.items()), lambda item: item[1].draft.victim.user)
            self._departures = dict(sorted(kept[:_MAX_DEPARTURES], key=lambda item: item[1].at))
        self._departures = {
            pid: departure
            for pid, departure in self._departures.items()
            if now - departure.at <= _DEPARTURE_KEPT_SECONDS and not _is_back(attributed, pid, departure)
        }
        if before is None:
            return set()
        gone = {pid for pid in before.owners if pid not in attributed.owners or pid in exited} - self._departures.keys()
        if not gone:
            return gone
        past_of = functools.cache(self._past)  # unpacking the buffer is slow, and many ranks may leave one pool at once
        # Each is compared with all its neighbours, so thousands that end together would hold up sampling for a minute.
        for pid in round_robin(sorted(gone), lambda pid: before.owners[pid].user)[:_MAX_DEPARTURES]:
            options = [
                self._departure(before, attributed, pid, pool, pools.get(uuid), past_of)
                for uuid, pool in self._pools.items()
                if held(pool, pid) is not None and not before.owners[pid].system
            ]
            if options:
                self._departures[pid] = min(options, key=_likeliest_pool_first)
        return gone

    def _departure(
        self,
        before: AttributedSnapshot,
        attributed: AttributedSnapshot,
        pid: int,
        was: Pool,
        present: Pool | None,
        past_of: Callable[[str], list[tuple[float, Pool]]],
    ) -> Departure:
        firing = attributed.firing
        alerts = [alert for alert in firing if was.gpu.uuid in alert.gpu_uuids and alert.mig_uuid in (None, was.uuid)]
        recently = before.moment.now - max(DYING_SECONDS, before.moment.elapsed)
        was_full = was.uuid in self._full_at and self._full_at[was.uuid] >= recently
        is_readable = present is not None and present.allocations is not None and not present.gpu.fault
        diagnosis = None
        if is_readable and not attributed.moment.after_gap and (was_full or any(a.kind == "oom_risk" for a in alerts)):
            diagnosis = diagnose(before, pid, past_of(was.uuid), alerts)
        was_asked_to_end = any(alert.kind in _ASKED_TO_END_KINDS and pid in alert.pids for alert in firing)
        pool, time = diagnosis.last if diagnosis else was, attributed.snapshot.time
        return departure_of(before, pid, time, pool, diagnosis, alerts, is_unexpected=not was_asked_to_end)

    def _past(self, uuid: str) -> list[tuple[float, Pool]]:
        """The pool's readings before the present one, newest first."""
        pools = (
            (now, pool)
            for now, snapshot in self._ring_buffer.readings()
            for gpu in snapshot.gpus
            for pool in pools_of(gpu, snapshot)
            if pool.uuid == uuid
        )
        return [(now, pool) for now, pool in list(pools)[1:] if pool.free is not None and pool.allocations is not None]

    def _postmortems(
        self, attributed: AttributedSnapshot, departed: set[int]
    ) -> Iterator[tuple[Departure, PostMortem]]:
        """A departure is judged once its log is no longer awaited, and again whenever something new is known."""
        snapshot = attributed.snapshot
        exits = {each.pid: each for each in snapshot.exits}
        named = {kill.pid for kill in snapshot.oom_kills} | {d.pid for gpu in snapshot.gpus for d in gpu.xid_details}
        open_pids = (self._awaited | departed | named | exits.keys()) & self._departures.keys()
        self._awaited = {pid for pid in snapshot.awaited_exits if pid in open_pids and pid not in exits}
        for pid in sorted(filter(None, open_pids - self._awaited)):
            departure = self._departures[pid]
            departure.has_exited |= pid in exits
            since = departure.at - _KERNEL_EVENT_WITHIN_SECONDS
            kill = next((kill for at, kill in self._oom_kills if kill.pid == pid and at >= since), None)
            if postmortem := postmortem_of(departure, exits.get(pid), kill, self._xids_of(departure, since)):
                yield departure, postmortem

    def _xids_of(self, departure: Departure, since: float) -> list[XidDetail]:
        """Each code once, with the kernel log's details where there are any."""
        by_code: dict[int, XidDetail] = {}
        for at, uuid, detail in self._xids:
            is_near = since <= at <= departure.at + _KERNEL_EVENT_WITHIN_SECONDS and uuid in departure.gpu_uuids
            known = by_code.get(detail.code)
            if is_near and (known is None or (detail.pid and known.pid != departure.draft.victim.pid)):
                by_code[detail.code] = detail
        return list(by_code.values())


def _bounded(postmortem: PostMortem) -> PostMortem:
    """Keeps the victim and each user's largest processes."""
    largest = round_robin(postmortem.holders, lambda holder: holder.user)[: _MAX_HOLDERS - 1]
    pids = {holder.pid for holder in (postmortem.victim, *largest)}
    holders = tuple(holder for holder in postmortem.holders if holder.pid in pids)
    return structs.replace(postmortem, holders=holders, evidence=postmortem.evidence[:_MAX_EVIDENCE_LINES])


def _is_back(attributed: AttributedSnapshot, pid: int, departure: Departure) -> bool:
    """Whether the pid is on a GPU again, in the same process or in a new one, whose log is not this departure's."""
    process = attributed.processes.get(pid)
    is_reused = process is not None and process.identity != departure.identity
    return pid in attributed.owners and (is_reused or not departure.has_exited)


def _likeliest_pool_first(departure: Departure) -> tuple[bool, bool, int]:
    """Of the pools that a process was in, the one with a diagnosis comes first, and then the one it used most."""
    diagnosis = departure.diagnosis
    return diagnosis is None, not diagnosis or diagnosis.kind == "unknown", -(departure.draft.victim.memory_used or 0)
