"""monitor_blind: gpuwatch cannot see what it should. One alert for the node, whatever the reasons."""

from collections.abc import Iterator

from msgspec import Struct

from gpuwatch.detect.base import Detector
from gpuwatch.detect.placement.conditions import holding
from gpuwatch.knowledge.blind_spots import (
    ACCESS_FIX,
    MIN_DRIVER_ABSENT_SECONDS,
    NAMESPACE_FIX,
    POD_PLATFORMS,
    blind_spots,
    driver_fix,
)
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Evaluation
from gpuwatch.model.finding import Finding, Severity, node_finding
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.devices import name_gpus
from gpuwatch.text import counted, format_size, named

KIND = "monitor_blind"
_LISTS_FIX = "Run the agent as root. For MIG in a container, make it privileged, with `NVIDIA_MIG_MONITOR_DEVICES=all`."
# A hang and a version mismatch are not here, since each has a finding of its own.
_OUT_OF_REACH = ("no_library", "no_driver", "no_gpus", "no_permission", "error")
# On a new Kubernetes node, the GPU Operator first builds the driver and then installs the container toolkit.
_MIN_DRIVER_ABSENT_IN_POD_SECONDS = 900


class _Blindness(Struct, frozen=True):
    summary: str
    evidence: str
    fix: str
    severity: Severity = "warning"
    min_seconds: float = 0  # it is reported once it has held this long, if that is longer than `misplaced_after`


class _State(Struct):
    seen_gpus: set[int] = set()  # by index
    observed: float = 0
    seconds: dict[str, float] = {}  # for how long each reason has held
    # The reasons that have been reported. Each is kept until its cause is gone, even while no hidden job is running.
    standing: dict[str, _Blindness] = {}


class MonitorBlind(Detector[_State]):
    name = KIND
    kinds = (KIND,)
    state_type = _State

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        state, settings, seconds = self.state, self.settings.placement, attributed.moment.observed
        state.seen_gpus.update(gpu.index for gpu in attributed.snapshot.gpus)
        state.observed += seconds
        found = dict(_reasons(attributed, state.seen_gpus))
        state.seconds = {reason: state.seconds.get(reason, -seconds) + seconds for reason in found}
        hidden_by = attributed.snapshot.hidden_by
        causes = {
            "namespace": hidden_by.pid_namespace,
            "hidepid": hidden_by.hidepid,
            "environments": hidden_by.environments,
            "driver": "driver" in found,
            "unexplained": "unexplained" in state.standing and bool(attributed.unaccounted),
        }
        state.standing = {reason: kept for reason, kept in state.standing.items() if causes.get(reason)}
        state.standing |= {
            reason: found[reason]
            for reason, lasted in state.seconds.items()
            if lasted >= max(settings.misplaced_after, found[reason].min_seconds)
        }
        if not state.standing:
            undecided = state.observed < settings.misplaced_after
            return Evaluation(unknown={(KIND, None)} if undecided else set())
        return Evaluation([holding(_finding(list(state.standing.values())), attributed, settings)])


def _reasons(attributed: AttributedSnapshot, seen_gpus: set[int]) -> Iterator[tuple[str, _Blindness]]:
    snapshot = attributed.snapshot
    if driver := _driver_out_of_reach(snapshot, had_gpus=bool(seen_gpus)):
        yield "driver", driver
    # A GPU that the agent could never open belongs to another job or container, so only lost access is reported.
    elif withdrawn := sorted(seen_gpus.intersection(snapshot.denied_gpus)):
        summary = f"gpuwatch may no longer open {named('GPU', withdrawn)}."
        yield "denied", _Blindness(summary, "A file mode or a device cgroup forbids it.", ACCESS_FIX)
    if unlisted := [gpu.uuid for gpu in snapshot.gpus if gpu.allocations is None and not gpu.fault]:
        summary = f"gpuwatch cannot list the processes on {name_gpus(unlisted, snapshot.gpus)}."
        yield "lists", _Blindness(summary, "The driver refuses to say which processes are there.", _LISTS_FIX)
    yield from _hidden_processes(attributed)
    visible = (
        attributed.processes[pid]
        for pid, owner in attributed.owners.items()
        if pid in attributed.processes and not owner.ignored
    )
    hidden_by = snapshot.hidden_by
    if hidden_by.environments and (closed := sum(process.env is None for process in visible)):
        evidence = f"The environment of {counted(closed, 'GPU process', 'GPU processes')} could not be read."
        # Someone may have chosen to run the agent without privileges, but nobody chose what AppArmor's default hides.
        yield (
            "environments",
            _from_table(snapshot, "environments", evidence, "warning" if hidden_by.apparmor else "info"),
        )
    if hidden_by.slurm_private_data:
        evidence = "scontrol denies that a job which runs on this node exists, and PrivateData includes jobs."
        yield "slurm", _from_table(snapshot, "slurm_private_data", evidence)


def _from_table(snapshot: Snapshot, cause: str, evidence: str, severity: Severity = "warning") -> _Blindness:
    spot = blind_spots(snapshot.hidden_by)[cause]
    return _Blindness(spot.summary, evidence, spot.fix, severity)


def _driver_out_of_reach(snapshot: Snapshot, had_gpus: bool) -> _Blindness | None:
    """Needs a sign that the node has GPUs, since the agent may run on every machine of a cluster."""
    problem = snapshot.driver_problem
    if problem is None or problem.reason not in _OUT_OF_REACH:
        return None
    gpu_pods = sum(bool(pod.device_ids) for pod in snapshot.schedulers.pods)
    signs = [f"The PCI bus has {counted(problem.pci_gpus, 'NVIDIA GPU')}."] if problem.pci_gpus else []
    signs += [f"The kubelet has given GPUs to {counted(gpu_pods, 'pod')}."] if gpu_pods else []
    lost_access = problem.reason == "no_permission" or (had_gpus and problem.reason in ("error", "no_library"))
    if not signs and not lost_access:
        return None
    min_seconds = 0
    if problem.platform in POD_PLATFORMS and not gpu_pods and problem.reason != "no_permission":
        min_seconds = _MIN_DRIVER_ABSENT_IN_POD_SECONDS
    elif problem.reason in ("no_driver", "no_gpus") and (had_gpus or not gpu_pods):
        min_seconds = MIN_DRIVER_ABSENT_SECONDS
    evidence = " ".join([problem.message, *signs])
    return _Blindness("gpuwatch cannot read this node's GPUs.", evidence, driver_fix(problem), min_seconds=min_seconds)


def _hidden_processes(attributed: AttributedSnapshot) -> Iterator[tuple[str, _Blindness]]:
    items = attributed.unaccounted
    if not any(item.is_hidden for item in items):
        return
    where = name_gpus([item.gpu.uuid for item in items], attributed.snapshot.gpus)
    size = sum(item.size for item in items)
    evidence = f"Processes that it cannot see {f'hold {format_size(size)}' if size else 'are'} on {where}."
    if attributed.snapshot.hidden_by.pid_namespace:
        yield "namespace", _from_table(attributed.snapshot, "pid_namespace", evidence)
    elif attributed.snapshot.hidden_by.hidepid:
        yield "hidepid", _from_table(attributed.snapshot, "hidepid", evidence)
    else:
        fix = f"{NAMESPACE_FIX} If /proc is mounted with `hidepid`, run it as root."
        summary = "Processes are hidden from gpuwatch, so it cannot tell whose the GPUs' processes are."
        yield "unexplained", _Blindness(summary, evidence, fix)


def _finding(reasons: list[_Blindness]) -> Finding:
    reasons.sort(key=lambda reason: reason.severity == "info")
    evidence = [reason.evidence for reason in reasons]
    fix = " ".join(dict.fromkeys(reason.fix for reason in reasons))
    return node_finding(KIND, reasons[0].severity, reasons[0].summary, evidence, fix)
