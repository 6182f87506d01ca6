"""The site's own rules: reserved GPUs, work that must come through a scheduler, and who is never blamed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from gpuwatch.config.placement import PolicySettings, Reserved
from gpuwatch.model.gpu import Gpu
from gpuwatch.model.job import Grant, Job
from gpuwatch.model.process import Process
from gpuwatch.ownership.devices import find_gpu, name_gpus
from gpuwatch.ownership.gpu_processes import GpuProcess
from gpuwatch.ownership.launchers import program_of
from gpuwatch.patterns import node_matches
from gpuwatch.text import listed

SCHEDULERS = ("slurm", "kubernetes")
DISPLAY_SERVER = re.compile(
    r"X|Xorg(\.bin)?|Xwayland|Xvnc|gnome-shell|mutter\S*|kwin\S*|plasmashell|compiz|cinnamon|xfwm4|sway|Hyprland|weston"
    r"|gnome-remote-desktop-daemon|sddm-greeter\S*"
)
MPS_SERVER = "nvidia-cuda-mps-server"
_NVIDIA_SERVICE = re.compile(
    r"nvidia-cuda-mps-(server|control)|nv-hostengine|dcgm-exporter|nv-fabricmanager|nvidia-(persistenced|imex|powerd)"
    r"|nvidia-(vgpu-mgr|gridd)|nvvs"
)


def reserved_on(node: str, settings: PolicySettings) -> list[Reserved]:
    return [rule for rule in settings.reserved if not rule.nodes or node_matches(node, ",".join(rule.nodes))]


def is_system(gpu_process: GpuProcess) -> bool:
    """An MPS server with a context is no system process: some drivers list it in place of its clients."""
    name = program_of(gpu_process.process.command)
    if name == MPS_SERVER:
        return not gpu_process.gpu_uuids
    return _is_service(name)


def _is_service(program: str) -> bool:
    return bool(DISPLAY_SERVER.fullmatch(program) or _NVIDIA_SERVICE.fullmatch(program))


class Policy:
    def __init__(self, node: str, settings: PolicySettings, gpus: Sequence[Gpu]) -> None:
        self._settings = settings
        self._gpus = gpus
        self._rules: dict[str, list[Reserved]] = defaultdict(list)  # by UUID
        for rule in reserved_on(node, settings):
            for gpu in filter(None, (find_gpu(name, gpus) for name in rule.gpus)):
                self._rules[gpu.uuid].append(rule)

    def ignores(self, process: Process, job: Job, pod_owner: str | None = None) -> bool:
        settings, name = self._settings, program_of(process.command)
        if _is_service(name):
            return True
        if not {process.user, pod_owner}.isdisjoint(settings.ignore_users):
            return True
        if job.namespace in settings.ignore_namespaces:
            return True
        texts = (name, " ".join(process.command)) if process.command else ()
        return any(fnmatchcase(text, pattern) for pattern in settings.ignore_programs for text in texts)

    def refusal(self, gpu_process: GpuProcess, job: Job) -> Grant | None:
        """If the process breaks the policy, returns the GPUs that it may use. An unreadable process breaks nothing."""
        process = gpu_process.process
        forbidden = {uuid for uuid in self._rules if self._admits(uuid, gpu_process) is False}
        if violated := forbidden.intersection(gpu_process.gpu_uuids):
            evidence = f"The site's policy reserves {name_gpus(violated, self._gpus)} for {self._people(violated)}"
            allowed = tuple(gpu.uuid for gpu in self._gpus if gpu.uuid not in forbidden)
            return Grant(source="policy", gpu_uuids=allowed, evidence=evidence)
        # Without cgroups, only its variables would show that it is a Slurm job.
        seen = process.cgroup is not None or process.env is not None
        if (
            self._settings.require_scheduler
            and job.kind not in SCHEDULERS
            and seen
            and not gpu_process.beside_collector
            and not gpu_process.awaits_scheduler
        ):
            evidence = "The site's policy is that GPU work comes through the scheduler"
            own = self.reserved_for(gpu_process)
            return Grant(source="policy", gpu_uuids=own.gpu_uuids if own else (), evidence=evidence)
        return None

    def reserved_for(self, gpu_process: GpuProcess) -> Grant | None:
        """The user's reserved GPUs, if the process keeps to them. A reservation does not bar the other GPUs."""
        own = tuple(uuid for uuid in self._rules if self._admits(uuid, gpu_process))
        if not own or not set(own).issuperset(gpu_process.gpu_uuids):
            return None
        user = gpu_process.pod_owner or gpu_process.process.user
        evidence = f"The site's policy lets {user} use {name_gpus(own, self._gpus)}"
        return Grant(source="policy", gpu_uuids=own, evidence=evidence)

    def people_by_gpu(self) -> dict[str, str]:
        """Whom each reserved GPU is for, by its UUID."""
        return {uuid: self._people([uuid]) for uuid in self._rules}

    def _people(self, uuids: Iterable[str]) -> str:
        rules = [rule for uuid in sorted(uuids) for rule in self._rules[uuid]]
        people = [name for rule in rules for name in (*rule.users, *(f"group {group}" for group in rule.groups))]
        return listed(dict.fromkeys(people))

    def _admits(self, uuid: str, gpu_process: GpuProcess) -> bool | None:
        """Whether the process may use this reserved GPU, or None if its user or groups are unknown."""
        rules, process = self._rules[uuid], gpu_process.process
        groups = {group for rule in rules for group in rule.groups}
        names = {process.user, str(process.uid), gpu_process.pod_owner}
        if any(names.intersection(rule.users) for rule in rules) or groups.intersection(process.groups or ()):
            return True
        is_unknown = process.user is None or (groups and process.groups is None)
        return None if is_unknown else False
