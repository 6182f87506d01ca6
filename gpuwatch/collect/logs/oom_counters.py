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
    paths = procfs.read_cgroup_paths(pid)
    path = paths.get("memory") or paths.get("", "")
    # A path outside the agent's cgroup namespace starts with `/..`, and is not mounted here.
    if not read_cgroup(path) or ".." in path.split("/"):
        return None
    return f"{CGROUPS}/memory{path}/memory.oom_control" if "memory" in paths else f"{CGROUPS}/{path}/memory.events"


def read_oom_kills(counter: str | None) -> int | None:
    text = procfs.read_text(counter, _MAX_FILE_BYTES) if counter else ""
    match = re.search(r"^oom_kill (\d+)", text, re.MULTILINE)
    return int(match[1]) if match else None


def read_recent_oom_kills(counter: str | None) -> int | None:
    """The count at most a second ago. Processes share their counters, and /proc/vmstat is slow to make."""
    return _read_once(counter, int(time.monotonic()))


@functools.lru_cache(maxsize=32)
def _read_once(counter: str | None, _second: int) -> int | None:
    return read_oom_kills(counter)
