"""`hardware_fault`: a card that is lost, hangs or reports errors of its own, or a driver that has gone.

All of one card's symptoms make one finding, since one failure usually shows as several.
"""

from msgspec import Struct, structs

from gpuwatch.detect.base import Detector
from gpuwatch.detect.health.card_record import CardRecord
from gpuwatch.detect.health.symptoms import Symptom, symptoms_condition
from gpuwatch.knowledge.blind_spots import MIN_DRIVER_ABSENT_SECONDS
from gpuwatch.knowledge.xids import action_for
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import NextAction, node_finding
from gpuwatch.model.gpu import Gpu
from gpuwatch.text import counted

# A card that stays away this long was taken out on purpose.
_REMOVED_AFTER_SECONDS = 24 * 3600
# Without persistence mode, a driver with many cards takes a good part of a minute to start.
_DRIVER_START_SECONDS = 60
_VANISHED_PENDING_SECONDS = 10

_READ_THE_LOG = "Look for the cause with `dmesg | grep NVRM`."
_UNREADABLE_FIX = (
    f"{_READ_THE_LOG} If `nvidia-smi` fails on the host too, drain and reboot the node. If it works there and "
    "gpuwatch runs in a container, the container has lost its GPUs: recreate it."
)
# A card also vanishes from a container that loses access to it, so the fix checks the host before it advises a reboot.
_VANISHED = Symptom(
    "vanished",
    "has vanished from the driver's list",
    "reboot",
    "If `nvidia-smi -L` on the host still lists it, gpuwatch has lost its access: check the device file's mode and "
    f"the agent's device cgroup. Otherwise: {action_for('reboot')}",
    confidence="medium",
    pending_for=_VANISHED_PENDING_SECONDS,
)
_NOT_BACK = Symptom(
    "missing_after_reboot",
    "did not come back when the node rebooted",
    "inspect",
    "See whether `lspci -d 10de:` lists the card, and look for the cause with `dmesg | grep NVRM`. Turn the node off "
    "and on, which a reboot does not do. If the card is still missing, have it reseated or replaced.",
    # The driver lists the cards one by one as it starts.
    pending_for=_DRIVER_START_SECONDS,
)
# The card that made the driver ask for a reboot may take this long to show its own fault.
_REBOOT_CAUSE_WAIT_SECONDS = 15


class _State(Struct):
    boot_id: str | None = None
    cards: dict[str, CardRecord] = {}


class HardwareFault(Detector[_State]):
    name = "hardware_fault"
    kinds = ("hardware_fault",)
    state_type = _State

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        snapshot, cards, evaluation = attributed.snapshot, self.state.cards, Evaluation()
        if snapshot.boot_id and snapshot.boot_id != self.state.boot_id:
            for card in cards.values() if self.state.boot_id else ():
                card.restarted()
                card.seen_since_boot = False
            self.state.boot_id = snapshot.boot_id
        missing = self._missing(attributed)
        # A version mismatch is no outage here: after a driver upgrade, the running collector can still read the cards.
        if not snapshot.gpus or (snapshot.driver_problem and snapshot.driver_problem.reason != "version_mismatch"):
            return _without_gpus(attributed, len(missing))
        symptoms: dict[str, list[Symptom]] = {}
        for gpu in snapshot.gpus:
            card = cards.get(gpu.uuid) or cards.setdefault(gpu.uuid, CardRecord(gpu.index))
            card.update(attributed, gpu, self.settings.health.ignore_xids)
            symptoms[gpu.uuid] = [*_unreadable(gpu), *card.symptoms(attributed.moment.now, gpu.uuid)]
        for uuid in missing:
            if cards[uuid].index in snapshot.denied_gpus:
                evaluation.unknown.add(("hardware_fault", uuid))
            else:
                absence = _VANISHED if cards[uuid].seen_since_boot else _NOT_BACK
                symptoms[uuid] = [absence, *cards[uuid].symptoms(attributed.moment.now, uuid)]
        if unexplained := self._add_requests(symptoms, attributed.moment.now):
            evaluation.conditions.append(symptoms_condition(self.name, "The node", snapshot.gpus, [unexplained]))
        evaluation.conditions += [_condition(uuid, cards[uuid], found) for uuid, found in symptoms.items() if found]
        return evaluation

    def _add_requests(self, symptoms: dict[str, list[Symptom]], now: float) -> Symptom | None:
        """Adds what the driver asks for to each card's symptoms, and returns a request that is no one card's.

        The driver asks for a reboot on every GPU at once, so that request goes only to the cards that have failed.
        """
        reboots: dict[str, Symptom] = {}
        for uuid, found in symptoms.items():
            if request := self.state.cards[uuid].request(now):
                if request.action == "reboot":
                    reboots[uuid] = request
                else:
                    found.append(request)
        if not reboots:
            return None
        request = next(iter(reboots.values()))
        failed = [uuid for uuid, found in symptoms.items() if any(map(_may_cause_reboot, found))]
        for uuid in failed or (reboots if len(symptoms) == 1 else ()):
            symptoms[uuid].append(reboots.get(uuid, request))
        if failed or len(symptoms) == 1:
            return None
        what = "must be rebooted: the driver asks for it, and no one card shows why"
        return structs.replace(request, what=what, pending_for=_REBOOT_CAUSE_WAIT_SECONDS)

    def _missing(self, attributed: AttributedSnapshot) -> list[str]:
        """The cards that were here and are not. Forgets those that were replaced or taken out."""
        cards, present = self.state.cards, {gpu.uuid: gpu for gpu in attributed.snapshot.gpus}
        missing = [uuid for uuid in cards if uuid not in present]
        for gpu in present.values():
            if missing and gpu.uuid not in cards:
                # A new card takes the place of one that has gone: in its slot, or anywhere on a cloud machine.
                replaced = next((uuid for uuid in missing if cards[uuid].bus_id == gpu.pci_bus_id), missing[0])
                missing.remove(replaced)
                del cards[replaced]
        for uuid in missing:
            cards[uuid].missing_for += attributed.moment.observed
            if cards[uuid].missing_for > _REMOVED_AFTER_SECONDS:
                del cards[uuid]
        return [uuid for uuid in missing if uuid in cards]


def _unreadable(gpu: Gpu) -> list[Symptom]:
    """The collector has confirmed a fault from a second process, so none of these waits."""
    if gpu.fault is None:
        return []
    if gpu.fault == "lost":
        return [
            Symptom("lost", "is lost: it has fallen off the bus or stopped answering", "reboot", action_for("reboot"))
        ]
    if gpu.fault == "reset_required":
        return [Symptom("reset_required", "cannot be used until it is reset", "reset", action_for("reset", gpu.index))]
    what = {"hang": "hangs every call that reads it", "crash": "crashes the driver's library when it is read"}
    described = what.get(gpu.fault, "answers every reading with an error")
    return [Symptom("unreadable", described, "reboot", _UNREADABLE_FIX, confidence="medium")]


def _may_cause_reboot(symptom: Symptom) -> bool:
    """Wear that a card has had for months does not explain why the driver asks for a reboot now."""
    if symptom.name.startswith("xid_"):
        return symptom.severity != "info" and not symptom.recurring
    return symptom.severity == "critical" and symptom.action != "replace"


def _condition(uuid: str, card: CardRecord, symptoms: list[Symptom]) -> Condition:
    facts = [uuid, card.serial and f"serial number {card.serial}", card.bus_id and f"at PCI address {card.bus_id}"]
    note = f"The card is {', '.join(filter(None, facts))}."
    return symptoms_condition("hardware_fault", f"GPU {card.index}", [Gpu(index=card.index, uuid=uuid)], symptoms, note)


def _without_gpus(attributed: AttributedSnapshot, had: int) -> Evaluation:
    """One finding for the node. A machine that never had GPUs has no problem, and other reasons have other kinds."""
    problem = attributed.snapshot.driver_problem
    reason = problem.reason if problem else "no_gpus"
    action: NextAction = "reboot" if reason == "hang" else "inspect"
    if reason == "hang":
        summary, pending_for = "The NVIDIA driver hangs, so no GPU can be read.", _DRIVER_START_SECONDS
        fix = f"{_READ_THE_LOG} If `nvidia-smi` hangs too, drain and reboot the node."
    elif reason == "no_driver" and had:
        summary = f"The NVIDIA driver is not loaded, on a node that had {counted(had, 'GPU')}."
        fix = "Run `modprobe nvidia`. After a kernel upgrade, `dkms status` shows whether the module was built for it."
        pending_for = MIN_DRIVER_ABSENT_SECONDS
    elif reason == "no_gpus" and had:
        summary = f"The driver lists no GPUs, on a node that had {had}."
        fix, pending_for = _UNREADABLE_FIX, _DRIVER_START_SECONDS
    else:
        return Evaluation(unknown={("hardware_fault", None)} if had else set())
    evidence, symptoms = [problem.message] if problem else [], ("driver_hang" if reason == "hang" else reason,)
    finding = node_finding(
        "hardware_fault", "critical", summary, evidence, fix, "medium", next_action=action, symptoms=symptoms
    )
    return Evaluation([Condition(finding, pending_for)])
