"""Settings for the memory forecast, stalls and card health."""

from typing import Annotated

from gpuwatch.config.values import AgentSection, Duration, about


class MemorySettings(AgentSection, frozen=True, kw_only=True):
    """When growing memory is reported."""

    critical_within: Annotated[Duration, about("An `oom_risk` is critical when memory runs out this soon.")] = Duration(
        5 * 60
    )
    oom_within: Annotated[Duration, about("Growth that fills the GPU this soon is an `oom_risk`.")] = Duration(30 * 60)
    leak_within: Annotated[Duration, about("Growth that fills the GPU this soon is a `memory_leak`.")] = Duration(
        24 * 3600
    )

    def __post_init__(self) -> None:
        if self.oom_within <= 0:
            raise ValueError("oom_within must be longer than 0s")


class HealthSettings(AgentSection, frozen=True, kw_only=True):
    """When stalls and failing cards are reported."""

    stall_after: Annotated[Duration, about("A GPU that is busy with no real work this long is a `stalled_job`.")] = (
        Duration(10 * 60)
    )
    throttle_after: Annotated[Duration, about("Clocks held down by heat or power brake this long are `throttled`.")] = (
        Duration(60)
    )
    ignore_xids: Annotated[tuple[int, ...], about("Xid codes that never raise an alert.")] = ()

    def __post_init__(self) -> None:
        if self.stall_after <= 0:
            raise ValueError("stall_after must be longer than 0s")
