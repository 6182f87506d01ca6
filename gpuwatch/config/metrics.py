"""Settings for /metrics."""

from typing import Annotated, Literal

from gpuwatch.config.values import AgentSection, about


class MetricsSettings(AgentSection, frozen=True, kw_only=True):
    """What /metrics exports."""

    processes: Annotated[
        Literal["pid", "job", "none"],
        about("`pid`: a series for each process. `job`: summed by job and user, with no pid label. `none`."),
    ] = "pid"
    max_process_series: Annotated[
        int, about("The most series of each process metric. Those with the least memory are left out.")
    ] = 1000
    dcgm: Annotated[bool, about("Also export dcgm-exporter's names, units and labels.")] = False
    dcgm_hostname_label: Annotated[
        Literal["Hostname", "hostname"], about("The spelling of that label, which differs between its releases.")
    ] = "Hostname"

    def __post_init__(self) -> None:
        if self.max_process_series < 0:
            raise ValueError("max_process_series must not be negative")
