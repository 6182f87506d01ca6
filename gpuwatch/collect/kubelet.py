"""Finds this node's pods and their GPUs: from the kubelet's API if it can, else from the files that it keeps.

The API server, where it is set, adds each pod's workload, owner and labels.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field, structs

from gpuwatch.collect import procfs
from gpuwatch.collect.kube_objects import ApiPod, described
from gpuwatch.collect.pod_resources import gpu_ids, list_pods
from gpuwatch.collect.process_scan import ProcessScan
from gpuwatch.collect.state_files import read_state_file
from gpuwatch.config.placement import KubernetesSettings
from gpuwatch.errors import reason_of
from gpuwatch.model.process import Process
from gpuwatch.model.schedulers import Pod, PodContainer
from gpuwatch.ownership.cgroups import read_cgroup
from gpuwatch.ownership.log_once import warn_once

_POD_FOLDER = re.compile(r"([^_]+)_([^_]+)_([0-9a-f-]+)")  # namespace, name, UID
_CONTAINER_LOG = re.compile(r"([^_]+)_([^_]+)_(.+)-([0-9a-f]{64})\.log")  # pod, namespace, container, id

Devices = dict[str, tuple[str, ...] | None]  # by container name
PodName = tuple[str | None, str | None]  # namespace and name
_UNNAMED: PodName = None, None


class _PodDevices(NamedTuple):
    """What the kubelet gave one pod."""

    uid: str | None
    name: PodName
    devices: Devices
    may_have_claims: bool = True  # its source may be unable to show DRA claims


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

    def __init__(self, settings: KubernetesSettings, node: str) -> None:
        self._settings = settings
        self._socket = Path(settings.kubelet_dir, "pod-resources/kubelet.sock").absolute()
        self._checkpoint = Path(settings.kubelet_dir, "device-plugins/kubelet_internal_checkpoint")
        self._logs = Path(settings.log_dir)
        self._process_scan = ProcessScan(_pod_uid)
        self._api_server = None
        if settings.api_server:
            from gpuwatch.collect.kube_api import ApiServer

            self._api_server = ApiServer(settings, settings.node or node)

    @property
    def cordoned(self) -> bool | None:
        return self._api_server.cordoned if self._api_server else None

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
        cgroups = [cgroup for process in processes if (cgroup := read_cgroup(process.cgroup))]
        on_gpu = {cgroup.pod_uid for cgroup in cgroups if cgroup.pod_uid}
        if self._api_server:
            self._api_server.refresh(running | on_gpu)
        api_pods = self._api_server.pods if self._api_server else {}
        names: dict[str, PodName] = {
            match[3]: (match[1], match[2]) for match in _matching_names(self._logs / "pods", _POD_FOLDER)
        }
        names |= {uid: (pod.metadata.namespace, pod.metadata.name) for uid, pod in api_pods.items()}
        listed, checkpoint = self._list_pods(), self._read_checkpoint()
        if listed is None:
            grants = [
                _PodDevices(uid, names.get(uid, _UNNAMED), devices) for uid, devices in (checkpoint or {}).items()
            ]
        else:
            grants = _from_list(listed, checkpoint, names, running)
        # Where the kubelet manages no GPUs, a pod to which it gave none may still have some by other means.
        manages_gpus = checkpoint is not None or any(any(grant.devices.values()) for grant in grants)
        # The checkpoint lists only pods with devices, so a pod that it omits has none. The API lists every pod, so a
        # pod that it omits has only just started, and its devices are unknown.
        unlisted_devices = () if listed is None and manages_gpus else None
        sharing = {uid for uid, pod in api_pods.items() if pod.gpu_groups and uid in running}
        for uid in (on_gpu | sharing) - {grant.uid for grant in grants}:
            # "" stands for all its containers.
            grants.append(_PodDevices(uid, names.get(uid, _UNNAMED), {"": unlisted_devices}))
        ids = self._container_ids({container_id for cgroup in cgroups for container_id in cgroup.container_ids})
        pods = []
        for grant in grants:
            if any(grant.devices.values()) or grant.uid in on_gpu | sharing or grant.name in ids:
                api_pod = api_pods.get(grant.uid or "")
                known = manages_gpus and not (api_pod and _has_other_devices(api_pod, grant))
                pod = _pod(grant, known, ids.get(grant.name, {}), running, has_checkpoint=checkpoint is not None)
                # Without the API server, only the checkpoint is known to hide claims.
                pod = structs.replace(pod, may_have_claims=listed is None and api_pod is None)
                pods.append(described(pod, api_pod, self._settings) if api_pod else pod)
        pods.sort(key=lambda pod: (pod.namespace or "", pod.name or "", pod.uid or ""))
        return tuple(pods), listed is not None or checkpoint is not None

    def _list_pods(self) -> list[Pod] | None:
        dra_gpus = self._api_server.dra_gpus if self._api_server else {}
        try:
            return list_pods(self._socket, dra_gpus) if _exists(self._socket) else None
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
            warn_once(f"cannot read the kubelet's checkpoint {self._checkpoint}: {reason_of(error)}")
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


def _from_list(
    listed: list[Pod], checkpoint: dict[str, Devices] | None, names: dict[str, PodName], running: set[str]
) -> list[_PodDevices]:
    # A recreated pod keeps its name, and the old pod's logs stay for a while, so the running UID takes precedence.
    uids = {names[uid]: uid for uid in sorted(names, key=running.__contains__)}
    grants = []
    for pod in listed:
        uid = uids.get((pod.namespace, pod.name))
        # The list leaves out init containers, whose devices the checkpoint has.
        devices = (checkpoint or {}).get(uid or "", {}) | {each.name: each.device_ids for each in pod.containers}
        grants.append(_PodDevices(uid, (pod.namespace, pod.name), devices, pod.may_have_claims))
    return grants


def _has_other_devices(api_pod: ApiPod, grant: _PodDevices) -> bool:
    """Whether the pod asked for devices in a way that the kubelet's answer does not show."""
    return api_pod.has_cdi_devices or (bool(api_pod.spec.resource_claims) and grant.may_have_claims)


def _pod(grant: _PodDevices, known: bool, ids: dict[str, str], running: set[str], has_checkpoint: bool) -> Pod:
    devices = grant.devices if known else dict.fromkeys(grant.devices)
    # A container that the list leaves out is an init container, and without the checkpoint its devices are unknown.
    unlisted = () if has_checkpoint and None not in devices.values() else None
    return Pod(
        uid=grant.uid,
        namespace=grant.name[0],
        name=grant.name[1],
        containers=tuple(
            PodContainer(name=name, id=ids.get(name), device_ids=devices.get(name, unlisted)) for name in devices | ids
        ),
        running=grant.uid in running if grant.uid else None,
    )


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
        warn_once(f"cannot list {folder}, so pods go without names: {reason_of(error)}")
        return []
