"""Reads the job, pod or container that a cgroup path names."""

import re
from functools import lru_cache

from msgspec import Struct

from gpuwatch.ownership.log_once import warn_once

# Paths are relative to the reader's cgroup namespace, so no pattern may rely on how a path starts.
_SLURM_JOB = re.compile(r"/job_([0-9]{1,12})(?=/|$)")
_SLURM_SLUID = re.compile(r"/(s[0-9A-HJKMNP-TV-Z]{13})(?=/|$)")
_SLURM_MARK = re.compile(r"slurm|/step_|/uid_[0-9]")
# systemd lets a user make cgroups of any name below this one, and Slurm makes none there.
_USER_SERVICE = re.compile(r"/user@[0-9]+\.service/")
_POD = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?![0-9a-f])")
_CONTAINER = re.compile(r"(?<![0-9a-zA-Z])([0-9a-f]{64})(?![0-9a-zA-Z])")
_RUNTIME = re.compile(r"docker|libpod|crio|cri-containerd|kubepods")
_LOOKS_LIKE_JOB_OR_CONTAINER = re.compile(
    r"/job_[^/]*/step_|/docker-[^/]*\.scope|/libpod-(?!conmon)[^/]*\.scope|-pod[^/]*\.slice"
)


class Cgroup(Struct, frozen=True, kw_only=True):
    slurm_job: str | None = None
    sluid: str | None = None
    pod_uid: str | None = None
    container_ids: tuple[str, ...] = ()  # outermost first
    runtime: str | None = None  # of the innermost: kubernetes, docker, podman or container

    @property
    def container_id(self) -> str | None:
        return self.container_ids[-1] if self.container_ids else None


@lru_cache(maxsize=2048)
def read_cgroup(path: str | None) -> Cgroup | None:
    """Returns None for a path that names no job, pod or container."""
    if not path:
        return None
    made_by_root = _USER_SERVICE.split(path)[0]
    in_slurm = _SLURM_MARK.search(made_by_root)
    job, sluid = (pattern.search(made_by_root) if in_slurm else None for pattern in (_SLURM_JOB, _SLURM_SLUID))
    pod = _POD.search(path)
    # Podman's monitor has the container's id in its path, but runs outside the container.
    ids = () if "libpod-conmon-" in path else tuple(dict.fromkeys(_CONTAINER.findall(path)))
    if not (job or sluid or pod or ids):
        if _LOOKS_LIKE_JOB_OR_CONTAINER.search(path):
            warn_once(f"cannot tell which job or container the cgroup {path} belongs to")
        return None
    container_runtime = _runtime(path) if ids else None
    return Cgroup(
        slurm_job=job[1] if job else None,
        sluid=sluid[1] if sluid else None,
        pod_uid=pod[1].replace("_", "-") if pod else None,
        container_ids=ids,
        runtime="kubernetes" if pod else container_runtime,
    )


def _runtime(path: str) -> str:
    names = _RUNTIME.findall(path)
    if not names:
        return "container"
    return {"docker": "docker", "libpod": "podman"}.get(names[-1], "kubernetes")
