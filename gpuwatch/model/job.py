"""Whose a process is, and which GPUs it was given."""

from msgspec import Struct


class Job(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Processes that belong together. A process with no scheduler or launcher is a job of its own."""

    kind: str  # slurm, kubernetes, docker, podman, a launcher such as torchrun, or process
    id: str  # unique in the cluster and stable while the job lives, such as 382110 or research/trainer-0
    name: str | None = None
    account: str | None = None
    array_id: str | None = None  # Slurm's other name for an array task, such as 3_7
    namespace: str | None = None
    pod: str | None = None
    container: str | None = None
    program: str | None = None  # what a Docker or Podman container runs, where `name` is the container's
    # Shared by the parts of one run on several nodes, where their ids differ.
    group: str | None = None
    workload: str | None = None  # the name of the object that controls the pod, such as its Deployment
    workload_kind: str | None = None  # as Kubernetes writes it: Deployment, Job, PyTorchJob and so on
    labels: dict[str, str] | None = None  # those of the pod's labels that `kubernetes.labels` chooses
    partition: str | None = None  # Slurm's

    def __hash__(self) -> int:
        """The generated hash would fail on `labels`."""
        return hash((self.kind, self.id))

    @property
    def names(self) -> list[str]:
        """Everything by which people know the job. `3` stands for every task of the Slurm array `3_7`."""
        array = self.array_id and self.array_id.partition("_")[0]
        # A job chooses its own name, so one that is a number must not pass for the id of another job.
        chosen = [name for name in (self.name, self.program) if name and not name.replace("_", "").isdigit()]
        names = self.id, self.array_id, array, self.group, self.pod, *chosen
        return [name for name in (*names, self.workload, self.workload_id) if name]

    @property
    def workload_id(self) -> str | None:
        """Such as research/llama, since two namespaces may each have a workload of one name."""
        return self.workload and f"{self.namespace}/{self.workload}"

    @property
    def run(self) -> str:
        """What the parts of one distributed job have in common on every node."""
        return self.group or self.id

    @property
    def payer(self) -> str | None:
        """What reports and searches call its account: Slurm's, or else the Kubernetes namespace."""
        return self.account or self.namespace

    @property
    def search_words(self) -> list[str]:
        """Wider than `names`: many jobs have a container called `main`, so that must not pick one for a silence."""
        names = self.names
        numeric = [name for name in (self.name, self.program) if name not in names]
        return [*names, *filter(None, [*numeric, self.payer, self.container])]


class Grant(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    source: str  # policy, slurm, kubernetes, container, lease, environment or hint
    gpu_uuids: tuple[str, ...]
    evidence: str  # such as "Slurm gave job 382110 GPUs 2 and 3"


class Owner(Struct, frozen=True, kw_only=True, omit_defaults=True):
    user: str | None
    job: Job
    # The processes that one launcher or parent started. One Slurm job or container may hold several such trees.
    tree: Job
    grant: Grant | None = None  # the strongest evidence; None when nothing says which GPUs it was given
    ignored: bool = False  # the site's policy, or its being a system process, exempts it from blame
    system: bool = False  # such as Xorg: it does not make a GPU taken, as one that policy ignores still does
    local_rank: int | None = None
    visible_gpus: tuple[str, ...] = ()  # UUIDs, in the order of its cuda:0, cuda:1 and so on; empty if unknown
    flagged_gpus: tuple[str, ...] = ()  # the UUIDs of those that its command line asks for


class Reservation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """GPUs that a scheduler or a lease holds for a job, whether or not anything runs on them."""

    job: Job
    user: str | None
    gpu_uuids: tuple[str, ...]
    shared: bool = False  # it holds only a part of each: a shard, a time slice or a MIG instance
    mig_uuids: tuple[str, ...] = ()  # the instances that it holds, where its source names them
