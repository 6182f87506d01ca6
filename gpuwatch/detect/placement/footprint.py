"""The stray rule: which contexts their processes have no use for, judged by size, place and work.

Where per-process utilization has been watched for a while, a context is "measured", and its own idleness is the
evidence. Elsewhere (MPS, MIG, old cards, a one-shot check or a pasted table) only the sizes and places of the contexts
are known, so the rule asks for a much clearer pattern. A process's "homes" are the contexts in which it works.
"""

from collections import defaultdict
from collections.abc import Iterator
from enum import Enum

from msgspec import Struct

from gpuwatch.config.placement import PlacementSettings
from gpuwatch.config.settings import Settings
from gpuwatch.detect.placement.activity import MAX_SAMPLE_GAP_SECONDS, Context, ContextIndex
from gpuwatch.model.contexts import MAX_BARE_CONTEXT_BYTES, MAX_CONTEXT_BYTES
from gpuwatch.ownership.gpu_processes import ancestors_of

# Where idleness is not measured, a process's real work must be this many times the size of its stray.
_MIN_HOME_TO_STRAY_RATIO = 3
# A one-shot check also suspects cuda:0 at this lower ratio, since a small model is hardly larger than its context.
_MIN_HOME_TO_SUSPECT_RATIO = 1.5
# JAX takes 75% of a card up front, TensorFlow nearly all, and a split model that much before it uses the next card.
_MIN_PREALLOCATED_FRACTION = 0.7
# Work that ends this early in a context's life may have been only the program's start-up.
_MAX_START_UP_SECONDS = 15
# Occasional work is seen only if it coincides with a sample, so a context that worked at start-up gets longer to recur.
_MIN_IDLE_AFTER_START_UP_SECONDS = 90


class StrayShape(Enum):
    AWAY = "a small context away from where the process works"
    COPY = "a large copy on another rank's GPU"
    HELPER = "a context in a child that does no GPU work"
    LAUNCHER = "a context in a parent that does no GPU work"
    PEER = "one of the contexts that ranks keep on each other's GPUs"
    PREALLOCATED = "most of a card, claimed up front"


class Stray(Struct, frozen=True):
    context: Context
    pattern: StrayShape
    homes: list[Context]  # where the process, or the relative that it helps, works
    measured: bool  # its idleness was watched, and is not inferred from sizes and places
    corroborated: bool = False  # by others of its process tree with the same footprint
    doubtful: bool = False  # only likely, so it is reported as `info`


def similar_size(one: Context, other: Context, within: float = 0.05) -> bool:
    return abs(one.memory - other.memory) <= within * one.memory


class StrayFinder:
    def __init__(self, layout: ContextIndex, settings: Settings, one_shot: bool = False) -> None:
        """With `one_shot` nothing is waited for, and the lack of a utilization sample does not show idleness."""
        self._layout = layout
        self._settings = settings
        self._one_shot = one_shot
        self._main = {pid: max(contexts, key=lambda context: context.memory) for pid, contexts in layout.by_pid.items()}
        self._by_tree_and_gpu: dict[tuple[str, str], list[Context]] = defaultdict(list)
        self._members: dict[str, set[int]] = defaultdict(set)
        for context in layout.contexts:
            self._by_tree_and_gpu[context.tree.id, context.gpu.uuid].append(context)
            self._members[context.tree.id].add(context.pid)
        self._meshes: dict[str, bool] = {}

    def strays(self) -> Iterator[Stray]:
        for context in self._layout.contexts:
            if not self._seems_unused(context):
                continue
            if stray := self._misplaced(context) or self._in_helper(context) or self._suspected(context):
                yield stray

    def _waited(self, context: Context, seconds: float) -> bool:
        return self._one_shot or context.quiet_for >= seconds

    def _for(self, context: Context) -> PlacementSettings:
        return self._settings.for_job(context.owner.job).placement

    def _on_other_gpus(self, context: Context) -> list[Context]:
        return [other for other in self._layout.by_pid[context.pid] if other.gpu is not context.gpu]

    def _relatives_on_gpu(self, context: Context) -> list[Context]:
        contexts = self._by_tree_and_gpu[context.tree.id, context.gpu.uuid]
        return [other for other in contexts if other.pid != context.pid]

    def _is_measured(self, context: Context) -> bool:
        return context.measured and not self._one_shot

    def _seems_unused(self, context: Context) -> bool:
        activity = context.activity
        wait: float = self._for(context).misplaced_after
        if self._one_shot and activity.worked_ago <= activity.age:
            return False
        if activity.worked_after_creation:
            # One that worked only at start-up may be a small model that is seldom sampled. One that worked later may be
            # an evaluator that runs between epochs, so it gets as long as any idle process.
            only_at_start = activity.age - activity.worked_ago <= _MAX_START_UP_SECONDS
            wait = max(wait, _MIN_IDLE_AFTER_START_UP_SECONDS if only_at_start else self._for(context).idle_after)
        if not context.memory or not self._waited(context, wait):
            return False
        if context.allocation.kind == "graphics" and self._layout.drives_a_display(context.gpu):
            return False  # it is a window on the desktop
        if self._is_measured(context) or self._layout.was_active(context.gpu) is False:
            return True
        # The GPU's activity cannot be attributed, so a far larger process must be there to account for it.
        neighbours = self._layout.by_gpu[context.gpu.uuid]
        unknown = self._layout.was_active(context.gpu) is None
        if unknown or any(other.memory >= 2 * context.memory for other in neighbours):
            return True
        # Or it is rank 0 that accounts for it, however small the model.
        ranks_there = (other for other in neighbours if other.tree == context.tree and other.owner.local_rank == 0)
        return _is_away_from_its_rank(context, self._main[context.pid]) and any(
            other.memory > context.memory for other in ranks_there
        )

    def _awaits_its_sample(self, context: Context, equals: list[Context]) -> bool:
        """Whether contexts of the same size are at work, so that this may be a replica that NVML has yet to sample."""
        is_replica = any(other.activity.worked_after_creation for other in equals)
        return is_replica and not (self._is_measured(context) and self._waited(context, MAX_SAMPLE_GAP_SECONDS))

    def _works(self, context: Context) -> bool:
        """Where nothing is reported, holding memory is the only sign of work there is."""
        if context.has_worked:
            return True
        return not self._is_measured(context) and self._layout.was_active(context.gpu) is not False

    def _misplaced(self, context: Context) -> Stray | None:
        own = self._on_other_gpus(context)
        if not own or context.gpu.uuid in context.owner.flagged_gpus:
            return None
        measured = self._is_measured(context)
        relatives = self._relatives_on_gpu(context)
        resident_ranks = [
            other for other in relatives if self._main[other.pid] is other and other.memory > context.memory
        ]
        same_size = [
            other for other in relatives if self._main[other.pid] is not other and similar_size(context, other)
        ]
        # A small model is hardly larger than its context, so there `LOCAL_RANK` must say which is the home.
        is_shown_by_rank = _is_away_from_its_rank(context, self._main[context.pid])
        min_home_bytes = context.memory if measured or (is_shown_by_rank and same_size) else 2 * context.memory
        larger = [other for other in own if other.memory > min_home_bytes]
        homes = [other for other in larger if self._works(other) or (same_size and not measured)]
        if not homes:
            return self._preallocated(context, own)
        if context.memory > MAX_CONTEXT_BYTES:
            # A second model can be just as large and idle, but only a copy sits on the GPU that another rank works on.
            is_copy = resident_ranks and (measured or same_size) and not any(other.has_worked for other in same_size)
            copy = Stray(context, StrayShape.COPY, homes, measured, corroborated=True)
            return copy if is_copy else self._preallocated(context, own)
        if self._awaits_its_sample(context, [*same_size, *(other for other in own if similar_size(context, other))]):
            return None
        if resident_ranks and self._is_mesh(context.tree.id):
            return Stray(context, StrayShape.PEER, homes, measured, corroborated=True, doubtful=True)
        if same_size or (resident_ranks and measured):
            return Stray(context, StrayShape.AWAY, homes, measured, corroborated=True)
        return self._lone_measured(context, homes, own) if measured else self._lone_unmeasured(context, homes, own)

    def _lone_measured(self, context: Context, homes: list[Context], own: list[Context]) -> Stray | None:
        if not _is_opened_by_default(context, own) and not context.owner.flagged_gpus:
            # A model is loaded one GPU after another, and its last, small part may seldom be sampled.
            loading = any(other.activity.grew_ago < MAX_SAMPLE_GAP_SECONDS for other in own)
            if loading and context.activity.age < self._for(context).idle_after:
                return None
            if _may_be_a_shard(context, homes, own) and not self._waited(context, MAX_SAMPLE_GAP_SECONDS):
                return None
        return Stray(context, StrayShape.AWAY, homes, measured=True)

    def _lone_unmeasured(self, context: Context, homes: list[Context], own: list[Context]) -> Stray | None:
        if max(home.memory for home in homes) < _MIN_HOME_TO_STRAY_RATIO * context.memory:
            return None
        # If the whole GPU was watched and showed no activity, this context is idle, whoever else is there.
        if not self._one_shot and self._layout.was_active(context.gpu) is False:
            stray = self._lone_measured(context, homes, own)
            return stray and Stray(context, StrayShape.AWAY, homes, measured=False)
        if context.memory > MAX_BARE_CONTEXT_BYTES:
            return None
        # Programs that list the GPUs as they start touch them all for a moment.
        probing = self._one_shot and sum(similar_size(context, other) for other in own) > 1
        doubtful = probing or not _is_default_device(context, own)
        return Stray(context, StrayShape.AWAY, homes, measured=False, doubtful=doubtful)

    def _suspected(self, context: Context) -> Stray | None:
        """A one-shot check cannot watch a context on cuda:0 to see whether it idles, so it reports it as doubtful."""
        own = self._on_other_gpus(context)
        homes = [other for other in own if other.memory > context.memory and self._works(other)]
        flagged = context.owner.flagged_gpus
        if not self._one_shot or not homes or context.gpu.uuid in flagged or not _is_opened_by_default(context, own):
            return None
        larger_bytes = _MIN_HOME_TO_SUSPECT_RATIO * context.memory
        has_larger_home = len(own) == 1 and own[0].memory >= larger_bytes
        if any(other.memory >= larger_bytes for other in self._layout.by_gpu[context.gpu.uuid]):
            is_likely = has_larger_home and context.memory <= MAX_CONTEXT_BYTES  # it is on another rank's GPU
        else:
            # A model that is split over two GPUs takes adjacent ones, and the command line would name both.
            skips_a_gpu = len(own) == 1 and own[0].gpu.index > context.gpu.index + 1
            is_flagged_elsewhere = set(flagged) == {other.gpu.uuid for other in own}
            is_bare = context.memory <= MAX_BARE_CONTEXT_BYTES and not context.gpu.is_busy
            is_likely = is_bare and (has_larger_home or skips_a_gpu or is_flagged_elsewhere)
        return Stray(context, StrayShape.AWAY, homes, measured=False, doubtful=True) if is_likely else None

    def _preallocated(self, context: Context, own: list[Context]) -> Stray | None:
        homes = [other for other in own if other.has_worked and similar_size(context, other, within=0.02)]
        total = context.gpu.memory_total
        if not homes or not total or context.memory < _MIN_PREALLOCATED_FRACTION * total or context.has_worked:
            return None
        if self._layout.was_active(context.gpu) is not False:
            return None
        doubtful = self._one_shot or context.quiet_for < self._for(context).idle_after
        return Stray(context, StrayShape.PREALLOCATED, homes, self._is_measured(context), doubtful=doubtful)

    def _is_mesh(self, tree_id: str) -> bool:
        """Whether nearly every rank's GPU has another rank's context, as with peer access. Strays gather on one GPU."""
        if tree_id not in self._meshes:
            mains = [self._main[pid] for pid in self._members[tree_id]]
            homes = {main.gpu.uuid for main in mains}
            visits = (other for main in mains for other in self._layout.by_pid[main.pid] if other is not main)
            self._meshes[tree_id] = len(homes & {visit.gpu.uuid for visit in visits}) >= max(2, len(homes) - 1)
        return self._meshes[tree_id]

    def _in_helper(self, context: Context) -> Stray | None:
        layout = self._layout
        if context.memory > MAX_CONTEXT_BYTES or context.allocation.kind == "graphics":
            return None
        own = layout.by_pid[context.pid]
        if any(other.has_worked or other.memory > MAX_CONTEXT_BYTES for other in own if other is not context):
            return None
        if len(self._members[context.tree.id]) < 2 or (context.has_worked and context.last_work < context.quiet_for):
            return None
        parent = self._gpu_parent(context)
        if parent and (stray := self._helper_of(context, parent)):
            return stray
        return self._launcher(context)

    def _gpu_parent(self, context: Context) -> Context | None:
        line = ancestors_of(context.process, self._layout.attributed.processes)
        parent = next((self._main[process.pid] for process in line if process.pid in self._main), None)
        return parent if parent and parent.tree == context.tree else None

    def _helper_of(self, context: Context, parent: Context) -> Stray | None:
        measured, bare = self._is_measured(context), context.memory <= MAX_BARE_CONTEXT_BYTES
        min_parent_bytes = context.memory if measured else 2 * context.memory
        if not self._works(parent) or parent.memory <= min_parent_bytes:
            return None
        if context.owner.local_rank not in (None, parent.owner.local_rank):
            return None  # Lightning's rank 0 is the parent of the other ranks, which may be waiting for it
        if context.alone and not _is_default_device(context, [parent]):
            return None  # it was sent to a GPU of its own
        same_size = [other for other in self._relatives_on_gpu(context) if similar_size(context, other)]
        if any(other.activity.worked_ago < other.activity.age - _MAX_START_UP_SECONDS for other in same_size):
            return None  # these are workers that take turns on the GPU
        if self._awaits_its_sample(context, same_size):
            return None
        if not (bare or same_size):
            return None
        doubtful = not measured and not (bare and same_size)
        return Stray(context, StrayShape.HELPER, [parent], measured, corroborated=bool(same_size), doubtful=doubtful)

    def _launcher(self, context: Context) -> Stray | None:
        """A parent may do light work for its children, so its context matters only on a GPU that is not theirs."""
        if context.memory > MAX_BARE_CONTEXT_BYTES or context.owner.local_rank is not None:
            return None
        relatives = [self._main[pid] for pid in sorted(self._members[context.tree.id])]
        children = [main for main in relatives if main.process.ppid == context.pid and self._works(main)]
        children = [child for child in children if child.memory >= _MIN_HOME_TO_STRAY_RATIO * context.memory]
        if not children:
            return None
        measured = self._is_measured(context)
        at_home = any(child.gpu is context.gpu for child in children)
        return Stray(
            context, StrayShape.LAUNCHER, children, measured, doubtful=at_home or context.alone or not measured
        )


def _is_away_from_its_rank(context: Context, main: Context) -> bool:
    """Whether this is on cuda:0, while the process's largest context is on the GPU that its `LOCAL_RANK` names."""
    rank, visible = context.owner.local_rank, context.owner.visible_gpus
    if not rank or not _is_default_device(context, [main]):
        return False
    return main.gpu.uuid in visible[rank : rank + 1] if visible else main.gpu.index == rank


def _may_be_a_shard(context: Context, homes: list[Context], own: list[Context]) -> bool:
    """Whether it may be the last part of a split model. Equal sizes on several GPUs are bare contexts instead."""
    is_split = len(homes) > 1 or homes[0].memory >= _MIN_PREALLOCATED_FRACTION * (homes[0].gpu.memory_total or 0)
    return (
        is_split and context.memory > MAX_BARE_CONTEXT_BYTES and not any(similar_size(context, other) for other in own)
    )


def _is_opened_by_default(context: Context, own: list[Context]) -> bool:
    """If the process's variables cannot be read, any GPU may be its cuda:0, and its lowest is assumed to be."""
    is_lowest = context.process.env is None and all(context.gpu.index < other.gpu.index for other in own)
    return is_lowest or _is_default_device(context, own)


def _is_default_device(context: Context, others: list[Context]) -> bool:
    """Whether this is the process's cuda:0, where every call that names no device lands."""
    if visible := context.owner.visible_gpus:
        return visible[0] == context.gpu.uuid
    return all(context.gpu.index < other.gpu.index for other in others)
