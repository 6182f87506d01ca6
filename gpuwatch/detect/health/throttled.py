"""`throttled`: clocks held down by heat or by the power brake. Running into the power cap is normal, and silent."""

from msgspec import Struct

from gpuwatch.detect.base import Detector, subject
from gpuwatch.detect.lookups import bystanders
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Finding
from gpuwatch.model.gpu import (
    HARDWARE_SLOWDOWN,
    HARDWARE_THERMAL,
    HELD_DOWN_BY_HARDWARE,
    POWER_BRAKE,
    SOFTWARE_THERMAL,
    Gpu,
)
from gpuwatch.text import listed

_HEAT = SOFTWARE_THERMAL | HARDWARE_THERMAL
_NAMES = {
    HARDWARE_SLOWDOWN: "hardware slowdown",
    SOFTWARE_THERMAL: "software thermal slowdown",
    HARDWARE_THERMAL: "hardware thermal slowdown",
    POWER_BRAKE: "power brake",
}
# A card at its thermal limit flickers in and out of slowdown, so time without it undoes the count only slowly.
_RECOVERY = 0.5

_COOLING = "Check the card's fans, the airflow and the inlet temperature."
_POWER = "Check the power supplies and cables, and the BMC's event log (`ipmitool sel list`)."


class _Spell(Struct):
    seconds: float = 0
    reasons: int = 0  # all that were seen during it
    was_held: bool = True
    reported: bool = False


class _State(Struct):
    spells: dict[str, _Spell] = {}


class Throttled(Detector[_State]):
    name = "throttled"
    kinds = ("throttled",)
    state_type = _State

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        evaluation, earlier = Evaluation(), self.state.spells
        self.state.spells = {}
        for gpu in attributed.snapshot.gpus:
            spell = earlier.get(gpu.uuid)
            if gpu.clock_event_reasons is None:
                evaluation.unknown.add(("throttled", gpu.uuid))
            elif (spell := self._advance(spell, _reasons(gpu), attributed.moment.observed)) and spell.reported:
                evaluation.conditions.append(Condition(_finding(attributed, gpu, spell), clear_after=60))
            if spell:
                self.state.spells[gpu.uuid] = spell
        return evaluation

    def _advance(self, spell: _Spell | None, reasons: int, seconds: float) -> _Spell | None:
        needed = self.settings.health.throttle_after
        if spell is None:
            return _Spell(reasons=reasons, reported=not needed) if reasons else None
        # Only the time between two samples that agree is counted, so one blip proves nothing at any interval.
        if reasons and spell.was_held:
            spell.seconds = min(spell.seconds + seconds, needed)
        elif not reasons and not spell.was_held:
            spell.seconds -= _RECOVERY * seconds
        spell.reasons, spell.was_held = spell.reasons | reasons, bool(reasons)
        spell.reported = spell.reported or spell.seconds >= needed
        return spell if spell.seconds >= 0 else None


def _reasons(gpu: Gpu) -> int:
    # Some cards show the software slowdown whenever they idle, where it costs nobody anything.
    counted = HELD_DOWN_BY_HARDWARE if gpu.utilization == 0 else HELD_DOWN_BY_HARDWARE | SOFTWARE_THERMAL
    return (gpu.clock_event_reasons or 0) & counted


def _finding(attributed: AttributedSnapshot, gpu: Gpu, spell: _Spell) -> Finding:
    causes = [(_HEAT, "heat", _COOLING), (POWER_BRAKE, "the power brake", _POWER)]
    found = [(cause, fix) for bits, cause, fix in causes if spell.reasons & bits]
    found = found or [("a hardware slowdown, for heat or power", f"{_COOLING} {_POWER}")]
    evidence = [f"The driver reports {listed(name for bit, name in _NAMES.items() if spell.reasons & bit)}."]
    if gpu.sm_clock_mhz is not None:
        most = f" of {gpu.max_sm_clock_mhz:.0f}" if gpu.max_sm_clock_mhz else ""
        evidence.append(f"The SM clock is at {gpu.sm_clock_mhz:.0f}{most} MHz.")
    for part, celsius in (("GPU", gpu.temperature_celsius), ("memory", gpu.memory_temperature_celsius)):
        if celsius is not None:
            evidence.append(f"The {part} is at {celsius:.0f} °C.")
    return Finding(
        kind="throttled",
        severity="critical" if spell.reasons & HELD_DOWN_BY_HARDWARE else "warning",
        confidence="high",
        **subject(attributed, [gpu]),
        summary=f"GPU {gpu.index}'s clocks are held down by {listed(cause for cause, _ in found)}.",
        evidence=tuple(evidence),
        fix=" ".join(fix for _, fix in found),
        at_risk=bystanders(attributed, gpu.allocations),
    )
