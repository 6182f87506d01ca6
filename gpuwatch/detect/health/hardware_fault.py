"""`hardware_fault`: a card that is lost, hangs or reports errors of its own, or a driver that has gone.

All of one card's symptoms make one finding, since one failure usually shows as several.
"""

from msgspec import Struct

from gpuwatch.detect.base import Detector, subject
from gpuwatch.detect.health.card_record import CardRecord, Symptom
from gpuwatch.detect.lookups import bystanders
from gpuwatch.knowledge.xids import action_for
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import SEVERITY_RANK, Bystander, Finding
from gpuwatch.model.gpu import Gpu
from gpuwatch.text import counted

# A card that stays away this long was taken out on purpose.
_REMOVED_AFTER_SECONDS = 24 * 3600
# Without persistence mode, a driver with many cards takes a good part of a minute to start.
_DRIVER_START_SECONDS = 60
_VANISHED_PENDING_SECONDS = 10
# The agent may start before the driver at boot, and an upgrade unloads the driver for a while.
_DRIVER_ABSENT_SECONDS = 120

_READ_THE_LOG = "Look for the cause with `dmesg | grep NVRM`."
_UNREADABLE_FIX = (
    f"{_READ_THE_LOG} If `nvidia-smi` fails on the host too, drain and reboot the node. If it works there and "
    "gpuwatch runs in a container, the container has lost its GPUs: recreate it."
)
# A card also vanishes from a container that loses access to it, so the fix checks the host before it advises a reboot.
_VANISHED = Symptom(
    "has vanished from the driver's list",
    "If `nvidia-smi -L` on the host still lists it, gpuwatch has lost its access: check the device file's mode and "
    f"the agent's device cgroup. Otherwise: {action_for('reboot')}",
    confidence="medium",
    pending_for=_VANISHED_PENDING_SECONDS,
)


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
            self.state.boot_id = snapshot.boot_id
        missing = self._missing(attributed)
        # A version mismatch is no outage here: after a driver upgrade, the running collector can still read the cards.
        if not snapshot.gpus or (snapshot.driver_problem and snapshot.driver_problem.reason != "version_mismatch"):
            return _without_gpus(attributed, len(missing))
        for gpu in snapshot.gpus:
            card = cards.get(gpu.uuid) or cards.setdefault(gpu.uuid, CardRecord(gpu.index))
            card.update(attributed, gpu, self.settings.health.ignore_xids)
            if symptoms := [*_unreadable(gpu), *card.symptoms(attributed.moment.now)]:
                evaluation.conditions.append(
                    _condition(gpu.uuid, card, symptoms, bystanders(attributed, gpu.allocations))
                )
        for uuid in missing:
            if cards[uuid].index in snapshot.denied_gpus:
                evaluation.unknown.add(("hardware_fault", uuid))
            else:
                symptoms = [_VANISHED, *cards[uuid].symptoms(attributed.moment.now)]
                evaluation.conditions.append(_condition(uuid, cards[uuid], symptoms, ()))
        return evaluation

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
        return [Symptom("is lost: it has fallen off the bus or stopped answering", action_for("reboot"))]
    if gpu.fault == "reset_required":
        return [Symptom("cannot be used until it is reset", action_for("reset", gpu.index))]
    what = {"hang": "hangs every call that reads it", "crash": "crashes the driver's library when it is read"}
    described = what.get(gpu.fault, "answers every reading with an error")
    return [Symptom(described, _UNREADABLE_FIX, confidence="medium")]


def _condition(uuid: str, card: CardRecord, symptoms: list[Symptom], at_risk: tuple[Bystander, ...]) -> Condition:
    worst, *others = sorted(symptoms, key=lambda symptom: (-SEVERITY_RANK[symptom.severity], symptom.pending_for))
    evidence = [worst.detail]
    for symptom in others:
        evidence += [f"It also {symptom.what}.", symptom.detail]
    evidence.append(f"The card is {uuid}{f', at PCI address {card.bus_id}' if card.bus_id else ''}.")
    finding = Finding(
        kind="hardware_fault",
        severity=worst.severity,
        confidence=worst.confidence,
        gpus=(card.index,),
        gpu_uuids=(uuid,),
        pids=(),
        users=(),
        job=None,
        summary=f"GPU {card.index} {worst.what}.",
        evidence=tuple(filter(None, evidence)),
        fix=worst.fix,
        at_risk=at_risk,
    )
    return Condition(finding, worst.pending_for)


def _without_gpus(attributed: AttributedSnapshot, had: int) -> Evaluation:
    """One finding for the node. A machine that never had GPUs has no problem, and other reasons have other kinds."""
    problem = attributed.snapshot.driver_problem
    reason = problem.reason if problem else "no_gpus"
    if reason == "hang":
        summary, pending_for = "The NVIDIA driver hangs, so no GPU can be read.", _DRIVER_START_SECONDS
        fix = f"{_READ_THE_LOG} If `nvidia-smi` hangs too, drain and reboot the node."
    elif reason == "no_driver" and had:
        summary = f"The NVIDIA driver is not loaded, on a node that had {counted(had, 'GPU')}."
        fix = "Run `modprobe nvidia`. After a kernel upgrade, `dkms status` shows whether the module was built for it."
        pending_for = _DRIVER_ABSENT_SECONDS
    elif reason == "no_gpus" and had:
        summary = f"The driver lists no GPUs, on a node that had {had}."
        fix, pending_for = _UNREADABLE_FIX, _DRIVER_START_SECONDS
    else:
        return Evaluation(unknown={("hardware_fault", None)} if had else set())
    finding = Finding(
        kind="hardware_fault",
        severity="critical",
        confidence="medium",
        **subject(attributed),
        summary=summary,
        evidence=(problem.message,) if problem else (),
        fix=fix,
    )
    return Evaluation([Condition(finding, pending_for)])
