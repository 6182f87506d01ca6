"""The kernel's counts of the processes that it has killed for lack of host memory."""

import functools
import re
import time

from gpuwatch.collect import procfs
from gpuwatch.ownership.cgroups import read_cgroup

CGROUPS = "/sys/fs/cgroup"
_MAX_FILE_BYTES = 1 << 14


def node_counter() -> str:
    return f"{procfs.PROC}/vmstat"


def job_counter(pid: int) -> str | None:
    """The file that counts for the process's job or container. A login session's covers unrelated programs too."""
    lines = (procfs.read_file(f"{procfs.PROC}/{pid}/cgroup", _MAX_FILE_BYTES) or b"").decode(errors="replace")
    for pattern, file in ((r"^\d+:memory:(.*)", "memory{}/memory.oom_control"), (r"^0::(.*)", "{}/memory.events")):
        if match := re.search(pattern, lines, re.MULTILINE):
            # A path outside the agent's cgroup namespace starts with `/..`, and is not mounted here.
            is_usable = read_cgroup(match[1]) and ".." not in match[1].split("/")
            return f"{CGROUPS}/{file.format(match[1])}" if is_usable else None
    return None


def read_oom_kills(counter: str | None) -> int | None:
    text = procfs.read_file(counter, _MAX_FILE_BYTES) if counter else None
    match = re.search(rb"^oom_kill (\d+)", text or b"", re.MULTILINE)
    return int(match[1]) if match else None


def read_recent_oom_kills(counter: str | None) -> int | None:
    """The count at most a second ago. Processes share their counters, and /proc/vmstat is slow to make."""
    return _read_once(counter, int(time.monotonic()))


@functools.lru_cache(maxsize=32)
def _read_once(counter: str | None, _second: int) -> int | None:
    return read_oom_kills(counter)
