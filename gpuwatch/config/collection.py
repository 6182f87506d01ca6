"""Settings for reading the machine."""

import re
from typing import Annotated

from gpuwatch.config.values import AgentSection, Duration, about


class CollectSettings(AgentSection, frozen=True, kw_only=True):
    """How the GPUs and /proc are read."""

    nvml_deadline: Annotated[
        Duration, about("How long reading one GPU may take before it is set aside, from 0.1s to 1m.")
    ] = Duration(5)
    hide_arguments: Annotated[
        bool, about("Keep only the program of each command line. Flags such as `-gpus 6,7` then give no hints.")
    ] = False
    extra_variables: Annotated[
        tuple[str, ...], about("Further environment variables to keep for each process, such as `NCCL_*`.")
    ] = ()
    kernel_log: Annotated[
        str, about("The kernel log device, which names the process behind an Xid. An empty path skips it.")
    ] = "/dev/kmsg"
    sysfs: Annotated[
        str,
        about(
            "Where sysfs is mounted, which shows network ports, PCIe slots and NVSwitches. An empty path skips them."
        ),
    ] = "/sys"
    read_logs: Annotated[
        bool, about("Read the end of a GPU process's log when it exits, and notice while that log grows.")
    ] = True
    host_interval: Annotated[
        Duration, about("How often each job's CPU use, I/O wait and RAM are read. 0 turns that off.")
    ] = Duration(15)

    def __post_init__(self) -> None:
        if not 0.1 <= self.nvml_deadline <= 60:
            raise ValueError("nvml_deadline must be from 0.1s to 1m")
        for name in self.extra_variables:
            if not re.fullmatch(r"\w[\w*]*", name, re.ASCII):
                raise ValueError(f"extra_variables: {name!r} is not a variable's name, or a pattern such as NCCL_*")
