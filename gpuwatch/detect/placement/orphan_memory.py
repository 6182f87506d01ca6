"""orphan_memory: memory that no live process accounts for."""

from collections.abc import Iterator, Sequence

from msgspec import Struct, field

from gpuwatch.detect.base import Detector, explicit_subject
from gpuwatch.detect.placement.conditions import holding
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.availability import is_managed_by_kernel
from gpuwatch.model.evaluation import Evaluation
from gpuwatch.model.finding import Bystander, Confidence, Finding
from gpuwatch.model.unaccounted import Unaccounted, unlisted_memory
from gpuwatch.text import MIB, format_duration, format_size, listed

KIND = "orphan_memory"
# Memory that dead processes left behind does not grow, so growth by this much starts the wait again.
_MAX_ORPHAN_GROWTH_BYTES = 256 * MIB
# A hidden process shows activity only now and then, so one sign of it rules out orphans for this long.
_HIDDEN_HOLD_SECONDS = 300


class _OrphanEpisode(Struct):
    """A time during which one GPU has memory that no live process accounts for."""

    size: int
    seconds: float = 0
    hidden_at: float | None = None
    reported: bool = False


class _State(Struct):
    episodes: dict[str, _OrphanEpisode] = field(default_factory=dict, name="watches")  # by GPU


class OrphanMemory(Detector[_State]):
    name = KIND
    kinds = (KIND,)
    state_type = _State

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        settings, now = self.settings.placement, attributed.moment.now
        unread = {gpu.uuid for gpu in attributed.snapshot.gpus if unlisted_memory(gpu) is None}
        evaluation = Evaluation(unknown={(KIND, uuid) for uuid in unread})
        earlier = self.state.episodes
        self.state.episodes = {uuid: episode for uuid, episode in earlier.items() if uuid in unread}
        for item in attributed.unaccounted:
            episode = earlier.get(item.gpu.uuid)
            if episode and (episode.reported or item.size < episode.size + _MAX_ORPHAN_GROWTH_BYTES):
                episode.seconds += attributed.moment.observed
            else:
                episode = _OrphanEpisode(item.size, hidden_at=episode.hidden_at if episode else None)
            self.state.episodes[item.gpu.uuid] = episode
            if item.is_hidden:
                episode.hidden_at = now
            hidden = episode.hidden_at is not None and now - episode.hidden_at <= _HIDDEN_HOLD_SECONDS
            if hidden or not item.size or episode.seconds < settings.orphan_after:
                evaluation.unknown.add((KIND, item.gpu.uuid))
            else:
                episode.reported = True
                evaluation.conditions.append(
                    holding(_finding(item, attributed, "high", episode.seconds), attributed, settings)
                )
        return evaluation


def one_shot_orphans(samples: Sequence[AttributedSnapshot]) -> Iterator[Finding]:
    """Reports only an idle GPU that lists no process, since on any other memory may be allocated as it is read."""
    is_steady: dict[str, list[bool]] = {}  # by GPU, for each sample in which it had unaccounted memory
    for attributed in samples:
        for item in attributed.unaccounted:
            is_steady.setdefault(item.gpu.uuid, []).append(not item.gpu.is_busy and not item.is_hidden)
    for item in samples[-1].unaccounted:
        if sum(is_steady[item.gpu.uuid]) == len(samples) and item.unlisted and not item.gpu.allocations:
            yield _finding(item, samples[-1], "medium")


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
    if cached := is_managed_by_kernel(gpu):
        evidence.append("On this card the kernel may be caching files in GPU memory, which it frees when asked.")
    device = "/dev/nvidia*" if gpu.minor is None else f"/dev/nvidia{gpu.minor}"
    sharers = [(allocation, attributed.owners[allocation.pid]) for allocation in living]
    return Finding(
        kind=KIND,
        severity="info" if cached else "warning",
        confidence="low" if cached else confidence,
        **explicit_subject([gpu], dead),
        summary=f"{format_size(item.size)} is in use on GPU {gpu.index} with no live process to account for it.",
        evidence=tuple(evidence),
        fix=(
            f"Children of a dead job, such as data loaders, usually hold it: list them with `sudo fuser -v {device}`, "
            f"and end those that are left over. If there are none, drain the GPU and run "
            f"`sudo gpuwatch release` and `sudo nvidia-smi --gpu-reset -i {gpu.index}`."
        ),
        wasted_bytes=item.size,
        at_risk=tuple(
            Bystander(user=owner.user, job=owner.job, pids=(allocation.pid,), memory_used=allocation.memory_used)
            for allocation, owner in sharers
            if not owner.system and gpu.memory_free is not None and gpu.memory_free < item.size
        ),
    )
