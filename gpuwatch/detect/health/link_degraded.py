"""`link_degraded`: a PCIe, NVLink or network link that is down, slow or counting errors.

Each GPU has one finding for its links, and the node has one for its ports.
"""

from collections.abc import Iterator

from msgspec import Struct, field

from gpuwatch.detect.base import Detector
from gpuwatch.detect.health.gpu_links import GpuLinks
from gpuwatch.detect.health.link_history import WINDOW_SECONDS, ErrorCounter, Level
from gpuwatch.detect.health.symptoms import Symptom, symptoms_condition
from gpuwatch.model.attributed import AttributedSnapshot, Moment
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.network import Port
from gpuwatch.text import format_duration

# Ports are read every 30 s, and wait for the subnet manager after a boot, so a fall must show in three readings.
_PORT_PENDING_SECONDS = 75
# Moving a cable takes a port down once or twice, so it flaps only if it goes down this often after the first time.
_FLAPPING_AT_TIMES_DOWN = 2
# A sound link may have a few symbol errors within the window, and a bad cable has thousands.
_MAX_PORT_ERRORS = 100
# A card or adapter that is gone this long was taken out. An adapter may also have moved into a container.
_FORGOTTEN_AFTER_SECONDS = 24 * 3600


class _PortRecord(Struct, omit_defaults=True):
    roce: bool = False
    up: Level = field(default_factory=Level)
    rate: Level = field(default_factory=Level)
    times_down: ErrorCounter = field(default_factory=ErrorCounter)
    errors: ErrorCounter = field(default_factory=ErrorCounter)

    def update(self, port: Port, moment: Moment) -> None:
        self.roce = port.roce
        self.up.update(None if port.up is None else int(port.up), moment.observed)
        self.rate.update(port.gigabits_per_second if port.up else None, moment.observed)
        self.times_down.update(port.times_down, moment.now, moment.after_gap)
        self.errors.update(port.errors, moment.now, moment.after_gap)

    def symptoms(self, name: str) -> Iterator[Symptom]:
        if not self.up.best:
            return
        subject, window = f"{'RoCE' if self.roce else 'InfiniBand'} port {name}", format_duration(WINDOW_SECONDS)
        fix = (
            f"Look at `ibstat {name.replace(':', ' ')}`. Reseat or replace the port's cable and transceiver, and "
            "check its port on the switch."
        )

        def warning(symptom: str, what: str, pending_for: float = 0) -> Symptom:
            return Symptom(symptom, what, "inspect", fix, "warning", pending_for=pending_for, subject=subject)

        if self.up.has_fallen:
            what = "was up, and is now down"
            yield Symptom("port_down", what, "inspect", fix, pending_for=_PORT_PENDING_SECONDS, subject=subject)
        elif self.rate.has_fallen:
            what = f"runs at {self.rate.latest:g} Gb/s, where it used to run at {self.rate.best:g}"
            yield warning("port_slow", what, _PORT_PENDING_SECONDS)
        if count := self.times_down.increase(_FLAPPING_AT_TIMES_DOWN):
            yield warning("port_flapping", f"has gone down {count:,} times in the last {window}")
        if count := self.errors.increase(_MAX_PORT_ERRORS):
            yield warning("port_errors", f"has counted {count:,} link errors in the last {window}")


class _State(Struct):
    gpus: dict[str, GpuLinks] = {}
    ports: dict[str, _PortRecord] = {}
    last_seen: dict[str, float] = {}  # by a GPU's UUID or a port's name


class LinkDegraded(Detector[_State]):
    name = "link_degraded"
    kinds = ("link_degraded",)
    state_type = _State

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        conditions = [*self._gpu_conditions(attributed), *self._port_conditions(attributed)]
        state = self.state
        for name, seen_at in list(state.last_seen.items()):
            if attributed.moment.now - seen_at > _FORGOTTEN_AFTER_SECONDS and not attributed.moment.after_gap:
                del state.last_seen[name]
                if state.gpus.pop(name, None):  # its peers have lost their NVLinks to it for good
                    for peer in state.gpus.values():
                        peer.nvlinks = Level()
                state.ports.pop(name, None)
        return Evaluation(conditions)

    def _gpu_conditions(self, attributed: AttributedSnapshot) -> Iterator[Condition]:
        records, gpus = self.state.gpus, [gpu for gpu in attributed.snapshot.gpus if not gpu.fault]
        # A lost or missing card takes down the NVLinks that lead to it, and has an alert of its own.
        slots = {record.bus_id or uuid for uuid, record in records.items()}
        peers_are_up = len(gpus) == len(attributed.snapshot.gpus) and len(gpus) >= len(slots)
        has_switches = attributed.snapshot.fabric_manager_running is not None or any(gpu.fabric_state for gpu in gpus)
        may_lead_to_mig = not has_switches and any(gpu.mig_enabled for gpu in gpus)
        for gpu in gpus:
            if gpu.uuid not in records or (gpu.pci_bus_id and gpu.pci_bus_id != records[gpu.uuid].bus_id):
                records[gpu.uuid] = GpuLinks(gpu.pci_bus_id)
            records[gpu.uuid].update(gpu, attributed.moment, peers_are_up, may_lead_to_mig)
            self.state.last_seen[gpu.uuid] = attributed.moment.now
        for gpu in gpus:
            siblings = [records[other.uuid] for other in gpus if other is not gpu and other.name == gpu.name]
            if symptoms := list(records[gpu.uuid].symptoms(gpu, siblings)):
                yield symptoms_condition(self.name, f"GPU {gpu.index}", [gpu], symptoms)

    def _port_conditions(self, attributed: AttributedSnapshot) -> Iterator[Condition]:
        records = self.state.ports
        for port in attributed.snapshot.ports:
            name = port.name
            (records.get(name) or records.setdefault(name, _PortRecord())).update(port, attributed.moment)
            self.state.last_seen[name] = attributed.moment.now
        if symptoms := [symptom for name, record in records.items() for symptom in record.symptoms(name)]:
            yield symptoms_condition(self.name, "The node", [], symptoms)
