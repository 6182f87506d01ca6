"""Builds the snapshots of a made-up node. Sizes are in MiB, and times in seconds from the start.

node = Node()
pid = node.run("python train.py", {3: busy(20_000), 0: idle(410)}, env={"CUDA_VISIBLE_DEVICES": "0,3"})
"""

import shlex
from dataclasses import dataclass
from math import inf

from benchmarks.score import replay
from benchmarks.synthetic import detectors_in
from gpuwatch.config.settings import Settings
from gpuwatch.model.attributed import Moment
from gpuwatch.model.gpu import Allocation, Gpu
from gpuwatch.model.process import Process
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.resolve import Ownership
from gpuwatch.text import MIB

START = 1_800_000_000
SESSION = "/user.slice/user-1001.slice/session-4.scope"
KINDS = {kind for detector in detectors_in("placement") for kind in detector.kinds}


def at(value, time):
    """Most things may be given as a function of the time."""
    return value(time) if callable(value) else value


@dataclass
class Use:
    size: object
    works: object = False
    sampled: object = True  # whether NVML notices the work; None where it reports no utilization for processes
    kind: str = "compute"
    since: float = 0
    until: float = inf
    mig_uuid: str | None = None


def busy(size, **more):
    return Use(size, works=True, **more)


def idle(size, **more):
    return Use(size, **more)


def uuid(index):
    return f"GPU-{index + 10:02x}c0ffee-0000-4000-8000-00000000000{index:x}"


def slurm_cgroup(job):
    return f"/system.slice/slurmstepd.scope/job_{job}/step_batch/user/task_0"


def docker_cgroup(digit="a"):
    return f"/system.slice/docker-{digit * 64}.scope"


def pod_uid(digit="1"):
    return "-".join(digit * length for length in (8, 4, 4, 4, 12))


def pod_cgroup(digit="1"):
    return f"/kubepods/burstable/pod{pod_uid(digit)}/{digit * 64}"


class Node:
    def __init__(self, gpus=4, total=81_920, **snapshot_fields):
        self.total = total
        self.cards = [{"name": "NVIDIA A100", "minor": index} for index in range(gpus)]  # any field of a Gpu
        self.unlisted = {}  # by GPU: memory that no listed process holds
        self.unreadable = []  # the GPUs whose process lists cannot be read
        self.fields = snapshot_fields
        self._processes = []

    def run(self, command, uses=None, *, parent=None, user="user1", since=0, until=inf, hidden=False, **fields):
        """Returns the pid. Without `parent`, it has one of its own that the snapshots do not show."""
        pid = 1000 + 10 * len(self._processes)
        uid = 1000 + int(user[-1]) if user and user[-1].isdigit() else 0
        defaults = {"env": {}, "cgroup": SESSION, "state": "S", "start_time": START + since - 3, "uid": uid}
        fields = defaults | {"user": user, "ppid": pid - 1 if parent is None else parent} | fields
        fields["command"] = tuple(shlex.split(command)) if isinstance(command, str) else command
        self._processes.append((pid, fields, uses or {}, since, until, hidden))
        return pid

    def ranks(self, uses_of, count=4, command="python train.py", parent=900, env=None, variables="torchrun", **more):
        """Returns their pids. `uses_of` is given each rank."""
        pids = []
        for rank in range(count):
            marks = {
                "torchrun": {"LOCAL_RANK": str(rank), "WORLD_SIZE": str(count), "MASTER_PORT": "29500"},
                "mpi": {"OMPI_COMM_WORLD_LOCAL_RANK": str(rank)},
                "srun": {"SLURM_JOB_ID": "7", "SLURM_LOCALID": str(rank)},
                None: {},
            }[variables]
            env_of_rank = marks | (env or {})
            pids.append(self.run(at(command, rank), uses_of(rank), parent=at(parent, rank), env=env_of_rank, **more))
        return pids

    def snapshot(self, time=0):
        alive = [entry for entry in self._processes if entry[3] <= time < entry[4]]
        processes = tuple(
            Process(pid=pid, **{name: at(value, time) for name, value in fields.items()})
            for pid, fields, _, _, _, hidden in alive
            if not hidden
        )
        uses = [(pid, index, use) for pid, _, uses, *_ in alive for index, use in uses.items()]
        uses = [(pid, index, use) for pid, index, use in uses if use.since <= time < use.until]
        gpus = tuple(
            self._gpu(index, [(pid, use) for pid, on, use in uses if on == index], time)
            for index in range(len(self.cards))
        )
        fields = {name: at(value, time) for name, value in self.fields.items()}
        return Snapshot(time=START + time, gpus=gpus, processes=processes, **fields)

    def _gpu(self, index, uses, time):
        allocations = []
        for pid, use in uses:
            size, sampled = at(use.size, time), at(use.sampled, time)
            allocations.append(
                Allocation(
                    pid=pid,
                    kind=use.kind,
                    memory_used=None if size is None else int(size) * MIB,
                    sm_utilization=None if sampled is None else 80 if sampled and at(use.works, time) else 0,
                    mig_uuid=use.mig_uuid,
                )
            )
        used = sum(a.memory_used or 0 for a in allocations) + at(self.unlisted.get(index, 0), time) * MIB
        readings = {
            "memory_total": self.total * MIB,
            "memory_used": used,
            "memory_free": self.total * MIB - used,
            "utilization": 80 if any(at(use.works, time) for _, use in uses) else 0,
            "allocations": None if index in at(self.unreadable, time) else tuple(allocations),
        }
        card = {name: at(value, time) for name, value in self.cards[index].items()}
        return Gpu(index=index, uuid=uuid(index), **readings | card)

    def snapshots(self, seconds=120, interval=4):
        return [self.snapshot(time) for time in range(0, seconds + 1, interval)]

    def attributed(self, time=0, settings=None):
        return Ownership("node-01", settings or Settings()).attributed(self.snapshot(time), Moment(0))

    def changes(self, seconds=120, interval=4, settings=None):
        """The changes of placement alerts, each with `.at` and `.alert`."""
        return [
            change
            for change in replay(self.snapshots(seconds, interval), settings=settings)
            if change.alert.kind in KINDS
        ]

    def loud(self, seconds=120, interval=4, settings=None):
        return [change for change in self.changes(seconds, interval, settings) if change.is_loud]

    def one_alert(self, seconds=120, interval=4, settings=None, within=30):
        """The only alert, which must fire in time and then stay as it is."""
        [change] = self.changes(seconds, interval, settings)
        assert change.at <= within
        return change.alert


def gist(alert):
    return alert.kind, alert.severity, list(alert.gpus), list(alert.pids)
