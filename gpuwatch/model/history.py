"""A rollup sums up one node's samples over a short period. History stores it, and agents push it to the hub.

It is encoded as msgpack, and releases must read each other's. So fields and readings are only ever appended, fields
with a default, and a reader ignores those that it does not know.
"""

from typing import Annotated

from msgspec import Meta, Struct, field

from gpuwatch.model.job import Job

MAX_ROLLUP_SECONDS = 3600
MAX_GPUS = 128
MAX_ROWS = 4096  # of `processes`, of `usage` and of `hosts`
MAX_TEXT = 1024
MAX_VALUE = 1 << 30

Value = Annotated[int, Meta(ge=0, le=MAX_VALUE)]
Values = Annotated[tuple[Value | None, ...], Meta(max_length=64)]
Milliseconds = Annotated[int, Meta(ge=0, le=1 << 40)]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]


class UserJob(Struct, frozen=True, array_like=True, cache_hash=True):
    """The user and job to which a process, or a share of a GPU, belongs. Both are None for hidden processes."""

    user: Text | None
    job: Job | None


UNKNOWN_USER_JOB = UserJob(None, None)


class GpuRollup(Struct, frozen=True, array_like=True, gc=False):
    uuid: Text
    index: Value
    milliseconds: Milliseconds  # for which it could be read
    # Each holds the readings in the order, and at the resolutions, of `STORED_RESOLUTIONS` in readings.py.
    low: Values
    mean: Values
    high: Values
    memory_total_mib: Value | None = None
    power_limit_watts: Value | None = None
    clock_event_reasons: Annotated[int, Meta(ge=0)] | None = None  # every reason that was seen
    joules: Value = 0
    name: Text | None = None  # the model, which only usage needs, so merging drops it


class ProcessRollup(Struct, frozen=True, array_like=True, gc=False):
    """A process on one GPU. With no pid, it stands for the small ones that there was no room to list."""

    gpu: Value  # a position in `gpus`
    user_job: Value  # a position in `user_jobs`
    pid: Value | None
    name: Text
    # Means over the GPU's `milliseconds`, counting 0 while it was absent, so that they stack.
    memory_mib: Value | None
    peak_memory_mib: Value | None
    utilization_permille: Value | None
    # These two describe all of its user and job's processes on the GPU together, so each of their rows repeats them.
    job_milliseconds: Milliseconds | None = None  # for which any of them was there; None for all of the GPU's
    job_peak_memory_mib: Value | None = None  # None where it is the sum of their peaks


class UsageRollup(Struct, frozen=True, array_like=True, gc=False):
    """One user and job's share of one GPU, in GPU-milliseconds. `used` to `unknown` are separate parts of `held`."""

    gpu: Value
    user_job: Value
    held: Milliseconds
    used: Milliseconds
    idle: Milliseconds
    stalled: Milliseconds
    stray: Milliseconds
    unknown: Milliseconds  # no reading showed whether it was used
    busy: Milliseconds  # `held`, weighted by utilization
    joules: Value
    peak_memory_mib: Value | None


class HostRollup(Struct, frozen=True, array_like=True, gc=False):
    """One job's use of the host."""

    user_job: Value
    milliseconds: Milliseconds  # for which it was read
    # Each holds the values in the order, and at the resolutions, of `HOST_READINGS` in host_use.py.
    mean: Values
    high: Values


class Rollup(Struct, frozen=True, kw_only=True, omit_defaults=True):
    node: Text
    # A random id, renewed when the agent starts or its clock steps back. One run's rollups never overlap in time, so
    # one that does is a repeat.
    run: Annotated[int, Meta(ge=0)]
    start: float  # Unix seconds
    end: float
    gpus: Annotated[tuple[GpuRollup, ...], Meta(max_length=MAX_GPUS)] = ()
    user_jobs: tuple[UserJob, ...] = field(default=(), name="tenants")  # the name under which 0.1.0 stored them
    processes: tuple[ProcessRollup, ...] = ()
    usage: tuple[UsageRollup, ...] = ()
    hosts: tuple[HostRollup, ...] = ()

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2
