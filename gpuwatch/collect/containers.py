"""Reads Docker's and Podman's container names from their state files. A runtime's socket would give root access."""

import pwd
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct, field

from gpuwatch.collect.state_files import read_state_file
from gpuwatch.config.placement import ContainerSettings
from gpuwatch.errors import reason_of
from gpuwatch.model.process import Process
from gpuwatch.model.schedulers import Container
from gpuwatch.ownership.cgroups import read_cgroup
from gpuwatch.ownership.log_once import warn_once

_ROOTLESS = re.compile(r"/user-([0-9]{1,10})\.slice/")
_VALID_NAME = re.compile(r"/?([a-zA-Z0-9][\w.-]{0,252})", re.ASCII)


class _DockerConfig(Struct, rename="pascal"):
    name: str = ""


class _DeviceRequest(Struct):
    ids: list[str] | None = field(default=None, name="DeviceIDs")
    count: int = field(default=0, name="Count")


class _HostConfig(Struct, rename="pascal"):
    device_requests: list[_DeviceRequest] | None = None


class _PodmanEntry(Struct):
    id: str
    names: list[str] | None = None


class ContainerSource:
    name = "containers"
    poll_seconds = 60.0  # polling only notices a rename, since a new container is looked up at once

    def __init__(self, settings: ContainerSettings) -> None:
        self._settings = settings

    def is_present(self) -> bool:
        return False  # there is nothing to look up until a process appears in a container

    def job_of(self, process: Process) -> str | None:
        cgroup = read_cgroup(process.cgroup)
        return cgroup.container_id if cgroup and cgroup.runtime != "kubernetes" else None

    def read(self, processes: Sequence[Process]) -> tuple[tuple[Container, ...], bool]:
        paths = {container_id: process.cgroup or "" for process in processes if (container_id := self.job_of(process))}
        found = (self._find(container_id, cgroup) for container_id, cgroup in sorted(paths.items()))
        return tuple(filter(None, found)), True

    def _find(self, container_id: str, cgroup: str) -> Container | None:
        for docker_dir, podman_dir in self._folders(cgroup):
            try:
                if found := _from_docker(container_id, docker_dir) or _from_podman(container_id, podman_dir):
                    return found
            except (OSError, ValueError) as error:
                warn_once(f"cannot read the containers in {docker_dir} or {podman_dir}: {reason_of(error)}")
        return None

    def _folders(self, cgroup: str) -> Iterator[tuple[Path, Path]]:
        if rootless := _ROOTLESS.search(cgroup):
            try:
                share = Path(pwd.getpwuid(int(rootless[1])).pw_dir, ".local/share")
                yield share / "docker", share / "containers/storage"
            except KeyError:
                pass
        yield Path(self._settings.docker_dir), Path(self._settings.podman_dir)


def _from_docker(container_id: str, data_root: Path) -> Container | None:
    folder = data_root / "containers" / container_id
    try:
        name = read_state_file(folder / "config.v2.json", _DockerConfig).name
        requests = read_state_file(folder / "hostconfig.json", _HostConfig).device_requests or []
    except FileNotFoundError:
        return None
    # `--gpus all` and `--gpus 2` give a count and no ids. CDI also names other makers' devices.
    requested = [device for request in requests for device in request.ids or ()]
    ids = [device for device in requested if "/" not in device or "nvidia.com/" in device]
    ids_are_complete = ids and not any(request.count for request in requests)
    return Container(id=container_id, name=_valid_name(name), device_ids=tuple(ids) if ids_are_complete else None)


def _from_podman(container_id: str, storage: Path) -> Container | None:
    # Each storage driver has a folder. Containers started with --rm are in volatile-containers.json.
    for path in sorted(storage.glob("*-containers/*containers.json")):
        for entry in read_state_file(path, list[_PodmanEntry]):
            if entry.id == container_id:
                return Container(id=container_id, name=_valid_name(entry.names[0]) if entry.names else None)
    return None


def _valid_name(name: str) -> str | None:
    match = _VALID_NAME.fullmatch(name)
    return match[1] if match else None
