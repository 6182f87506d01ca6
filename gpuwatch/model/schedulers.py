"""What schedulers and container runtimes say about this node, as they said it."""

from msgspec import Struct

from gpuwatch.model.maintenance import SchedulerDrain


class SlurmJob(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A job that runs on this node. Only its id is known until `scontrol` has answered."""

    id: str
    sluid: str | None = None  # what names its cgroup from Slurm 26.05
    name: str | None = None
    user: str | None = None
    account: str | None = None
    partition: str | None = None
    array_id: str | None = None
    gres: str | None = None  # its share of this node, such as gpu:h100:2(IDX:2-3); empty when it has none
    cpus: int | None = None  # on this node, as is `ram`
    ram: int | None = None  # bytes


class PodContainer(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    id: str | None = None
    # As the device plugin names them: GPU-uuid, MIG-uuid, GPU-uuid::3 or nvidia0. None when unknown.
    device_ids: tuple[str, ...] | None = None


class Workload(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The object that controls a pod, such as a Deployment."""

    kind: str
    name: str
    # The same for all pods that work together as one job, and None for independent replicas.
    run: str | None = None


class Pod(Struct, frozen=True, kw_only=True, omit_defaults=True):
    uid: str | None = None
    namespace: str | None = None
    name: str | None = None
    containers: tuple[PodContainer, ...] = ()
    running: bool | None = None  # the kubelet goes on listing the devices of pods that have finished
    # Its source cannot show GPUs that came through dynamic resource allocation (DRA), so it may have more than these.
    may_have_claims: bool = False
    # The rest are from the API server.
    workload: Workload | None = None
    owner: str | None = None
    has_claims: bool = False
    labels: dict[str, str] | None = None
    # Set where a scheduler shares out GPUs behind the kubelet's back. The pod that holds a GPU for the others, and
    # the pods that use it, have the same groups.
    gpu_groups: tuple[str, ...] = ()

    @property
    def device_ids(self) -> list[str]:
        """Those that are known, of all its containers."""
        return [name for container in self.containers for name in container.device_ids or ()]


class Container(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A Docker or Podman container."""

    id: str
    name: str | None = None
    device_ids: tuple[str, ...] | None = None  # the GPUs that it was started with, by index or UUID; None if unknown


class SchedulerFacts(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The latest answers of Slurm, the kubelet and the container runtimes."""

    slurm_jobs: tuple[SlurmJob, ...] = ()
    pods: tuple[Pod, ...] = ()
    containers: tuple[Container, ...] = ()
    # The sources (slurm, kubernetes) that are present but have not answered, so that their lists prove nothing.
    unknown: tuple[str, ...] = ()
    # The collector's own cgroup, if that is a container's or a job's. What runs in there with it is the whole node.
    own_cgroup: str | None = None
    # Whether Kubernetes has this node cordoned (spec.unschedulable). None when that is unknown.
    cordoned: bool | None = None
    slurm_drain: SchedulerDrain | None = None

    @property
    def drain(self) -> SchedulerDrain | None:
        return self.slurm_drain or (SchedulerDrain(scheduler="kubernetes", state="cordoned") if self.cordoned else None)
