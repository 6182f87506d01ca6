"""`fabric_fault`: the NVLink fabric, its manager or one of its switches is at fault."""

from collections.abc import Iterator

from msgspec import Struct, structs

from gpuwatch.detect.base import Detector
from gpuwatch.detect.health.repairs import NOTICE_SECONDS, REPAIRED_AFTER_WORK_SECONDS, has_new_work, pids_on
from gpuwatch.detect.health.symptoms import Symptom, symptoms_condition
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Evaluation
from gpuwatch.model.finding import SEVERITY_RANK, Severity
from gpuwatch.model.gpu import FABRIC_COMPLETED, Gpu
from gpuwatch.model.network import Sxid
from gpuwatch.text import counted, format_duration, named

# After a boot or a reset, the fabric manager takes a minute or two to start and to train the links.
_START_SECONDS = 180
_MAX_SXIDS = 8
_STATUS_IS_FINE = (None, 0, 3)  # success, and "not supported" from a card that needs no fabric

_MANAGER_FIX = (
    "Look at `systemctl status nvidia-fabricmanager` and /var/log/fabricmanager.log, and start the service if it has "
    "stopped. Its version must be the driver's. On a rack with switch trays, look at the trays' manager."
)
_HEALTH_FIX = (
    "Look at the Fabric part of `nvidia-smi -q`, at `nvidia-smi nvlink --status` and at the fabric manager's log. "
    "Have a link that is down reseated, and correct the partition if that is wrong."
)
_SXID_FIX = (
    "Drain and reboot the node, which resets its switches. If the error comes back, send `nvidia-bug-report.sh`'s "
    "output to the vendor."
)


def _health(name: str, what: str, severity: Severity, pending_for: float = 0) -> Symptom:
    return Symptom(name, what, "inspect", _HEALTH_FIX, severity, pending_for=pending_for)


# NVML's health mask has two bits for each of these, at this shift. They are 1 for true, 2 for false, 0 for unknown.
_HEALTH_FLAGS = {
    0: _health("fabric_bandwidth", "has reduced bandwidth on the NVLink fabric", "warning"),
    2: _health("fabric_route_recovery", "keeps waiting for a fabric route to recover", "warning", _START_SECONDS),
    4: _health("fabric_route_unhealthy", "has an unhealthy route on the NVLink fabric", "critical"),
    6: _health("fabric_timeout_recovery", "keeps recovering from a fabric timeout", "warning", _START_SECONDS),
}
# Four bits name a wrong configuration. They are 0 for unknown and 1 for none.
_CONFIGURATION_SHIFT = 8
_WRONG_CONFIGURATIONS = {
    2: "a wrong system GUID",
    3: "a wrong chassis serial number",
    4: "no partition",
    5: "too few NVLinks",
    6: "incompatible firmware",
    7: "an invalid location",
    8: "an invalid GPU state",
}
_SUMMARIES: dict[int | None, Symptom] = {
    2: _health("fabric_unhealthy", "reports that the NVLink fabric is unhealthy", "critical"),
    3: _health("fabric_bandwidth", "reports that the NVLink fabric has limited capacity", "warning"),
}


class _Registration(Struct, frozen=True):
    """A GPU's last known place on the fabric, kept so that a reading that goes unknown resolves nothing."""

    state: int
    status: int | None
    mask: int | None
    summary: int | None

    def symptoms(self) -> Iterator[Symptom]:
        if self.state != FABRIC_COMPLETED:
            what = "has not joined the NVLink fabric, so CUDA programs cannot start on it"
            yield Symptom("fabric_not_joined", what, "inspect", _MANAGER_FIX, pending_for=_START_SECONDS)
            return
        if self.status not in _STATUS_IS_FINE:
            what = f"failed to join the NVLink fabric, with NVML's error {self.status}"
            yield Symptom("fabric_join_failed", what, "inspect", _MANAGER_FIX)
        mask = self.mask or 0
        details = [symptom for shift, symptom in _HEALTH_FLAGS.items() if mask >> shift & 0x3 == 1]
        if (code := mask >> _CONFIGURATION_SHIFT & 0xF) > 1:
            what = f"is wrongly set up on the NVLink fabric: {_WRONG_CONFIGURATIONS.get(code, f'reason {code}')}"
            details.append(_health("fabric_configuration", what, "critical"))
        yield from details
        # The summary adds nothing unless it is graver than the details. It is so during a recovery too, which may end.
        summary = _SUMMARIES.get(self.summary)
        if summary and all(SEVERITY_RANK[summary.severity] > SEVERITY_RANK[detail.severity] for detail in details):
            yield structs.replace(summary, pending_for=_START_SECONDS if details else 0)


class _SwitchError(Struct):
    sxid: Sxid
    last_at: float
    count: int = 0

    def symptom(self, now: float) -> Symptom:
        sxid, ago = self.sxid, format_duration(now - self.last_at)
        return Symptom(
            f"sxid_{sxid.code}",
            f"reported SXid {sxid.code}, {'a fatal error' if sxid.fatal else 'an error that it recovered from'}",
            "reboot",
            _SXID_FIX if sxid.fatal else "Nothing is needed unless jobs fail or it keeps happening.",
            "critical" if sxid.fatal else "info",
            detail=f"It came {counted(self.count, 'time')}, last {ago} ago. The kernel log says: {sxid.message}",
            subject=f"The NVSwitch at {sxid.switch}",
        )


class _State(Struct):
    boot_id: str | None = None
    registrations: dict[str, _Registration] = {}
    manager_running: bool | None = None
    errors: list[_SwitchError] = []
    pids_at_fault: set[int] = set()
    worked_for: float = 0  # by new programs, since the last fatal SXid


class FabricFault(Detector[_State]):
    name = "fabric_fault"
    kinds = ("fabric_fault",)
    state_type = _State

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        snapshot = attributed.snapshot
        if snapshot.boot_id and snapshot.boot_id != self.state.boot_id:
            self.state = _State(snapshot.boot_id)
        self._update_switch_errors(attributed)
        if not snapshot.gpus:
            return Evaluation(unknown={(self.name, None)})
        self._update_registrations(attributed)
        of_node = [*self._manager_symptoms(), *(error.symptom(attributed.moment.now) for error in self.state.errors)]
        of_gpus = [
            (gpu, symptoms)
            for gpu in snapshot.gpus
            if not gpu.fault and gpu.uuid in self.state.registrations
            if (symptoms := list(self.state.registrations[gpu.uuid].symptoms()))
        ]
        is_shared = len(of_gpus) > max(len(snapshot.gpus) / 2, 1) or any(s.severity == "critical" for s in of_node)
        if is_shared:
            of_node, of_gpus = [*of_node, *_merged(of_gpus)], []
        conditions = [symptoms_condition(self.name, f"GPU {gpu.index}", [gpu], symptoms) for gpu, symptoms in of_gpus]
        if of_node:  # it names every GPU, so that its identity does not change as the fault spreads
            conditions.append(symptoms_condition(self.name, "The node", snapshot.gpus, of_node))
        return Evaluation(conditions)

    def _update_registrations(self, attributed: AttributedSnapshot) -> None:
        state, earlier = self.state, self.state.registrations
        state.registrations = {
            gpu.uuid: earlier[gpu.uuid]
            if gpu.fabric_state is None
            else _Registration(gpu.fabric_state, gpu.fabric_status, gpu.fabric_health_mask, gpu.fabric_health_summary)
            for gpu in attributed.snapshot.gpus
            if not gpu.mig_enabled and (gpu.fabric_state is not None or gpu.uuid in earlier)  # MIG turns NVLink off
        }
        if attributed.snapshot.fabric_manager_running is not None:
            state.manager_running = attributed.snapshot.fabric_manager_running

    def _manager_symptoms(self) -> Iterator[Symptom]:
        if self.state.manager_running is False:
            # Since Hopper, GPUs that have joined the fabric go on working until their next reset.
            have_joined = {one.state for one in self.state.registrations.values()} == {FABRIC_COMPLETED}
            effect = "a GPU that is reset cannot rejoin the fabric" if have_joined else "new CUDA programs cannot start"
            what = f"has NVSwitches and no running fabric manager, so {effect}"
            severity: Severity = "warning" if have_joined else "critical"
            yield Symptom("fabric_manager_missing", what, "inspect", _MANAGER_FIX, severity, pending_for=_START_SECONDS)

    def _update_switch_errors(self, attributed: AttributedSnapshot) -> None:
        state, snapshot, now = self.state, attributed.snapshot, attributed.moment.now
        if state.errors and any(has_new_work(gpu, state.pids_at_fault) for gpu in snapshot.gpus):
            state.worked_for += attributed.moment.observed
        is_repaired = state.worked_for >= REPAIRED_AFTER_WORK_SECONDS
        errors = {
            (error.sxid.switch, error.sxid.code, error.sxid.fatal): error
            for error in state.errors
            if (not is_repaired if error.sxid.fatal else now - error.last_at < NOTICE_SECONDS)
        }
        for sxid in snapshot.sxids:
            error = errors.setdefault((sxid.switch, sxid.code, sxid.fatal), _SwitchError(sxid, now))
            error.sxid, error.last_at, error.count = sxid, now, error.count + 1
            if sxid.fatal:
                state.pids_at_fault, state.worked_for = pids_on(snapshot.gpus), 0
        state.errors = sorted(errors.values(), key=lambda error: not error.sxid.fatal)[:_MAX_SXIDS]


def _merged(of_gpus: list[tuple[Gpu, list[Symptom]]]) -> Iterator[Symptom]:
    """Each symptom once, with the GPUs that have it as its subject."""
    indices: dict[Symptom, list[int]] = {}
    for gpu, symptoms in of_gpus:
        for symptom in symptoms:
            indices.setdefault(symptom, []).append(gpu.index)
    for symptom, shared_by in indices.items():
        yield structs.replace(symptom, subject=f"{'Each of ' * (len(shared_by) > 1)}{named('GPU', shared_by)}")
