"""A pod as the API server describes it, and the workload, owner and labels that follow from that."""

import re
from datetime import datetime

from msgspec import Struct, structs

from gpuwatch.config.placement import KubernetesSettings
from gpuwatch.model.schedulers import Pod, Workload
from gpuwatch.text import printable, shortened

# A controller that works through another object leaves its own name in a label of the pod. Reading those labels spares
# the agent the right to read every kind of controller. The outermost controller comes first.
_KIND_BY_NAME_LABEL = {
    "jobset.sigs.k8s.io/jobset-name": "JobSet",
    "leaderworkerset.sigs.k8s.io/name": "LeaderWorkerSet",
}
# These name each ReplicaSet after themselves, with a dash and the label's value.
_KIND_BY_HASH_LABEL = {"pod-template-hash": "Deployment", "rollouts-pod-template-hash": "Rollout"}
# A CronJob names each Job after itself and the time it was due, in minutes since 1970. A Job whose name ends in a date,
# such as train-20260301, would be decades old by that reading.
_CRON_JOB = re.compile(r"(.+)-([0-9]{8})")
_MAX_CRON_JOB_AGE_SECONDS = 30 * 86400
_GPU_GROUP_LABEL = "runai-gpu-group"  # KAI's and Run:ai's; a pod with several GPUs has runai-gpu-group/GROUP for each
_CDI_ANNOTATIONS = ("nvidia.cdi.k8s.io/", "cdi.k8s.io/")
_MAX_OWNER_CHARS = 128  # an annotation may be 256 kB long


class _OwnerReference(Struct, rename="camel"):
    api_version: str
    kind: str
    name: str
    controller: bool = False


class _Metadata(Struct, rename="camel"):
    uid: str
    namespace: str
    name: str
    creation_timestamp: datetime
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[_OwnerReference] = []


class _Claim(Struct):
    name: str


class _Spec(Struct, rename="camel"):
    """The rest of the spec, with any secrets in its variables, is dropped as it is decoded."""

    subdomain: str | None = None
    resource_claims: list[_Claim] = []


class ApiPod(Struct):
    metadata: _Metadata
    spec: _Spec

    @property
    def kubelet_uid(self) -> str:
        """A static pod's cgroup and logs go by the hash of its file, and not by the UID of its mirror pod."""
        mirrored = self.metadata.annotations.get("kubernetes.io/config.mirror", "")
        return mirrored if mirrored.isalnum() else self.metadata.uid  # any other pod's UID has dashes

    @property
    def gpu_groups(self) -> tuple[str, ...]:
        labels = self.metadata.labels
        return tuple(sorted({labels[key] for key in labels if key.partition("/")[0] == _GPU_GROUP_LABEL}))

    @property
    def has_cdi_devices(self) -> bool:
        """Whether it asks the container runtime for devices, which the kubelet then does not know of."""
        return any(key.startswith(_CDI_ANNOTATIONS) for key in self.metadata.annotations)


def described(pod: Pod, api_pod: ApiPod, settings: KubernetesSettings) -> Pod:
    """Adds what the API server knows to what the kubelet said."""
    labels, annotations = api_pod.metadata.labels, api_pod.metadata.annotations
    owners = (source.get(key, "").strip() for key in settings.owner_keys for source in (labels, annotations))
    return structs.replace(
        pod,
        workload=workload_of(api_pod),
        owner=printable(shortened(next(filter(None, owners), ""), _MAX_OWNER_CHARS)) or None,
        labels={key: labels[key] for key in settings.labels if key in labels} or None,
        gpu_groups=api_pod.gpu_groups,
        has_claims=bool(api_pod.spec.resource_claims),
    )


def workload_of(pod: ApiPod) -> Workload | None:
    """Returns None for a bare pod."""
    labels = pod.metadata.labels
    for label, kind in _KIND_BY_NAME_LABEL.items():
        if name := labels.get(label):
            # Each group of a LeaderWorkerSet is one replica of a model, and independent of the others.
            group = labels.get("leaderworkerset.sigs.k8s.io/group-index")
            return Workload(kind=kind, name=name, run=f"{name}-{group}" if group else name)
    owner = next((each for each in pod.metadata.owner_references if each.controller), None)
    if owner is None or owner.kind == "Node":
        return None
    if owner.kind == "ReplicaSet":
        for label, kind in _KIND_BY_HASH_LABEL.items():
            if label in labels and owner.name.endswith(f"-{labels[label]}"):
                return Workload(kind=kind, name=owner.name.removesuffix(f"-{labels[label]}"))
    if owner.kind == "Job" and owner.api_version.startswith("batch/"):
        return _job_workload(pod, owner.name)
    if owner.kind == "Job" and owner.api_version.startswith("batch.volcano.sh/"):
        return Workload(kind="VCJob", name=owner.name, run=owner.name)  # kubectl's name for it, since `job` is taken
    # PyTorchJob, TFJob, MPIJob and the like each describe one distributed job.
    is_one_job = owner.kind.endswith("Job") or owner.kind == "RayCluster"
    return Workload(kind=owner.kind, name=owner.name, run=owner.name if is_one_job else None)


def _job_workload(pod: ApiPod, job: str) -> Workload:
    labels = pod.metadata.labels
    if labels.get("training.kubeflow.org/operator-name") == "mpi-operator":  # its launcher runs as a Job
        name = labels.get("training.kubeflow.org/job-name", job)
        return Workload(kind="MPIJob", name=name, run=name)
    # A Job's pods are usually independent, as in a sweep. Ranks need an index, and a subdomain to find each other by.
    has_ranks = pod.spec.subdomain and "batch.kubernetes.io/job-completion-index" in pod.metadata.annotations
    run = job if has_ranks else None
    if scheduled := _CRON_JOB.fullmatch(job):
        age = pod.metadata.creation_timestamp.timestamp() - int(scheduled[2]) * 60
        if -60 <= age <= _MAX_CRON_JOB_AGE_SECONDS:
            return Workload(kind="CronJob", name=scheduled[1], run=run)
    return Workload(kind="Job", name=job, run=run)
