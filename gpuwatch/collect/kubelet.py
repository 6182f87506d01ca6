"""Finds this node's pods and their GPUs: from the kubelet's API if it can, else from the files that it keeps."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct, field

from gpuwatch.collect import procfs
from gpuwatch.collect.pod_resources import gpu_ids, list_pods
from gpuwatch.collect.process_scan import ProcessScan
from gpuwatch.collect.state_files import read_state_file, reason
from gpuwatch.config.placement import KubernetesSettings
from gpuwatch.model.process import Process
from gpuwatch.model.schedulers import Pod, PodContainer
from gpuwatch.ownership.cgroups import read_cgroup
from gpuwatch.ownership.log_once import warn_once

_POD_FOLDER = re.compile(r"([^_]+)_([^_]+)_([0-9a-f-]+)")  # namespace, name, UID
_CONTAINER_LOG = re.compile(r"([^_]+)_([^_]+)_(.+)-([0-9a-f]{64})\.log")  # pod, namespace, container, id

Devices = dict[str, tuple[str, ...] | None]  # by container name
PodName = tuple[str | None, str | None]  # namespace and name
_UNNAMED: PodName = None, None


class _DeviceEntry(Struct):
    pod_uid: str = field(name="PodUID")
    container: str = field(name="ContainerName")
    resource: str = field(name="ResourceName")
    # The ids are grouped by NUMA node from Kubernetes 1.20, and are a plain list before that.
    ids: dict[str, list[str]] | list[str] | None = field(default=None, name="DeviceIDs")


class _Data(Struct, rename="pascal"):
    pod_device_entries: list[_DeviceEntry] | None = None
    registered_devices: dict[str, list[str] | None] | None = None


class _KubeletCheckpoint(Struct, rename="pascal"):
    data: _Data


class KubeletSource:
    name = "kubernetes"
    poll_seconds = 20.0

    def __init__(self, settings: KubernetesSettings) -> None:
        self._socket = Path(settings.kubelet_dir, "pod-resources/kubelet.sock").absolute()
        self._checkpoint = Path(settings.kubelet_dir, "device-plugins/kubelet_internal_checkpoint")
        self._logs = Path(settings.log_dir)
        self._process_scan = ProcessScan(_pod_uid)

    def is_present(self) -> bool:
        return any(map(_exists, (self._socket, self._checkpoint, self._logs / "pods")))

    def job_of(self, process: Process) -> str | None:
        cgroup = read_cgroup(process.cgroup)
        return (cgroup.container_id or cgroup.pod_uid) if cgroup and cgroup.runtime == "kubernetes" else None

    def read(self, processes: Sequence[Process]) -> tuple[tuple[Pod, ...], bool]:
        """The pods that have GPUs or are on one, and whether their devices are known."""
        if not self.is_present():
            return (), True
        running = self._process_scan.scan()
        names = {match[3]: (match[1], match[2]) for match in _matching_names(self._logs / "pods", _POD_FOLDER)}
        # A recreated pod keeps its name, and the old pod's logs stay for a while, so the running UID takes precedence.
        uids: dict[PodName, str] = {names[uid]: uid for uid in sorted(names, key=running.__contains__)}
        from_api = self._ask_api()
        checkpoint = self._read_checkpoint()
        devices: dict[tuple[str | None, PodName], Devices] = {}  # by UID and name
        for pod in from_api or ():
            name = pod.namespace, pod.name
            devices[uids.get(name), name] = {container.name: container.device_ids for container in pod.containers}
        # Where the kubelet manages no GPUs, a pod to which it gave none may still have some by other means.
        manages_gpus = checkpoint is not None or any(any(pod.values()) for pod in devices.values())
        if from_api is None:
            devices = {(uid, names.get(uid, _UNNAMED)): given for uid, given in (checkpoint or {}).items()}
        cgroups = [cgroup for process in processes if (cgroup := read_cgroup(process.cgroup))]
        on_gpu = {cgroup.pod_uid for cgroup in cgroups if cgroup.pod_uid}
        # The checkpoint lists only pods with devices, so a pod that it omits has none. The API lists every pod, so a
        # pod that it omits has only just started, and its devices are unknown.
        unlisted_devices = () if from_api is None and manages_gpus else None
        for uid in on_gpu - {uid for uid, _ in devices}:
            devices[uid, names.get(uid, _UNNAMED)] = {"": unlisted_devices}  # "" stands for all its containers
        ids = self._container_ids({container_id for cgroup in cgroups for container_id in cgroup.container_ids})
        pods = [
            _pod(uid, name, given if manages_gpus else dict.fromkeys(given), ids[name], running)
            for (uid, name), given in devices.items()
            if any(given.values()) or uid in on_gpu or name in ids
        ]
        pods.sort(key=lambda pod: (pod.namespace or "", pod.name or "", pod.uid or ""))
        return tuple(pods), from_api is not None or checkpoint is not None

    def _ask_api(self) -> list[Pod] | None:
        try:
            return list_pods(self._socket) if _exists(self._socket) else None
        except (OSError, ValueError) as error:
            warn_once(f"the kubelet's pod-resources API failed ({error}), so its checkpoint file is used")
            return None

    def _read_checkpoint(self) -> dict[str, Devices] | None:
        """Returns the devices by pod UID, or None if the file is unreadable or no device plugin offers GPUs."""
        try:
            data = read_state_file(self._checkpoint, _KubeletCheckpoint).data
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            warn_once(f"cannot read the kubelet's checkpoint {self._checkpoint}: {reason(error)}")
            return None
        pods: dict[str, Devices] = defaultdict(dict)
        for entry in data.pod_device_entries or ():
            ids = [name for part in entry.ids.values() for name in part] if isinstance(entry.ids, dict) else entry.ids
            if gpus := gpu_ids(entry.resource, ids or ()):
                earlier = pods[entry.pod_uid].get(entry.container) or ()
                pods[entry.pod_uid][entry.container] = (*earlier, *gpus)
        offered = any(gpu_ids(resource, ids or ()) for resource, ids in (data.registered_devices or {}).items())
        return pods if pods or offered else None

    def _container_ids(self, wanted: set[str]) -> dict[PodName, dict[str, str]]:
        ids: dict[PodName, dict[str, str]] = defaultdict(dict)
        for match in _matching_names(self._logs / "containers", _CONTAINER_LOG) if wanted else ():
            if match[4] in wanted:
                ids[match[2], match[1]][match[3]] = match[4]
        return ids


def _pod(uid: str | None, name: PodName, devices: Devices, ids: dict[str, str], running: set[str]) -> Pod:
    default_devices = None if None in devices.values() else ()
    containers = tuple(
        PodContainer(name=container, id=ids.get(container), device_ids=devices.get(container, default_devices))
        for container in devices | ids
    )
    return Pod(uid=uid, namespace=name[0], name=name[1], containers=containers, running=uid in running if uid else None)


def _pod_uid(pid: int) -> str | None:
    cgroup = read_cgroup(procfs.read_cgroup_path(pid))
    return cgroup.pod_uid if cgroup else None


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except PermissionError:
        return False


def _matching_names(folder: Path, pattern: re.Pattern[str]) -> list[re.Match[str]]:
    try:
        return [match for entry in folder.iterdir() if (match := pattern.fullmatch(entry.name))]
    except FileNotFoundError:
        return []
    except OSError as error:
        warn_once(f"cannot list {folder}, so pods go without names: {reason(error)}")
        return []
