"""What hides processes from the collector, and whether NVML's pids are valid in its PID namespace."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from gpuwatch.collect import procfs
from gpuwatch.collect.processes import PidCheck
from gpuwatch.model.snapshot import Visibility

_HOST_PID_NAMESPACE = 0xEFFFFFFC  # its inode number is fixed in the kernel
_FIRST_TRANSLATING_DRIVER = (535, 113)  # from here on, NVML gives pids as the caller's namespace has them
_CAP_SYS_PTRACE = 1 << 19
_CAP_READ_ANY_FILE = 1 << 1 | 1 << 2  # DAC_OVERRIDE or DAC_READ_SEARCH


def read_visibility() -> Visibility:
    try:
        pid_namespace = Path(procfs.PROC, "self/ns/pid").stat().st_ino != _HOST_PID_NAMESPACE
    except OSError:
        pid_namespace = False
    capabilities = int(procfs.status_field("self", b"CapEff") or b"0", 16)
    return Visibility(
        pid_namespace=pid_namespace,
        hidepid=procfs.read_stat(1) is None,
        environments=not (capabilities & _CAP_SYS_PTRACE and capabilities & _CAP_READ_ANY_FILE),
    )


def namespace_check(gpu_pids: Collection[int], driver_version: str | None, nvml_pid: int | None) -> PidCheck:
    """Returns a check of NVML's pids for a collector in a PID namespace, where a host pid may mean another process.

    The driver's version says whether it translates pids into our namespace. That is known only from the open kernel
    module's source, so each process is checked as well.
    """
    version = tuple(map(int, re.findall(r"\d+", driver_version or "")))
    translated = version >= _FIRST_TRANSLATING_DRIVER and procfs.status_field("self", b"Tgid") == b"%d" % os.getpid()

    def check_pid(pid: int) -> bool:
        if not translated or pid in (os.getpid(), nvml_pid):
            return False
        if procfs.status_field(pid, b"Tgid") != b"%d" % pid:  # /proc answers for a thread as if it were a process
            return False
        # Where NVML reaches the driver through device files, so does every process on a GPU.
        if nvml_pid and procfs.holds_gpu_device(nvml_pid) and (mapped := procfs.maps_gpu_device(pid)) is not None:
            return mapped
        # A translating driver omits processes of other namespaces, so all its pids exist here unless they just ended.
        found = sum(procfs.read_stat(other) is not None for other in gpu_pids)
        return 2 * found > len(gpu_pids)

    return check_pid
