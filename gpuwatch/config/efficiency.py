"""Settings for jobs that make little use of their GPUs."""

from typing import Annotated

from gpuwatch.config.values import AgentSection, Duration, about


class EfficiencySettings(AgentSection, frozen=True, kw_only=True):
    """When a job is said to make little use of its GPUs."""

    low_utilization_percent: Annotated[
        float, about("A job whose GPUs average less than this has `low_utilization`. 0 turns that off.")
    ] = 15
    low_utilization_after: Annotated[Duration, about("The time over which that average is taken.")] = Duration(3600)

    def __post_init__(self) -> None:
        if not 0 <= self.low_utilization_percent <= 100:
            raise ValueError("low_utilization_percent must be from 0 to 100")
        if self.low_utilization_after <= 0:
            raise ValueError("low_utilization_after must be longer than 0s")
