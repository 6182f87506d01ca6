"""A rollup: one node over a short while. It is what history keeps, and what agents push to the hub as msgpack.

Releases must read each other's rollups. So fields and readings are only ever appended, fields with a default, and a
reader ignores those that it does not know.
"""

from typing import Annotated

from msgspec import Meta, Struct

from gpuwatch.model.job import Job

MAX_ROLLUP_SECONDS = 3600
MAX_GPUS = 128
MAX_ROWS = 4096  # of tenants, of processes and of usage
MAX_TEXT = 1024
MAX_VALUE = 1 << 30

Figure = Annotated[int, Meta(ge=0, le=MAX_VALUE)]
Figures = Annotated[tuple[Figure | None, ...], Meta(max_length=64)]
Milliseconds = Annotated[int, Meta(ge=0, le=1 << 40)]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]


class Tenant(Struct, frozen=True, array_like=True):
    """Whose a process or a share of a GPU is. Both are None where the processes are hidden."""

    user: Text | None
    job: Job | None


class GpuRollup(Struct, frozen=True, array_like=True, gc=False):
    uuid: Text
    index: Figure
    milliseconds: Milliseconds  # for which it could be read
    # Each holds the readings in the order, and at the resolutions, of `STORED_RESOLUTIONS` in readings.py.
    low: Figures
    mean: Figures
    high: Figures
    memory_total_mib: Figure | None = None
    power_limit_watts: Figure | None = None
    clock_event_reasons: Annotated[int, Meta(ge=0)] | None = None  # every reason that was seen
    joules: Figure = 0


class ProcessRollup(Struct, frozen=True, array_like=True, gc=False):
    """A process on one GPU. With no pid, it stands for the small ones that there was no room to list."""

    gpu: Figure  # a position in `gpus`
    tenant: Figure  # a position in `tenants`
    pid: Figure | None
    name: Text
    # Means over the GPU's `milliseconds`, counting 0 while it was absent, so that they stack.
    memory_mib: Figure | None
    peak_memory_mib: Figure | None
    utilization_permille: Figure | None


class UsageRollup(Struct, frozen=True, array_like=True, gc=False):
    """One tenant's share of one GPU, in GPU-milliseconds. `used` to `unknown` are separate parts of `held`."""

    gpu: Figure
    tenant: Figure
    held: Milliseconds
    used: Milliseconds
    idle: Milliseconds
    stalled: Milliseconds
    stray: Milliseconds
    unknown: Milliseconds  # nothing told whether it worked
    busy: Milliseconds  # `held`, weighted by utilization
    joules: Figure
    peak_memory_mib: Figure | None


class Rollup(Struct, frozen=True, kw_only=True, omit_defaults=True):
    node: Text
    # The rollups of one run never overlap in time, which is how a repeat is told from a clock that stepped back.
    run: Annotated[int, Meta(ge=0)]
    start: float  # Unix seconds
    end: float
    gpus: Annotated[tuple[GpuRollup, ...], Meta(max_length=MAX_GPUS)] = ()
    tenants: tuple[Tenant, ...] = ()
    processes: tuple[ProcessRollup, ...] = ()
    usage: tuple[UsageRollup, ...] = ()

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2
