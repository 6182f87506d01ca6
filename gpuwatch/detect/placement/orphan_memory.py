"""orphan_memory: memory that no live process accounts for."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from gpuwatch.detect.base import Detector
from gpuwatch.detect.placement.activity import is_busy
from gpuwatch.detect.placement.conditions import holding
from gpuwatch.detect.placement.unaccounted import Unaccounted, is_hidden, unaccounted, unlisted_memory
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Evaluation
from gpuwatch.model.finding import Bystander, Confidence, Finding
from gpuwatch.text import MIB, format_duration, format_size, listed

KIND = "orphan_memory"
_STILL_GROWING = 256 * MIB  # what the dead leave behind does not grow
_HIDDEN_REMEMBERED = 300  # a hidden process gives itself away only now and then
# The kernel manages these cards' memory, and may keep files cached in it.
_KERNEL_MANAGED = re.compile(r"\bG[HB][23]00\b")


class Watch(Struct):
    size: int
    seconds: float = 0
    hidden_at: float | None = None
    reported: bool = False


class State(Struct):
    watches: dict[str, Watch] = {}  # by GPU


class OrphanMemory(Detector[State]):
    name = KIND
    kinds = (KIND,)
    state_type = State

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        settings, now = self.settings.placement, attributed.moment.now
        items = unaccounted(attributed)
        unread = {gpu.uuid for gpu in attributed.snapshot.gpus if unlisted_memory(gpu) is None}
        evaluation = Evaluation(unknown={(KIND, uuid) for uuid in unread})
        earlier = self.state.watches
        self.state.watches = {uuid: watch for uuid, watch in earlier.items() if uuid in unread}
        for item in items:
            watch = earlier.get(item.gpu.uuid)
            if watch and (watch.reported or item.size < watch.size + _STILL_GROWING):
                watch.seconds += attributed.moment.observed
            else:
                watch = Watch(item.size, hidden_at=watch.hidden_at if watch else None)
            self.state.watches[item.gpu.uuid] = watch
            if is_hidden(item, attributed):
                watch.hidden_at = now
            hidden = watch.hidden_at is not None and now - watch.hidden_at <= _HIDDEN_REMEMBERED
            if hidden or not item.size or watch.seconds < settings.orphan_after:
                evaluation.unknown.add((KIND, item.gpu.uuid))
            else:
                watch.reported = True
                evaluation.conditions.append(
                    holding(_finding(item, attributed, "high", watch.seconds), attributed, settings)
                )
        return evaluation


def orphans_at_a_glance(scenes: Sequence[AttributedSnapshot]) -> Iterator[Finding]:
    """Only an idle GPU that lists no process at all: on any other, memory may be changing hands as it is read."""
    looks = [{item.gpu.uuid: (item, attributed) for item in unaccounted(attributed)} for attributed in scenes]
    for uuid, (item, attributed) in looks[-1].items():
        seen = [look[uuid] for look in looks if uuid in look]
        still = len(seen) == len(looks) and not any(is_busy(other.gpu) or is_hidden(other, at) for other, at in seen)
        if still and item.unlisted and not item.gpu.allocations:
            yield _finding(item, attributed, "medium")


def _finding(item: Unaccounted, attributed: AttributedSnapshot, confidence: Confidence, seconds: float = 0) -> Finding:
    gpu, dead = item.gpu, [allocation.pid for allocation in item.unseen]
    living = [allocation for allocation in gpu.allocations or () if allocation.pid not in dead]
    held = sum(allocation.memory_used or 0 for allocation in living)
    accounted = f"its live processes hold {format_size(held)}" if living else "it lists no live process"
    evidence = [f"GPU {gpu.index} has {format_size(gpu.memory_used or item.size)} in use, and {accounted}."]
    if dead:
        evidence.append(f"The driver still lists pid {listed(dead)}, which no longer exists.")
    if seconds:
        evidence.append(f"That has been so for {format_duration(seconds)}.")
    if cached := _KERNEL_MANAGED.search(gpu.name or ""):
        evidence.append("On this card the kernel may be caching files in GPU memory, which it frees when asked.")
    device = "/dev/nvidia*" if gpu.minor is None else f"/dev/nvidia{gpu.minor}"
    sharers = [(allocation, attributed.owners[allocation.pid]) for allocation in living]
    return Finding(
        kind=KIND,
        severity="info" if cached else "warning",
        confidence="low" if cached else confidence,
        gpus=(gpu.index,),
        gpu_uuids=(gpu.uuid,),
        pids=tuple(sorted(dead)),
        users=(),
        job=None,
        summary=f"{format_size(item.size)} is in use on GPU {gpu.index} with no live process to account for it.",
        evidence=tuple(evidence),
        fix=(
            f"Children of a dead job, such as data loaders, usually hold it: list them with `sudo fuser -v {device}`, "
            f"and end those that are left over. If there are none, drain the GPU and run "
            f"`sudo nvidia-smi --gpu-reset -i {gpu.index}`."
        ),
        wasted_bytes=item.size,
        at_risk=tuple(
            Bystander(user=owner.user, job=owner.job, pids=(allocation.pid,), memory_used=allocation.memory_used)
            for allocation, owner in sharers
            if not owner.system and gpu.memory_free is not None and gpu.memory_free < item.size
        ),
    )
