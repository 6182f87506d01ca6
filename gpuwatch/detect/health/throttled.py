"""`throttled`: clocks held down by heat or by the power brake. Running into the power cap is normal, and silent."""

from msgspec import Struct, field

from gpuwatch.detect.base import Detector, subject
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import Finding
from gpuwatch.model.gpu import (
    CLOCK_EVENTS,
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
# A card at its thermal limit goes in and out of slowdown, so a timer counts down more slowly than it counts up.
_COUNTDOWN_RATE = 0.5

_COOLING_FIX = "Check the card's fans, the airflow and the inlet temperature."
_POWER_FIX = "Check the power supplies and cables, and the BMC's event log (`ipmitool sel list`)."


class _Timer(Struct):
    """Counts up while a slowdown is on, and down while it is off."""

    seconds: float = 0
    was_on: bool = field(default=True, name="was_held")
    sustained: bool = field(default=False, name="reported")  # it has reached `health.throttle_after`

    def advance(self, is_on: bool, seconds: float, needed: float) -> bool:
        """Returns False once the slowdown is over."""
        # Only the time between two samples that agree is counted, so one sample proves nothing at any interval.
        if is_on and self.was_on:
            self.seconds = min(self.seconds + seconds, needed)
        elif not is_on and not self.was_on:
            self.seconds -= _COUNTDOWN_RATE * seconds
        self.was_on = is_on
        self.sustained = self.sustained or self.seconds >= needed
        return self.seconds >= 0


class _Slowdown(_Timer):
    """Times the slowdown as a whole, and each reason apart, so that a passing reason does not grade the alert."""

    timers: dict[int, _Timer] = {}  # by reason bit
    reasons: int = 0  # the bits that set the alert's severity and wording

    def update(self, reasons: int, seconds: float, needed: float) -> bool:
        """Returns False once the episode is over."""
        self.timers = {
            bit: timer for bit, timer in self.timers.items() if timer.advance(bool(reasons & bit), seconds, needed)
        }
        for bit in _NAMES:
            if reasons & bit:
                self.timers.setdefault(bit, _Timer(sustained=not needed))
        goes_on = self.advance(bool(reasons), seconds, needed)
        if sustained := sum(bit for bit, timer in self.timers.items() if timer.sustained):
            self.reasons = sustained
        elif self.sustained and not self.reasons:
            # The reasons took turns and none has lasted long enough alone, so the longest stands for them.
            longest = max((timer.seconds for timer in self.timers.values()), default=0)
            tied = sum(bit for bit, timer in self.timers.items() if timer.seconds == longest)
            self.reasons = tied & SOFTWARE_THERMAL or tied  # a tie is not enough to be critical
        return goes_on


class _State(Struct):
    episodes: dict[str, _Slowdown] = field(default_factory=dict, name="spells")


class Throttled(Detector[_State]):
    name = "throttled"
    kinds = ("throttled",)
    state_type = _State

    def observe(self, attributed: AttributedSnapshot) -> Evaluation:
        evaluation, earlier = Evaluation(), self.state.episodes
        self.state.episodes = {}
        for gpu in attributed.snapshot.gpus:
            episode = earlier.get(gpu.uuid)
            if gpu.clock_event_reasons is None:
                evaluation.unknown.add(("throttled", gpu.uuid))
            elif (episode := self._advance(episode, _reasons(gpu), attributed.moment.observed)) and episode.sustained:
                evaluation.conditions.append(Condition(_finding(attributed, gpu, episode), clear_after=60))
            if episode:
                self.state.episodes[gpu.uuid] = episode
        return evaluation

    def _advance(self, episode: _Slowdown | None, reasons: int, seconds: float) -> _Slowdown | None:
        if episode is None:
            if not reasons:
                return None
            episode, seconds = _Slowdown(), 0
        return episode if episode.update(reasons, seconds, self.settings.health.throttle_after) else None


def _reasons(gpu: Gpu) -> int:
    # Some cards show the software slowdown whenever they idle, where it costs nobody anything.
    counted = HELD_DOWN_BY_HARDWARE if gpu.utilization == 0 else HELD_DOWN_BY_HARDWARE | SOFTWARE_THERMAL
    return (gpu.clock_event_reasons or 0) & counted


def _finding(attributed: AttributedSnapshot, gpu: Gpu, episode: _Slowdown) -> Finding:
    causes = [(_HEAT, "heat", _COOLING_FIX), (POWER_BRAKE, "the power brake", _POWER_FIX)]
    found = [(cause, fix) for bits, cause, fix in causes if episode.reasons & bits]
    found = found or [("a hardware slowdown, for heat or power", f"{_COOLING_FIX} {_POWER_FIX}")]
    evidence = [f"The driver reports {listed(name for bit, name in _NAMES.items() if episode.reasons & bit)}."]
    if gpu.sm_clock_mhz is not None:
        most = f" of {gpu.max_sm_clock_mhz:.0f}" if gpu.max_sm_clock_mhz else ""
        evidence.append(f"The SM clock is at {gpu.sm_clock_mhz:.0f}{most} MHz.")
    for part, celsius in (("GPU", gpu.temperature_celsius), ("memory", gpu.memory_temperature_celsius)):
        if celsius is not None:
            evidence.append(f"The {part} is at {celsius:.0f} °C.")
    return Finding(
        kind="throttled",
        severity="critical" if episode.reasons & HELD_DOWN_BY_HARDWARE else "warning",
        confidence="high",
        **subject(attributed, [gpu]),
        summary=f"GPU {gpu.index}'s clocks are held down by {listed(cause for cause, _ in found)}.",
        evidence=tuple(evidence),
        fix=" ".join(fix for _, fix in found),
        next_action="inspect",
        symptoms=tuple(name for name, bit in CLOCK_EVENTS.items() if episode.reasons & bit),
    )
