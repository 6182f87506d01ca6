"""monitor_blind: gpuwatch cannot see what it should. One alert for the node, whatever the reasons."""

from collections.abc import Iterator

from msgspec import Struct

from gpuwatch.detect.base import Detector
from gpuwatch.detect.placement.conditions import holding
from gpuwatch.detect.placement.unaccounted import is_hidden, unaccounted
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Evaluation
from gpuwatch.model.finding import Finding, Severity, node_finding
from gpuwatch.ownership.devices import name_gpus
from gpuwatch.text import counted, format_size, named

KIND = "monitor_blind"
_NAMESPACE_FIX = (
    "Run the agent in the host's PID namespace: `--pid=host` for Docker and Podman, or `hostPID: true` in Kubernetes."
)
_HIDEPID_FIX = (
    "Run the agent as root, or add its user to the group in /proc's `gid=` mount option. "
    "Under systemd, leave `ProtectProc=` unset."
)
_ACCESS_FIX = (
    "Check that `nvidia-smi` works as the agent's user, and that it may open /dev/nvidia*. "
    "A container that has lost its GPUs must be created anew."
)
_LISTS_FIX = "Run the agent as root. For MIG in a container, make it privileged, with `NVIDIA_MIG_MONITOR_DEVICES=all`."
_ENVIRONMENTS_FIX = "Run the agent as root, or with `CAP_SYS_PTRACE` and `CAP_DAC_READ_SEARCH`."


class BlindSpot(Struct, frozen=True):
    summary: str
    evidence: str
    fix: str
    severity: Severity = "warning"


class State(Struct):
    seen_gpus: set[int] = set()  # by index
    observed: float = 0
    seconds: dict[str, float] = {}  # for how long each reason has held
    # The reasons that have been reported. Each is kept until its cause is gone, even while no hidden job is running.
    standing: dict[str, BlindSpot] = {}


class MonitorBlind(Detector[State]):
    name = KIND
    kinds = (KIND,)
    state_type = State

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
            "unexplained": "unexplained" in state.standing and bool(unaccounted(attributed.snapshot)),
        }
        state.standing = {reason: kept for reason, kept in state.standing.items() if causes.get(reason)}
        state.standing |= {
            reason: found[reason] for reason, lasted in state.seconds.items() if lasted >= settings.misplaced_after
        }
        if not state.standing:
            undecided = state.observed < settings.misplaced_after
            return Evaluation(unknown={(KIND, None)} if undecided else set())
        return Evaluation([holding(_finding(list(state.standing.values())), attributed, settings)])


def _reasons(attributed: AttributedSnapshot, seen_gpus: set[int]) -> Iterator[tuple[str, BlindSpot]]:
    snapshot, problem = attributed.snapshot, attributed.snapshot.driver_problem
    if problem and (problem.reason == "no_permission" or (seen_gpus and problem.reason in ("error", "no_library"))):
        yield "driver", BlindSpot("gpuwatch cannot read this node's GPUs.", problem.message, _ACCESS_FIX)
    # A GPU that the agent could never open belongs to another job or container, so only lost access is reported.
    elif withdrawn := sorted(seen_gpus.intersection(snapshot.denied_gpus)):
        summary = f"gpuwatch may no longer open {named('GPU', withdrawn)}."
        yield "denied", BlindSpot(summary, "A file mode or a device cgroup forbids it.", _ACCESS_FIX)
    if unlisted := [gpu.uuid for gpu in snapshot.gpus if gpu.allocations is None and not gpu.fault]:
        summary = f"gpuwatch cannot list the processes on {name_gpus(unlisted, snapshot.gpus)}."
        yield "lists", BlindSpot(summary, "The driver refuses to say which processes are there.", _LISTS_FIX)
    yield from _hidden_processes(attributed)
    visible = (
        attributed.processes[pid]
        for pid, owner in attributed.owners.items()
        if pid in attributed.processes and not owner.ignored
    )
    if snapshot.hidden_by.environments and (closed := sum(process.env is None for process in visible)):
        summary = "gpuwatch may not read other users' environments, so it knows less about which GPUs they were given."
        evidence = f"The environment of {counted(closed, 'GPU process', 'GPU processes')} could not be read."
        yield "environments", BlindSpot(summary, evidence, _ENVIRONMENTS_FIX, "info")


def _hidden_processes(attributed: AttributedSnapshot) -> Iterator[tuple[str, BlindSpot]]:
    items = unaccounted(attributed.snapshot)
    if not any(is_hidden(item, attributed) for item in items):
        return
    where = name_gpus([item.gpu.uuid for item in items], attributed.snapshot.gpus)
    size = sum(item.size for item in items)
    evidence = f"Processes that it cannot see {f'hold {format_size(size)}' if size else 'are'} on {where}."
    consequence = "so it cannot tell whose the GPUs' processes are."
    if attributed.snapshot.hidden_by.pid_namespace:
        yield "namespace", BlindSpot(f"gpuwatch runs in its own PID namespace, {consequence}", evidence, _NAMESPACE_FIX)
    elif attributed.snapshot.hidden_by.hidepid:
        yield "hidepid", BlindSpot(f"/proc hides other users from gpuwatch, {consequence}", evidence, _HIDEPID_FIX)
    else:
        fix = f"{_NAMESPACE_FIX} If /proc is mounted with `hidepid`, run it as root."
        yield "unexplained", BlindSpot(f"Processes are hidden from gpuwatch, {consequence}", evidence, fix)


def _finding(reasons: list[BlindSpot]) -> Finding:
    reasons.sort(key=lambda reason: reason.severity == "info")
    evidence = [reason.evidence for reason in reasons]
    fix = " ".join(dict.fromkeys(reason.fix for reason in reasons))
    return node_finding(KIND, reasons[0].severity, reasons[0].summary, evidence, fix)
