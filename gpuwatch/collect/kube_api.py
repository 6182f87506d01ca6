"""Asks the Kubernetes API server about this node: its pods, its cordon, and the GPUs that DRA offers on it.

This module imports urllib3, so import it only where `kubernetes.api_server` is set.
"""

import math
import os
import ssl
import time
from collections.abc import Set
from pathlib import Path
from typing import Generic, TypeVar
from urllib.parse import quote

import msgspec
import urllib3
from msgspec import Struct

from gpuwatch.collect.kube_objects import ApiPod
from gpuwatch.collect.pod_resources import DRA_DRIVER
from gpuwatch.config.daemon import join_address
from gpuwatch.config.limits import MAX_SECRET_BYTES, check_json_size, read_limited, size_in_words
from gpuwatch.config.placement import IN_CLUSTER, KubernetesSettings
from gpuwatch.connections import cause_of, open_pool
from gpuwatch.ownership.log_once import warn_once

Reply = TypeVar("Reply")

_TIMEOUT_SECONDS = 5
_MAX_REPLY_BYTES = 32 << 20  # a node runs at most a few hundred pods, of some 20 kB each
_MAX_REPLY_OBJECTS = 1_000_000  # a pod has several hundred, most of them in its managedFields
# Labels and cordons seldom change, and every node asks. A new pod is asked about at once, unless the last try failed.
_REFRESH_SECONDS = 30
_DRA_VERSIONS = ("v1", "v1beta2", "v1beta1")  # from Kubernetes 1.34, 1.33 and 1.32


class _ApiError(OSError):
    """The server answered, with an error."""


class _Items(Struct, Generic[Reply]):
    items: list[Reply] | None = None


class _NodeSpec(Struct):
    unschedulable: bool = False


class _Node(Struct):
    spec: _NodeSpec


class _Attribute(Struct):
    string: str | None = None


class _DraDevice(Struct):
    name: str = ""
    attributes: dict[str, _Attribute] = {}
    basic: "_DraDevice | None" = None  # v1beta1 keeps the attributes in here


class _DraPool(Struct):
    name: str
    generation: int = 0


class _SliceSpec(Struct):
    pool: _DraPool
    devices: list[_DraDevice] | None = None


class _Slice(Struct):
    spec: _SliceSpec


class ApiServer:
    """Keeps the latest answers. While the server is away, pods keep what was known of them."""

    def __init__(self, settings: KubernetesSettings, node: str) -> None:
        self._settings, self._node = settings, node
        self._pool: urllib3.PoolManager | None = None
        self._asked_at = -math.inf
        self._asked_about: Set[str] = set()
        self._failed = False
        self.pods: dict[str, ApiPod] = {}  # by the UID that the kubelet uses
        self.cordoned: bool | None = None
        self.dra_gpus: dict[tuple[str, str], str] = {}  # device ids, by pool and device name

    def refresh(self, running: Set[str]) -> None:
        """`running` are the UIDs of the pods that have processes on this node."""
        has_new_pod = not self._failed and not running <= self._asked_about
        if not has_new_pod and time.monotonic() - self._asked_at < _REFRESH_SECONDS:
            return
        self._asked_at, self._asked_about, self._failed = time.monotonic(), running, False
        selector = f"spec.nodeName={self._node}"
        if pods := self._ask("list pods", ["/api/v1/pods"], _Items[ApiPod], selector):
            # A pod that was deleted by force is gone from the server while its processes may still hold a GPU.
            lingering = {uid: pod for uid, pod in self.pods.items() if uid in running}
            self.pods = lingering | {pod.kubelet_uid: pod for pod in pods.items or ()}
        node = self._ask(f"get node {self._node}", [f"/api/v1/nodes/{quote(self._node, safe='')}"], _Node)
        self.cordoned = node.spec.unschedulable if node else None
        if any(pod.spec.resource_claims for pod in self.pods.values()):
            paths = [f"/apis/resource.k8s.io/{version}/resourceslices" for version in _DRA_VERSIONS]
            selector += f",spec.driver={DRA_DRIVER}"
            if slices := self._ask("list resourceslices", paths, _Items[_Slice], selector):
                self.dra_gpus = _dra_gpus([each.spec for each in slices.items or ()])

    def _ask(self, what: str, paths: list[str], reply: type[Reply], selector: str = "") -> Reply | None:
        """Returns the answer at the first path that exists. A failure is logged, and gives None."""
        if self._failed:
            return None
        try:
            for path in paths:
                if (body := self._get(path, selector)) is not None:
                    return msgspec.json.decode(body, type=reply)
            problem = "it was not found" + ("" if selector else "; set kubernetes.node to the node's name there")
        except _ApiError as error:
            problem = str(error)
        except (OSError, ValueError, RecursionError, msgspec.DecodeError, urllib3.exceptions.HTTPError) as error:
            self._failed, self._pool = True, None
            is_transport = isinstance(error, urllib3.exceptions.HTTPError)
            problem = cause_of(error, "kubernetes.credentials_dir") if is_transport else str(error)
        warn_once(f"cannot {what} at the Kubernetes API server: {problem}")
        return None

    def _get(self, path: str, selector: str) -> bytes | None:
        folder = Path(self._settings.credentials_dir)
        token = read_limited(folder / "token", MAX_SECRET_BYTES).decode().strip()  # it is replaced about once an hour
        if not token.isprintable():
            raise ValueError(f"{folder / 'token'} must hold one line")
        if self._pool is None:
            tls = ssl.create_default_context(cadata=(folder / "ca.crt").read_text() or " ")
            self._pool = open_pool(None, tls, _TIMEOUT_SECONDS)
        # With resourceVersion=0 the server answers from its cache, where pods are indexed by node, and spares etcd.
        query = {"resourceVersion": "0"} | ({"fieldSelector": selector} if selector else {})
        headers = {"Authorization": f"Bearer {token}", "Accept": "application/json"}
        response = self._pool.request("GET", self._url() + path, fields=query, headers=headers, preload_content=False)
        body = response.read(_MAX_REPLY_BYTES + 1)
        if len(body) > _MAX_REPLY_BYTES:
            response.close()
            raise ValueError(f"its answer is too large: over {size_in_words(_MAX_REPLY_BYTES)}")
        response.release_conn()
        check_json_size(body, _MAX_REPLY_OBJECTS)
        if response.status in (200, 404):
            return body if response.status == 200 else None
        reasons = {401: "it does not accept the token", 403: "the agent's role does not allow that"}
        raise _ApiError(reasons.get(response.status, f"it answered {response.status}"))

    def _url(self) -> str:
        if self._settings.api_server != IN_CLUSTER:
            return str(self._settings.api_server).rstrip("/")
        if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
            raise ValueError(f"kubernetes.api_server is {IN_CLUSTER}, but the agent is not in a pod")
        return f"https://{join_address(host, os.environ.get('KUBERNETES_SERVICE_PORT', 443))}"


def _dra_gpus(slices: list[_SliceSpec]) -> dict[tuple[str, str], str]:
    """A name such as gpu-0 has meant the index in some releases of the driver and the minor number in others."""
    found = {}
    for spec in sorted(slices, key=lambda spec: spec.pool.generation):
        for device in spec.devices or ():
            attributes = {name: value.string for name, value in (device.basic or device).attributes.items()}
            if uuid := attributes.get("uuid"):
                found[spec.pool.name, device.name] = uuid
            elif parent := attributes.get("parentUUID"):
                # A MIG instance that is made on demand has no UUID here, so it counts as a share of its GPU.
                found[spec.pool.name, device.name] = f"{parent}::0"
    return found
