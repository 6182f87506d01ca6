"""Composes a node's recording, in the public format, with the label that says what must be found in it."""

import random
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuwatch.text import MIB

Json = dict[str, Any]
Env = Mapping[str, object]
NO_VARIABLES: Env = {}
START = 1_800_000_000
INTERVAL = 2
FOREVER = 10**9
DEADLINE = 30  # seconds in which a misplaced process must be reported
EITHER = ("stray_context", "unassigned_gpu")
SPAWNED = "python -c from multiprocessing.spawn import spawn_main --multiprocessing-fork"


class Card(NamedTuple):
    name: str
    capability: str
    mib: int


CARDS = (
    Card("Tesla T4", "7.5", 15_360),
    Card("NVIDIA GeForce RTX 3090", "8.6", 24_576),
    Card("NVIDIA GeForce RTX 4090", "8.9", 24_564),
    Card("Tesla V100-SXM2-32GB", "7.0", 32_510),
    Card("NVIDIA L40S", "8.9", 46_068),
    Card("NVIDIA A100-SXM4-80GB", "8.0", 81_920),
    Card("NVIDIA H100 80GB HBM3", "9.0", 81_559),
    Card("NVIDIA H200", "9.0", 143_771),
)


class Use(NamedTuple):
    """One process's memory on one GPU."""

    mib: int
    duty: float = 0  # the share of snapshots in which NVML samples it at work
    since: float = 0
    until: float = FOREVER
    quiet: tuple[float, float] = (0, 0)  # a stretch with no sample, which ends with one
    ramp: float = 0  # the seconds that it takes to reach its size
    blip: bool = False  # it is sampled once, as it is made
    unsampled: bool = False  # the work shows in the GPU's utilization alone
    kind: str = "compute"


@dataclass
class FakeProcess:
    facts: Json
    uses: Mapping[int, Use]
    cpu_rate: float | None = None


@dataclass
class NodeBuilder:
    rng: random.Random
    seconds: int = 160
    processes: list[FakeProcess] = field(default_factory=list)
    expected: list[Json] = field(default_factory=list)
    unowned: dict[int, int] = field(default_factory=dict)  # MiB that no process accounts for
    stretch: int = 1

    def __post_init__(self) -> None:
        rng = self.rng
        self.count = rng.choice((4, 8, 8))
        self.cards = [rng.choice(CARDS)] * self.count
        self.minors = list(range(self.count))
        self.uuids = [f"GPU-{uuid.UUID(int=rng.getrandbits(128))}" for _ in self.cards]
        self.context = rng.choice((250, 306, 410, 518, 612, 810, 1100, 1450, 1952, 2048))
        self.model = int(self.cards[0].mib * rng.uniform(0.4, 0.62))
        self.user, self.other = rng.sample(range(1, 10), 2)
        self._pid = rng.randrange(2000, 900_000)

    def pid(self) -> int:
        self._pid += self.rng.randint(1, 9)
        return self._pid

    def some(self, count: int, but: Iterable[int] = ()) -> list[int]:
        return self.rng.sample(sorted(set(range(self.count)) - set(but)), count)

    def work(self, share: float = 1, **more: Any) -> Use:
        return Use(max(int(self.model * share), self.context + 200), self.rng.uniform(0.5, 0.97))._replace(**more)

    def bare(self, **more: Any) -> Use:
        return Use(self.context)._replace(**more)

    def run(
        self,
        uses: Mapping[int, Use],
        env: Env | None = NO_VARIABLES,
        command: str = "python train.py",
        *,
        user: int | None = None,
        parent: int | None = None,
        cgroup: str | None = None,
        cpu_rate: float | None = None,
        state: str = "S",
    ) -> int:
        """Adds a process. Its parent is not listed unless it is added too. User 0 is root."""
        user = self.user if user is None else user
        facts = {
            "ppid": parent or self.pid(),
            "pid": (pid := self.pid()),
            "start_time": START + min((use.since for use in uses.values()), default=0) - 3,
            "uid": user and 1000 + user,
            "user": f"user{user}" if user else "root",
            "state": state,
            "command": command.split(),
            "env": None if env is None else {name: str(value) for name, value in env.items()},
            "cgroup": cgroup or f"/user.slice/user-{1000 + user}.slice/session-4.scope",
        }
        self.processes.append(FakeProcess(facts, uses, cpu_rate))
        return pid

    def neighbour(self, gpu: int, mib: int = 3000) -> int:
        """Another user's server, rightly on this GPU."""
        env = {"CUDA_VISIBLE_DEVICES": self.uuids[gpu]}
        return self.run({gpu: Use(mib, 0.6)}, env, "python serve.py", user=self.other)

    def ranks(
        self, uses: Sequence[Mapping[int, Use]], launcher: str | None = None, env: Env = NO_VARIABLES, **more: Any
    ) -> list[int]:
        launcher = launcher or self.rng.choice(("torchrun", "mpi", "spawn", "vllm", "ray"))
        parent, size, pids = self.pid(), len(uses), []
        for rank, own in enumerate(uses):
            torchrun = {"LOCAL_RANK": rank, "RANK": rank, "LOCAL_WORLD_SIZE": size, "WORLD_SIZE": size}
            launchers: dict[str, tuple[str, Env | None]] = {
                "torchrun": ("python train.py", torchrun | {"MASTER_PORT": 29500}),
                "mpi": ("python train.py", {"OMPI_COMM_WORLD_LOCAL_RANK": rank, "OMPI_COMM_WORLD_LOCAL_SIZE": size}),
                "srun": ("python train.py", {"SLURM_LOCALID": rank, "SLURM_PROCID": rank}),
                "spawn": (SPAWNED, {}),
                "vllm": (f"VLLM::Worker_TP{rank}", None),
                "ray": ("ray::RayTrainWorker", None),
            }
            command, variables = launchers[launcher]
            readable = None if variables is None else {**variables, **env}
            pids.append(self.run(own, readable, command, parent=parent, **more))
        return pids

    def slurm(self, gpus: Iterable[int], constrained: bool = False) -> tuple[Json, str]:
        """The environment and cgroup of a new job, in one of the shapes that Slurm gives them."""
        rng, job, granted = self.rng, self.pid(), sorted(gpus)
        step = rng.choice(("batch", "0"))
        env = {
            "SLURM_JOB_ID": job,
            "SLURM_JOB_GPUS" if step == "batch" else "SLURM_STEP_GPUS": listed(granted),
            "CUDA_VISIBLE_DEVICES": listed(range(len(granted)) if constrained else granted),
        }
        if rng.random() < 0.3:
            env |= {"SLURM_ARRAY_JOB_ID": 1999, "SLURM_ARRAY_TASK_ID": job % 100}
        sluid = "s" + "".join(rng.choices("0123456789ABCDEFGHJKMNPQRSTVWXYZ", k=13))
        paths = (
            f"/slurm/uid_{1000 + self.user}/job_{job}/step_{step}/task_0",
            f"/slurm_node-01/uid_{1000 + self.user}/job_{job}/step_{step}",
            f"/system.slice/slurmstepd.scope/job_{job}/step_{step}/user/task_0",
            f"/system.slice/node-01_slurmstepd.scope/{sluid}/step_{step}/user/task_0",
        )
        return env, rng.choice(paths)

    def container(self) -> str:
        name, pod = f"{self.rng.getrandbits(256):064x}", str(uuid.UUID(int=self.rng.getrandbits(128)))
        unit = f"kubepods-burstable-pod{pod.replace('-', '_')}.slice"
        paths = (
            f"/docker/{name}",
            f"/system.slice/docker-{name}.scope",
            f"/machine.slice/libpod-{name}.scope/container",
            f"/user.slice/user-1001.slice/user@1001.service/user.slice/libpod-{name}.scope",
            f"/kubepods/besteffort/pod{pod}/{name}",
            f"/kubepods.slice/kubepods-burstable.slice/{unit}/cri-containerd-{name}.scope",
            f"/system.slice/containerd.service/{unit}:cri-containerd:{name}",
            f"/../../pod{pod}/{name}",
        )
        return self.rng.choice(paths)

    def expect(
        self, gpu: int, pids: Iterable[int], kinds: Sequence[str] = EITHER, since: float = 0, **more: Any
    ) -> None:
        between = [since, since + DEADLINE]
        self.expected.append({"kinds": list(kinds), "gpus": [gpu], "pids": sorted(pids), "between": between} | more)

    def label(self) -> Json:
        # While it lasts, a steady climb under load cannot be told from a fast leak.
        climbs = any(use.ramp for process in self.processes for use in process.uses.values())
        return {"expect": self.expected, "stretch": self.stretch, "allow": ["oom_risk"] if climbs else []}

    def frames(self) -> list[Json]:
        return [self._frame(at) for at in range(0, self.seconds, INTERVAL)]

    def _frame(self, at: int) -> Json:
        processes = [
            process.facts | ({} if process.cpu_rate is None else {"cpu_seconds": round(5 + process.cpu_rate * at, 2)})
            for process in self.processes
            if not process.uses or any(use.since <= at < use.until for use in process.uses.values())
        ]
        return {"time": START + at, "gpus": [self._gpu(gpu, at) for gpu in range(self.count)], "processes": processes}

    def _gpu(self, index: int, at: int) -> Json:
        allocations, load = [], 0
        for process in self.processes:
            if (use := process.uses.get(index)) and use.since <= at < use.until:
                working = self.rng.random() < use.duty and not use.quiet[0] <= at < use.quiet[1]
                working |= 0 < use.quiet[1] <= at < use.quiet[1] + INTERVAL or (use.blip and at == use.since)
                share = min((at - use.since) / use.ramp, 1) if use.ramp else 1
                mib = max(int(use.mib * share), min(use.mib, self.context))
                sample = self.rng.randint(55, 99) if working else 0
                load += sample
                seen = {"memory_used": mib * MIB, "sm_utilization": 0 if use.unsampled else sample}
                allocations.append({"pid": process.facts["pid"], "kind": use.kind} | seen)
        card = self.cards[index]
        used = sum(allocation["memory_used"] for allocation in allocations) + (10 * MIB if allocations else 0)
        used += self.unowned.get(index, 0) * MIB
        return {
            "index": index,
            "minor": self.minors[index],
            "uuid": self.uuids[index],
            "name": card.name,
            "pci_bus_id": f"00000000:{0x15 + index:02X}:00.0",
            "compute_capability": card.capability,
            "memory_total": card.mib * MIB,
            "memory_used": used,
            "memory_free": max(card.mib * MIB - used, 0),
            "utilization": min(load, 100),
            "memory_utilization": min(load, 100) // 2,
            "allocations": allocations,
        }


def listed(items: Iterable[object]) -> str:
    return ",".join(map(str, items))
