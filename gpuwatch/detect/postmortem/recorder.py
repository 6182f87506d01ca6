"""Keeps the node's recent snapshots, and writes a post-mortem when a process vanishes from a nearly full pool."""

import hashlib
from collections import deque
from collections.abc import Iterator, Sequence

from msgspec import Struct

from gpuwatch.detect.lookups import name_of, with_last_known
from gpuwatch.detect.memory.pools import Pool, pools_of
from gpuwatch.detect.postmortem.diagnosis import DYING_SECONDS, Diagnosis, diagnose, held, is_nearly_full
from gpuwatch.detect.postmortem.ring_buffer import RingBuffer
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.finding import Alert
from gpuwatch.model.job import Owner
from gpuwatch.model.postmortem import Holder, PostMortem, PostMortemRecord
from gpuwatch.text import format_size, program_name

# One OOM also ends a job's other ranks, and often its restarts, so a pool or a job gets one post-mortem in this time.
_MIN_INTERVAL_SECONDS = 120
_MAX_PER_HOUR = 20  # for the whole node


class _Written(Struct, frozen=True):
    at: float
    pool: str
    owner: Owner
    cause: str


class FlightRecorder:
    def __init__(self) -> None:
        self._ring_buffer = RingBuffer()
        self._previous: AttributedSnapshot | None = None
        self._pools: dict[str, Pool] = {}
        self._full_at: dict[str, float] = {}
        self._written: deque[_Written] = deque(maxlen=_MAX_PER_HOUR)

    def observe(self, attributed: AttributedSnapshot, firing: Sequence[Alert]) -> list[PostMortemRecord]:
        now, before = attributed.moment.now, self._previous
        attributed = with_last_known(attributed, before)
        self._ring_buffer.add(now, attributed.snapshot)
        pools = {pool.uuid: pool for gpu in attributed.snapshot.gpus for pool in pools_of(gpu, attributed.snapshot)}
        records = []
        if before and not attributed.moment.after_gap:
            deaths = list(self._deaths(before, attributed, pools, firing))
            # The rank that died first is probably the one with a known cause on the fullest card.
            deaths.sort(key=lambda death: (death[1].kind == "unknown", death[1].last.free or 0))
            for pid, cause in deaths:
                if self._admit(now, before.owners[pid], cause):
                    postmortem = _build_postmortem(
                        before, attributed.snapshot.time, pid, cause, _alerts_on(cause.last, firing)
                    )
                    records.append(PostMortemRecord(postmortem, self._ring_buffer.recording(attributed.node)))
        self._full_at = {
            uuid: now if is_nearly_full(pool) else self._full_at[uuid]
            for uuid, pool in pools.items()
            if uuid in self._full_at or is_nearly_full(pool)
        }
        self._previous, self._pools = attributed, pools
        return records

    def _deaths(
        self,
        before: AttributedSnapshot,
        attributed: AttributedSnapshot,
        pools: dict[str, Pool],
        firing: Sequence[Alert],
    ) -> Iterator[tuple[int, Diagnosis]]:
        for uuid, pool in pools.items():
            was = self._pools.get(uuid)
            if was is None or not was.allocations or pool.allocations is None or pool.gpu.fault:
                continue
            left = {allocation.pid for allocation in pool.allocations}
            gone = [allocation.pid for allocation in was.allocations if allocation.pid not in left]
            if not gone:
                continue
            alerts = _alerts_on(pool, firing)
            recently = before.moment.now - max(DYING_SECONDS, before.moment.elapsed)
            was_full = uuid in self._full_at and self._full_at[uuid] >= recently
            if not (was_full or any(alert.kind == "oom_risk" for alert in alerts)) or self._has_recent_record(
                attributed, uuid
            ):
                continue
            past = self._past(uuid)
            for pid in sorted(gone, key=lambda pid: -(held(was, pid) or 0)):
                if cause := diagnose(before, pid, past, alerts):
                    yield pid, cause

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

    def _has_recent_record(self, attributed: AttributedSnapshot, uuid: str) -> bool:
        return any(
            written.pool == uuid and attributed.moment.now - written.at < _MIN_INTERVAL_SECONDS
            for written in self._written
        )

    def _admit(self, now: float, owner: Owner, cause: Diagnosis) -> bool:
        unknown = cause.kind == "unknown"
        last_hour = [written for written in self._written if now - written.at < 3600]
        for written in last_hour:
            if written.pool == cause.last.uuid or written.owner.job == owner.job:
                # On a card that is always full, every normal exit looks like an OOM, so repeats are recorded hourly.
                repeat = not cause.was_forecast and (written.cause, written.owner.user) == (cause.kind, owner.user)
                if unknown or repeat or now - written.at < _MIN_INTERVAL_SECONDS:
                    return False
        # Records without a cause may use only half of the hour's allowance.
        if len(last_hour) >= (_MAX_PER_HOUR // 2 if unknown else _MAX_PER_HOUR):
            return False
        self._written.append(_Written(now, cause.last.uuid, owner, cause.kind))
        return True


def _alerts_on(pool: Pool, firing: Sequence[Alert]) -> list[Alert]:
    return [alert for alert in firing if pool.gpu.uuid in alert.gpu_uuids and alert.mig_uuid in (None, pool.uuid)]


def _build_postmortem(
    attributed: AttributedSnapshot, time: float, pid: int, cause: Diagnosis, alerts: list[Alert]
) -> PostMortem:
    pool, name = cause.last, name_of(attributed, pid)
    holders = []
    for allocation in sorted(pool.allocations or (), key=lambda allocation: -(allocation.memory_used or 0)):
        process, owner = attributed.processes.get(allocation.pid), attributed.owners.get(allocation.pid)
        holders.append(
            Holder(
                pid=allocation.pid,
                name=program_name(process.command if process else None),
                user=owner.user if owner else None,
                job=owner.job if owner else None,
                memory_used=allocation.memory_used,
            )
        )
    if cause.kind == "unknown":
        summary = f"{name} ended on {pool.label}, and may simply have finished: {cause.reason}."
    elif not cause.was_forecast:
        summary = (
            f"{name} ended on a nearly full {pool.label}; if memory ran out, it was likely because {cause.reason}."
        )
    else:
        summary = f"{name} likely ran out of memory on {pool.label}: {cause.reason}."
    return PostMortem(
        id=hashlib.sha256(f"{attributed.node}|{pool.uuid}|{pid}|{time}".encode(errors="replace")).hexdigest()[:16],
        node=attributed.node,
        time=time,
        gpu=pool.gpu.index,
        gpu_uuid=pool.gpu.uuid,
        victim=next(holder for holder in holders if holder.pid == pid),
        holders=tuple(holders),
        memory_total=pool.total,
        memory_free=pool.free,
        likely_cause=cause.kind,
        summary=summary,
        evidence=(
            f"Just before, {format_size(pool.free or 0)} of {format_size(pool.total or 0)} was free.",
            *(f"An alert was firing: {alert.summary}" for alert in alerts),
            "NVML does not report OOMs, so only the job's own log can confirm one.",
        ),
        alert_ids=tuple(alert.id for alert in alerts),
    )
