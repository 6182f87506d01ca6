"""A simulated job: what it does on its GPUs, and what /proc and its scheduler say about it."""

import hashlib
import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpuwatch.model.process import Process
from gpuwatch.model.schedulers import Pod, PodContainer, SlurmJob, Workload

JobScheduler = Literal["slurm", "kubernetes", "none"]
Curve = Callable[[float], float]  # a function of the seconds since the run started

_TEAMS = ("language", "vision", "speech", "robotics")


def constant(value: float) -> Curve:
    return lambda age: value


def fluctuating(level: float, spread: float, phase: float) -> Curve:
    """A sum of sines with unrelated periods.

    It looks like a real reading, and does not depend on when it is sampled.
    """

    def curve(age: float) -> float:
        drift = math.sin(age / 410 + phase) + 0.6 * math.sin(age / 67 + 2 * phase) + 0.5 * math.sin(age / 3.1 + phase)
        return min(100, max(0, level + spread * drift / 2))

    return curve


class Use(NamedTuple):
    """One process's context on one GPU."""

    gpu: int
    memory: Curve
    utilization: Curve = constant(0)
    efficiency: Curve = constant(0.85)  # SM activity as a share of utilization


@dataclass(frozen=True)
class SimulatedRun:
    user: int
    name: str
    command: str
    gpus: tuple[int, ...]  # those that it was given
    workers: tuple[tuple[Use, ...], ...]  # several are ranks under torchrun
    start: float
    number: int  # its job id and pids are derived from this
    confined: bool = True  # CUDA_VISIBLE_DEVICES is set
    asleep_after: float = math.inf  # the age from which it uses no CPU

    @property
    def user_name(self) -> str:
        return f"user{self.user}"

    @property
    def team(self) -> str:
        return _TEAMS[self.user % len(_TEAMS)]


class RunMetadata(NamedTuple):
    """What /proc and the scheduler say about a run. None of it changes while the run lasts."""

    launcher: Process
    workers: tuple[Process, ...]
    slurm_job: SlurmJob | None
    pod: Pod | None


def metadata_of(run: SimulatedRun, scheduler: JobScheduler, uuids: list[str], first_pid: int) -> RunMetadata:
    indices = ",".join(map(str, run.gpus))
    uid = 1000 + run.user
    slurm_job, pod = None, None
    if scheduler == "slurm":
        job_id = str(run.number)
        cgroup = f"/system.slice/slurmstepd.scope/job_{job_id}/step_batch/user/task_0"
        env = {"SLURM_JOB_ID": job_id, "SLURM_JOB_GPUS": indices, "CUDA_VISIBLE_DEVICES": indices}
        gres = f"gpu:{len(run.gpus)}(IDX:{indices})"
        slurm_job = SlurmJob(id=job_id, name=run.name, user=run.user_name, account=run.team, gres=gres)
    elif scheduler == "kubernetes":
        container = hashlib.sha256(f"{uuids[0]}{run.number}".encode()).hexdigest()
        pod_uid, devices = str(uuid.UUID(container[32:])), tuple(uuids[index] for index in run.gpus)
        cgroup = f"/kubepods/burstable/pod{pod_uid}/{container}"
        env = {"NVIDIA_VISIBLE_DEVICES": ",".join(devices)}
        containers = (PodContainer(name="main", id=container, device_ids=devices),)
        pod_name = f"{run.name}-{container[:5]}"
        pod = Pod(
            uid=pod_uid,
            namespace=run.team,
            name=pod_name,
            containers=containers,
            running=True,
            workload=Workload(kind="Job", name=run.name),
            owner=run.user_name,
        )
    else:
        cgroup = f"/user.slice/user-{uid}.slice/session-{run.number % 900 + 1}.scope"
        env = {"CUDA_VISIBLE_DEVICES": indices} if run.confined else {}

    def process(pid: int, ppid: int, command: str, more: dict[str, str]) -> Process:
        return Process(
            pid=pid,
            ppid=ppid,
            start_time=round(run.start, 2),
            uid=uid,
            user=run.user_name,
            state="S",
            command=tuple(command.split()),
            env=env | more,
            cgroup=cgroup,
        )

    ranks = len(run.workers)
    if ranks == 1:
        launcher = process(first_pid, 1, "-bash", {})
        return RunMetadata(launcher, (process(first_pid + 1, first_pid, run.command, {}),), slurm_job, pod)
    launcher = process(first_pid, 1, f"torchrun --nproc-per-node {ranks} {run.command.removeprefix('python ')}", {})
    world = {"LOCAL_WORLD_SIZE": str(ranks), "WORLD_SIZE": str(ranks), "MASTER_PORT": str(29500 + run.gpus[0])}
    workers = tuple(
        process(first_pid + 1 + rank, first_pid, run.command, world | {"LOCAL_RANK": str(rank), "RANK": str(rank)})
        for rank in range(ranks)
    )
    return RunMetadata(launcher, workers, slurm_job, pod)
