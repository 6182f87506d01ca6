"""Asks for more when a fault comes back after the reset or the reboot that it asked for."""

from typing import Literal

from msgspec import Struct, structs

from gpuwatch.knowledge.xids import action_for
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Finding, NextAction
from gpuwatch.model.kinds import traits_of
from gpuwatch.text import counted, format_duration

# A part that has worked this long was repaired, so its next fault is a new one.
_RETURNS_WITHIN_SECONDS = 7 * 86400

_FIXES: dict[NextAction, str] = {
    "reboot": "A reset has not helped. Drain and reboot the node.",
    "inspect": "A reboot has not helped. Keep the node drained, turn it off, and check the power, cooling and seating "
    "of the part. Test it with `dcgmi diag -r 3` before it takes jobs again.",
    "replace": f"Two reboots have not helped. {action_for('service')}",
}

_Repair = Literal["reset", "reboot"]


class _FaultHistory(Struct, omit_defaults=True):
    symptoms: tuple[str, ...]  # the worst first
    action: NextAction  # what is asked for now
    first_seen: float
    last_seen: float
    returns: int = 0
    reboots: int = 0  # how many of those returns followed a reboot
    returned_after: _Repair | None = None
    repair: _Repair | None = None  # what has been done since it was last seen

    def is_same(self, finding: Finding) -> bool:
        """Lesser symptoms do not count, since old wear accompanies every fault of a card."""
        return finding.symptoms[0] in self.symptoms or self.symptoms[0] in finding.symptoms

    def note_return(self, finding: Finding) -> None:
        self.returns, self.returned_after, self.repair = self.returns + 1, self.repair, None
        self.reboots += self.returned_after == "reboot"
        # A fault of several cards, or of none, points at no one part to replace.
        is_one_card = len(finding.gpu_uuids) == 1
        self.action = "replace" if self.reboots > 1 and is_one_card else "inspect" if self.reboots else "reboot"


class Escalation(Struct):
    """It is saved with the node's checkpoint, and so outlasts the reboot."""

    boot_id: str | None = None
    faults: dict[str, _FaultHistory] = {}  # by the finding's key
    held_since: dict[str, float] = {}  # likewise, within this boot

    def apply(self, attributed: AttributedSnapshot, evaluation: Evaluation) -> Evaluation:
        snapshot, now = attributed.snapshot, attributed.moment.now
        if snapshot.boot_id and snapshot.boot_id != self.boot_id:
            self.held_since = {}
            for fault in self.faults.values() if self.boot_id else ():
                fault.repair = "reboot"
            self.boot_id = snapshot.boot_id
        holding = {condition.finding.key for condition in evaluation.conditions if _asks_for_repair(condition.finding)}
        self.held_since = {key: self.held_since.get(key, now) for key in holding}
        readable = {gpu.uuid for gpu in snapshot.gpus if not gpu.fault}
        firing = {condition.finding.key: condition.finding for condition in evaluation.conditions}
        for key, fault in list(self.faults.items()):
            if snapshot.time - fault.last_seen > _RETURNS_WITHIN_SECONDS:
                del self.faults[key]
            elif fault.action == "reset" or fault.returns:
                # A reset is not visible as such. It shows as a fault that has gone from a card that can be read.
                kind, uuid, _ = key.split("|")
                has_gone = key not in holding and (key not in firing or fault.symptoms[0] not in firing[key].symptoms)
                is_known = uuid in readable and not {(kind, uuid), (kind, None)} & evaluation.unknown
                if has_gone and is_known:
                    fault.repair = fault.repair or "reset"
        if not holding:
            return evaluation
        conditions = [self._escalated(one, now, snapshot.time) for one in evaluation.conditions]
        return Evaluation(conditions, evaluation.unknown)

    def _escalated(self, condition: Condition, now: float, time: float) -> Condition:
        finding = condition.finding
        # Links train and drivers start for a while after a boot, which is not the fault's return.
        if finding.key not in self.held_since or now - self.held_since[finding.key] < condition.pending_for:
            return condition
        assert finding.next_action
        fault = self.faults.get(finding.key)
        if fault is None or not fault.is_same(finding):
            fault = self.faults[finding.key] = _FaultHistory(finding.symptoms, finding.next_action, time, time)
        elif fault.repair:
            fault.note_return(finding)
        fault.symptoms, fault.last_seen = finding.symptoms, time
        if not fault.returns:
            fault.action = finding.next_action
            return condition
        ago = format_duration(max(time - fault.first_seen, 0))
        history = f"It was first seen {ago} ago, and has come back {counted(fault.returns, 'time')} after a repair."
        escalated = structs.replace(
            finding,
            severity="critical",
            summary=f"{finding.summary} The fault came back after a {fault.returned_after}.",
            evidence=(history, *finding.evidence),
            fix=_FIXES[fault.action],
            next_action=fault.action,
        )
        return structs.replace(condition, finding=escalated)


def _asks_for_repair(finding: Finding) -> bool:
    """Only hardware escalates: a driver's mismatch that returns after a reboot is simply another upgrade."""
    return finding.next_action in ("reset", "reboot") and bool(finding.symptoms) and traits_of(finding.kind).hits_jobs
