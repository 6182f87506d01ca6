"""What a detector is."""

from collections.abc import Iterable
from typing import ClassVar, Generic, TypedDict, TypeVar

import msgspec

from gpuwatch.config.settings import Settings
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.cluster import ClusterSnapshot
from gpuwatch.model.evaluation import Evaluation
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.job import Job

Input = TypeVar("Input")
State = TypeVar("State", bound=msgspec.Struct)


class BaseDetector(Generic[Input, State]):
    """Sees every snapshot in order, and says which conditions hold.

    All that it must remember lives in `self.state`, a struct whose fields all have defaults. The agent saves that
    and gives it back after a restart or a reload, so it must be bounded, and fit for msgpack.
    """

    name: ClassVar[str]  # the key of its saved state
    kinds: ClassVar[tuple[str, ...]]  # what it can raise
    state_type: type[State]

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.state = self.state_type()

    def observe(self, snapshot: Input, /) -> Evaluation:
        raise NotImplementedError


class Detector(BaseDetector[AttributedSnapshot, State]):
    """Runs on a node, once for each sample."""


class ClusterDetector(BaseDetector[ClusterSnapshot, State]):
    """Runs on the hub about once a second. Its conditions name their nodes, and its state is not saved to disk."""


class Stateless(msgspec.Struct):
    """The state of a detector that remembers nothing."""


class Subject(TypedDict):
    gpus: tuple[int, ...]
    gpu_uuids: tuple[str, ...]
    pids: tuple[int, ...]
    users: tuple[str, ...]
    job: Job | None


def subject(attributed: AttributedSnapshot, gpus: Iterable[Gpu], pids: Iterable[int] = ()) -> Subject:
    """The fields that say what a finding is about: `Finding(kind=..., **subject(attributed, [gpu], pids))`."""
    pids = list(pids)
    owners = [attributed.owners[pid] for pid in pids if pid in attributed.owners]
    fields = explicit_subject(gpus, pids, job=owners[0].job if owners else None)
    fields["users"] = tuple(sorted({owner.user for owner in owners if owner.user}))
    return fields


def explicit_subject(
    gpus: Iterable[Gpu], pids: Iterable[int] = (), user: str | None = None, job: Job | None = None
) -> Subject:
    """The same fields where no snapshot shows the owner, as on the hub or after the process has ended."""
    gpus = list(gpus)
    return Subject(
        gpus=tuple(gpu.index for gpu in gpus),
        gpu_uuids=tuple(gpu.uuid for gpu in gpus),
        pids=tuple(sorted(set(pids))),
        users=(user,) if user else (),
        job=job,
    )
