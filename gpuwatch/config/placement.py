"""Settings for who may use which GPU."""

from typing import Annotated, Literal

from gpuwatch.config.daemon import check_url
from gpuwatch.config.values import AgentSection, Duration, Section, Size, about

GpuNames = tuple[int | str, ...]  # NVML indices or UUIDs
IN_CLUSTER = "in-cluster"  # the API server that a pod's own variables name


class Reserved(Section, frozen=True, kw_only=True):
    """GPUs that only some people may use."""

    gpus: Annotated[GpuNames, about("The GPUs, by nvidia-smi's index or by UUID.")] = ()
    users: Annotated[tuple[str, ...], about("The users who may use them.")] = ()
    groups: Annotated[tuple[str, ...], about("The groups whose members may use them.")] = ()
    nodes: Annotated[tuple[str, ...], about("Limits this to some nodes, such as gpu-* or gpu[01-04].")] = ()

    def __post_init__(self) -> None:
        if not self.gpus:
            raise ValueError("gpus must name at least one GPU")
        if not self.users and not self.groups:
            raise ValueError("users or groups must name who may use these GPUs")


class PolicySettings(AgentSection, frozen=True, kw_only=True):
    """The site's own rules."""

    reserved: Annotated[tuple[Reserved, ...], about("GPUs that only some users or groups may use.")] = ()
    require_scheduler: Annotated[bool, about("GPU work must come through Slurm or Kubernetes.")] = False
    ignore_programs: Annotated[
        tuple[str, ...], about("Programs that are never blamed, as patterns for the name or the command line.")
    ] = ()
    ignore_users: Annotated[tuple[str, ...], about("Users whose processes are never blamed.")] = ()
    ignore_namespaces: Annotated[tuple[str, ...], about("Kubernetes namespaces whose pods are never blamed.")] = ()


class SlurmSettings(AgentSection, frozen=True, kw_only=True):
    """How Slurm is asked."""

    scontrol: Annotated[str, about("The scontrol program. Without it, jobs are known from /proc alone.")] = "scontrol"
    node: Annotated[str | None, about("This node's name in Slurm, if that is not its host name.")] = None
    gpu_order: Annotated[
        Literal["auto", "nvml", "minor"],
        about("How Slurm numbers GPUs: as nvidia-smi does (nvml), as /dev/nvidiaN (minor), or either (auto)."),
    ] = "auto"
    unlisted_gpus: Annotated[GpuNames, about("The GPUs that gres.conf leaves out, by index or UUID.")] = ()


class KubernetesSettings(AgentSection, frozen=True, kw_only=True):
    """Where pods, their GPUs and their owners are read."""

    kubelet_dir: Annotated[str, about("The folder that holds pod-resources/ and device-plugins/.")] = "/var/lib/kubelet"
    log_dir: Annotated[str, about("The folder that holds the pods/ and containers/ log folders.")] = "/var/log"
    api_server: Annotated[
        str | None, about("The API server's https:// URL, or in-cluster. Without it, pods have no workload or labels.")
    ] = None
    credentials_dir: Annotated[str, about("The folder with the API server's ca.crt and a token.")] = (
        "/var/run/secrets/kubernetes.io/serviceaccount"
    )
    node: Annotated[str | None, about("This node's name in Kubernetes, if that is not agent.node.")] = None
    owner_keys: Annotated[
        tuple[str, ...], about("Labels or annotations that name a pod's owner. With none of them, its namespace does.")
    ] = ()
    labels: Annotated[tuple[str, ...], about("The pod labels that jobs carry into the API, routes and metrics.")] = ()

    def __post_init__(self) -> None:
        if self.api_server not in (None, IN_CLUSTER):
            if not str(self.api_server).startswith("https://"):
                raise ValueError(f"api_server must be {IN_CLUSTER}, or a URL that starts with https://")
            check_url("api_server", self.api_server)


class ContainerSettings(AgentSection, frozen=True, kw_only=True):
    """Where the container runtimes' files are."""

    docker_dir: Annotated[str, about("Docker's data root.")] = "/var/lib/docker"
    podman_dir: Annotated[str, about("Podman's storage for root's containers.")] = "/var/lib/containers/storage"


class PlacementSettings(AgentSection, frozen=True, kw_only=True):
    """When misplaced and idle processes are reported."""

    # 18 s is just under two samples at a 10 s interval, so an alert still comes within 30 s at that interval.
    misplaced_after: Annotated[Duration, about("How long a context must be out of place.")] = Duration(18)
    clear_after: Annotated[Duration, about("How long a problem must be gone before it resolves.")] = Duration(30)
    idle_after: Annotated[Duration, about("How long a process may hold memory and do no work.")] = Duration(1800)
    idle_min_memory: Annotated[Size, about("An idle job that holds less on a GPU is only info.")] = Size(1 << 30)
    idle_allocation_after: Annotated[Duration, about("How long a job may leave a granted GPU empty.")] = Duration(1800)
    orphan_after: Annotated[Duration, about("How long memory may be in use with no process.")] = Duration(120)

    def __post_init__(self) -> None:
        for key in ("misplaced_after", "idle_after", "idle_allocation_after", "orphan_after"):
            if getattr(self, key) < 1:
                raise ValueError(f"{key} must be at least 1s")
