"""Which contexts their processes have no use for, judged by size, place and work.

With per-process utilization watched for a while, a context's own idleness is the evidence. Without it (MPS, MIG, old
cards, a short look or a pasted table) only the shape of the footprint is left, and that must be far more telling.
"""

from collections import defaultdict
from collections.abc import Iterator
from enum import Enum

from msgspec import Struct

from gpuwatch.config.placement import PlacementSettings
from gpuwatch.detect.placement.activity import SPARSEST_SAMPLING, Context, Layout
from gpuwatch.ownership.tenants import ancestors_of
from gpuwatch.text import GIB, MIB

LARGEST_CONTEXT = 2 * GIB + 256 * MIB  # one with NCCL's buffers and every kernel loaded takes about 2 GiB
_BARE_CONTEXT = GIB + 64 * MIB  # above this, it may as well be a small model
_DWARFED = 3  # by shape alone, a process's real work is at least this many times its stray
_MAX_OF_A_CARD = 0.7  # JAX takes 75% up front, TensorFlow nearly all, and a model that much before it spills over
_START_UP_SECONDS = 15  # work that ends this early may have been a program's start-up, and no more
# Work that only its GPU's utilization shows is seen at the moment of a sample or never, so it needs more time to recur.
_IDLE_AFTER_START_UP = 90


class Cause(Enum):
    AWAY = "a small context away from where the process works"
    COPY = "a large copy on another rank's GPU"
    HELPER = "a context in a child that does no GPU work"
    LAUNCHER = "a context in a parent that does no GPU work"
    PEER = "one of the contexts that ranks keep on each other's GPUs"
    PREALLOCATED = "most of a card, claimed up front"


class Stray(Struct, frozen=True):
    context: Context
    cause: Cause
    homes: list[Context]  # where the process, or the relative that it helps, works
    measured: bool  # its idleness was watched, and is not inferred from the shape
    corroborated: bool = False  # by others of its family with the same footprint
    doubtful: bool = False  # worth showing, and not worth sending


def alike(one: Context, other: Context, within: float = 0.05) -> bool:
    return abs(one.memory - other.memory) <= within * one.memory


class Footprints:
    def __init__(self, layout: Layout, settings: PlacementSettings, brief: bool = False) -> None:
        """`brief` is for a look too short for waiting, or for the lack of a sample to mean anything."""
        self._layout = layout
        self._settings = settings
        self._brief = brief
        self._main = {pid: max(contexts, key=lambda context: context.memory) for pid, contexts in layout.by_pid.items()}
        self._kin: dict[tuple[str, str], list[Context]] = defaultdict(list)  # by family and GPU
        self._members: dict[str, set[int]] = defaultdict(set)
        for context in layout.contexts:
            self._kin[context.family.id, context.gpu.uuid].append(context)
            self._members[context.family.id].add(context.pid)
        self._meshes: dict[str, bool] = {}

    def strays(self) -> Iterator[Stray]:
        for context in self._layout.contexts:
            if self._seems_unused(context) and (stray := self._misplaced(context) or self._in_helper(context)):
                yield stray

    def _waited(self, context: Context, seconds: float) -> bool:
        return self._brief or context.quiet_for >= seconds

    def _is_measured(self, context: Context) -> bool:
        return context.measured and not self._brief

    def _seems_unused(self, context: Context) -> bool:
        track = context.track
        wait: float = self._settings.misplaced_after
        if self._brief and track.worked_ago <= track.age:
            return False
        if track.worked_in_earnest:
            only_at_start = track.age - track.worked_ago <= _START_UP_SECONDS
            wait = max(wait, _IDLE_AFTER_START_UP if only_at_start else self._settings.idle_after)
        if not context.memory or not self._waited(context, wait):
            return False
        if context.allocation.kind == "graphics" and self._layout.drives_a_display(context.gpu):
            return False  # a window
        if self._is_measured(context) or self._layout.was_active(context.gpu) is False:
            return True
        # Nothing says whose the GPU's activity is, so someone far larger must be there to account for it.
        neighbours = self._layout.by_gpu[context.gpu.uuid]
        unknown = self._layout.was_active(context.gpu) is None
        return unknown or any(other.memory >= 2 * context.memory for other in neighbours)

    def _awaits_its_sample(self, context: Context, equals: list[Context]) -> bool:
        """Contexts of its size are at work, so they may be replicas, of which this one has yet to be sampled."""
        is_replica = any(other.track.worked_in_earnest for other in equals)
        return is_replica and not (self._is_measured(context) and self._waited(context, SPARSEST_SAMPLING))

    def _works(self, context: Context) -> bool:
        """Where nothing is reported, holding memory is the only sign of work there is."""
        if context.has_worked:
            return True
        return not self._is_measured(context) and self._layout.was_active(context.gpu) is not False

    def _misplaced(self, context: Context) -> Stray | None:
        own = [other for other in self._layout.by_pid[context.pid] if other.gpu is not context.gpu]
        if not own or context.gpu.uuid in context.owner.flagged_gpus:
            return None
        measured = self._is_measured(context)
        kin = [other for other in self._kin[context.family.id, context.gpu.uuid] if other.pid != context.pid]
        hosts = [other for other in kin if self._main[other.pid] is other and other.memory > context.memory]
        twins = [other for other in kin if self._main[other.pid] is not other and alike(context, other)]
        larger = [other for other in own if other.memory > context.memory * (1 if measured else 2)]
        homes = [other for other in larger if self._works(other) or (twins and not measured)]
        if not homes:
            return self._preallocated(context, own)
        if context.memory > LARGEST_CONTEXT:
            # A second model is as large and as idle. Only a copy sits on the GPU that another rank works on.
            is_copy = hosts and (measured or twins) and not any(other.has_worked for other in twins)
            copy = Stray(context, Cause.COPY, homes, measured, corroborated=True)
            return copy if is_copy else self._preallocated(context, own)
        if self._awaits_its_sample(context, [*twins, *(other for other in own if alike(context, other))]):
            return None
        if hosts and self._is_mesh(context.family.id):
            return Stray(context, Cause.PEER, homes, measured, corroborated=True, doubtful=True)
        if twins or (hosts and measured):
            return Stray(context, Cause.AWAY, homes, measured, corroborated=True)
        return self._lone_context(context, homes, own) if measured else self._lone_shape(context, homes, own)

    def _lone_context(self, context: Context, homes: list[Context], own: list[Context]) -> Stray | None:
        if not _is_opened_by_default(context, own) and not context.owner.flagged_gpus:
            # A model is loaded one GPU after another, and its last, small part may seldom be sampled.
            loading = any(other.track.grew_ago < SPARSEST_SAMPLING for other in own)
            if loading and context.track.age < self._settings.idle_after:
                return None
            if _may_be_a_shard(context, homes, own) and not self._waited(context, SPARSEST_SAMPLING):
                return None
        return Stray(context, Cause.AWAY, homes, measured=True)

    def _lone_shape(self, context: Context, homes: list[Context], own: list[Context]) -> Stray | None:
        if max(home.memory for home in homes) < _DWARFED * context.memory:
            return None
        # A GPU that was watched and never stirred settles it, whoever else is there.
        if not self._brief and self._layout.was_active(context.gpu) is False:
            stray = self._lone_context(context, homes, own)
            return stray and Stray(context, Cause.AWAY, homes, measured=False)
        if context.memory > _BARE_CONTEXT:
            return None
        # Programs that list the GPUs as they start touch them all for a moment.
        probing = self._brief and sum(alike(context, other) for other in own) > 1
        doubtful = probing or not _is_default_device(context, own)
        return Stray(context, Cause.AWAY, homes, measured=False, doubtful=doubtful)

    def _preallocated(self, context: Context, own: list[Context]) -> Stray | None:
        homes = [other for other in own if other.has_worked and alike(context, other, within=0.02)]
        total = context.gpu.memory_total
        if not homes or not total or context.memory < _MAX_OF_A_CARD * total or context.has_worked:
            return None
        if self._layout.was_active(context.gpu) is not False:
            return None
        doubtful = self._brief or context.quiet_for < self._settings.idle_after
        return Stray(context, Cause.PREALLOCATED, homes, self._is_measured(context), doubtful=doubtful)

    def _is_mesh(self, family: str) -> bool:
        """Whether the ranks reach onto each other's GPUs all round, as peer access makes them. Strays pile on one."""
        if family not in self._meshes:
            mains = [self._main[pid] for pid in self._members[family]]
            homes = {main.gpu.uuid for main in mains}
            visits = (other for main in mains for other in self._layout.by_pid[main.pid] if other is not main)
            self._meshes[family] = len(homes & {visit.gpu.uuid for visit in visits}) >= max(2, len(homes) - 1)
        return self._meshes[family]

    def _in_helper(self, context: Context) -> Stray | None:
        layout = self._layout
        if context.memory > LARGEST_CONTEXT or context.allocation.kind == "graphics":
            return None
        own = layout.by_pid[context.pid]
        if any(other.has_worked or other.memory > LARGEST_CONTEXT for other in own if other is not context):
            return None
        if len(self._members[context.family.id]) < 2 or (context.has_worked and context.last_work < context.quiet_for):
            return None
        parent = self._gpu_parent(context)
        if parent and (stray := self._helper_of(context, parent)):
            return stray
        return self._launcher(context)

    def _gpu_parent(self, context: Context) -> Context | None:
        line = ancestors_of(context.process, self._layout.attributed.processes)
        parent = next((self._main[process.pid] for process in line if process.pid in self._main), None)
        return parent if parent and parent.family == context.family else None

    def _helper_of(self, context: Context, parent: Context) -> Stray | None:
        if not self._works(parent) or parent.memory <= context.memory * (1 if self._is_measured(context) else 2):
            return None
        if context.owner.local_rank not in (None, parent.owner.local_rank):
            return None  # Lightning's rank 0 is the parent of the other ranks, which may be waiting for it
        if context.alone and not _is_default_device(context, [parent]):
            return None  # it was sent to a GPU of its own
        kin = self._kin[context.family.id, context.gpu.uuid]
        twins = [other for other in kin if other.pid != context.pid and alike(context, other)]
        if any(other.track.worked_ago < other.track.age - _START_UP_SECONDS for other in twins):
            return None  # workers that take turns
        if self._awaits_its_sample(context, twins):
            return None
        measured, bare = self._is_measured(context), context.memory <= _BARE_CONTEXT
        if not (bare or twins):
            return None
        doubtful = not measured and not (bare and twins)
        return Stray(context, Cause.HELPER, [parent], measured, corroborated=bool(twins), doubtful=doubtful)

    def _launcher(self, context: Context) -> Stray | None:
        """A parent may do light work for its children, so its context matters only on a GPU that is not theirs."""
        if context.memory > _BARE_CONTEXT or context.owner.local_rank is not None:
            return None
        relatives = [self._main[pid] for pid in sorted(self._members[context.family.id])]
        children = [main for main in relatives if main.process.ppid == context.pid and self._works(main)]
        children = [child for child in children if child.memory >= _DWARFED * context.memory]
        if not children:
            return None
        measured = self._is_measured(context)
        at_home = any(child.gpu is context.gpu for child in children)
        return Stray(context, Cause.LAUNCHER, children, measured, doubtful=at_home or context.alone or not measured)


def _may_be_a_shard(context: Context, homes: list[Context], own: list[Context]) -> bool:
    """Whether it may be the end of a split model. The same size on several GPUs is a context on each."""
    is_split = len(homes) > 1 or homes[0].memory >= _MAX_OF_A_CARD * (homes[0].gpu.memory_total or 0)
    return is_split and context.memory > _BARE_CONTEXT and not any(alike(context, other) for other in own)


def _is_opened_by_default(context: Context, own: list[Context]) -> bool:
    """Unreadable variables may have made any GPU the process's first, and then the lowest is taken for it."""
    is_lowest = context.process.env is None and all(context.gpu.index < other.gpu.index for other in own)
    return is_lowest or _is_default_device(context, own)


def _is_default_device(context: Context, others: list[Context]) -> bool:
    """Whether this is the process's cuda:0, where every call that names no device lands."""
    if visible := context.owner.visible_gpus:
        return visible[0] == context.gpu.uuid
    return all(context.gpu.index < other.gpu.index for other in others)
