"""Reads the counters and limits of a job's or container's cgroup, under cgroup v1, v2 or both at once."""

import re
from pathlib import Path
from typing import NamedTuple

from gpuwatch.collect import procfs
from gpuwatch.ownership.cgroups import read_cgroup

_CONTROLLERS = ("", "cpu", "cpuacct", "memory")
_MAX_FILE_BYTES = 1 << 14
_MIN_UNLIMITED_BYTES = 1 << 60  # cgroup v1 writes "no limit" as nearly 2**63
_MAX_HIDDEN_LEVELS = 3  # as in kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-burstable.slice


class CgroupCounters(NamedTuple):
    cpu_seconds: float | None = None
    cpu_stall_seconds: float | None = None
    io_stall_seconds: float | None = None
    cpu_quota: float | None = None  # in cores
    ram_used: int | None = None
    ram_limit: int | None = None


def job_key(path: str | None) -> str | None:
    """The same for every cgroup of one Slurm job, or else of one container. A login session's cgroup has none."""
    cgroup = read_cgroup(path)
    return (cgroup.slurm_job or cgroup.sluid or cgroup.container_id) if cgroup else None


class CgroupFiles:
    """Under v1 a job has a cgroup only for some controllers. The others count unrelated programs, and are not read."""

    def __init__(self, root: Path, pid: int, key: str) -> None:
        self._folders: dict[str, Path] = {}  # by controller, where v2 is the empty name
        unified = root if (root / "cgroup.controllers").exists() else root / "unified"
        for name, path in procfs.read_cgroup_paths(pid).items():
            if name in _CONTROLLERS and (folder := _job_folder(root / name if name else unified, path, key)):
                self._folders[name] = folder

    def read(self) -> CgroupCounters:
        cpu_seconds = _number(self._text("", "cpu.stat"), "usage_usec ", 1e-6)
        if cpu_seconds is None:
            cpu_seconds = _number(self._text("cpuacct", "cpuacct.usage"), "", 1e-9)
        quota = self._text("", "cpu.max") or self._text("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        limited = re.fullmatch(r"(\d+)\s+([1-9]\d*)\s*", quota)
        # The page cache is left out: a job that reads a large data set fills its limit with that, and does no harm.
        if memory := self._text("memory", "memory.stat"):
            used, shared = _number(memory, "total_rss "), _number(memory, "total_shmem ")
            limit = _number(memory, "hierarchical_memory_limit ")
        else:
            memory = self._text("", "memory.stat")
            used, shared = _number(memory, "anon "), _number(memory, "shmem ")
            limit = _number(self._text("", "memory.max"), "")
        return CgroupCounters(
            cpu_seconds=cpu_seconds,
            cpu_stall_seconds=_number(self._text("", "cpu.pressure"), "some .*total=", 1e-6),
            io_stall_seconds=_number(self._text("", "io.pressure"), "some .*total=", 1e-6),
            cpu_quota=int(limited[1]) / int(limited[2]) if limited else None,
            ram_used=None if used is None else int(used + (shared or 0)),
            ram_limit=int(limit) if limit and limit < _MIN_UNLIMITED_BYTES else None,
        )

    def _text(self, controller: str, *names: str) -> str:
        if (folder := self._folders.get(controller)) is None:
            return ""
        return "".join(procfs.read_text(folder / name, _MAX_FILE_BYTES) for name in names)


def _number(text: str, prefix: str, factor: float = 1) -> float | None:
    match = re.search(rf"^{prefix}(\d+)$", text, re.MULTILINE)
    return int(match[1]) * factor if match else None


def _job_folder(mount: Path, path: str, key: str) -> Path | None:
    """The highest cgroup on the path that is the job's own. It counts all the job's steps, and holds its limits."""
    parts = [part for part in path.split("/") if part not in ("", "..")]
    prefixes = ("/".join(parts[:length]) for length in range(1, len(parts) + 1))
    own = next((prefix for prefix in prefixes if job_key(f"/{prefix}") == key), None) if job_key(path) == key else None
    if own is None:
        return None
    # From inside a cgroup namespace a path starts with `/..`, and leaves out the levels that it shares with the agent.
    hidden_levels = range(_MAX_HIDDEN_LEVELS + 1 if path.startswith("/..") else 1)
    parents = (parent for levels in hidden_levels for parent in (mount.glob("*/" * levels) if levels else [mount]))
    return next((parent / own for parent in parents if (parent / own).is_dir()), None)
