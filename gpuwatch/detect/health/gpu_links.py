"""The symptoms of one GPU's PCIe link and NVLinks."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct, field

from gpuwatch.detect.health.link_history import WINDOW_SECONDS, ErrorCounter, Level
from gpuwatch.detect.health.symptoms import Symptom
from gpuwatch.knowledge.xids import action_for
from gpuwatch.model.attributed import Moment
from gpuwatch.model.finding import Severity
from gpuwatch.model.gpu import Gpu
from gpuwatch.text import counted, format_duration, named

# Light work, such as a desktop's, can leave a card in a low power state with a slow link.
_WORKING_AT_PERCENT = 30
# Utilization lags the link by a second or so, so the generation must stay low through this much work.
_LOW_GENERATION_AFTER_WORK_SECONDS = 60
# Desktop and laptop cards may also narrow their link when they idle. Data-centre cards do not.
_NARROWS_WHEN_IDLE = re.compile(r"GeForce|RTX|Quadro|TITAN")
# Utilization is a share of time, so at its idle clock such a card shows 40% for drawing a desktop.
_IDLE_BELOW_CLOCK_RATIO = 0.5
# Widths and NVLinks are read every 30 s, and links retrain during a reset, so a fall must show in two readings.
_FALL_PENDING_SECONDS = 45
# With the slot's width unknown, one wider card proves nothing: many boards have one wide slot and one narrow.
_MIN_SIBLINGS_WITHOUT_SLOT = 2


class _ErrorLimit(NamedTuple):
    errors: int  # within WINDOW_SECONDS
    noun: str


# By the field of `Gpu`, which is also the symptom's name. DCGM fails an NVLink at its first replay or recovery, and
# at 100 CRC errors a second. A few replays are allowed here, since they cost a job nothing.
_NVLINK_LIMITS = {
    "nvlink_recoveries": _ErrorLimit(1, "NVLink recoveries"),
    "nvlink_replays": _ErrorLimit(20, "NVLink replays"),
    "nvlink_crc_errors": _ErrorLimit(100 * WINDOW_SECONDS, "NVLink CRC errors"),
}
# PCIe allows one bad bit in 10**12, from which DCGM too derives its limit. That is 307 replays for Gen5 x16.
_PCIE_BIT_ERROR_RATE = 1e-12
_GEN1_BITS_PER_SECOND = 2.5e9
_GEN3_BITS_PER_SECOND = 8e9  # each later generation doubles it
_USUAL_GENERATION, _USUAL_WIDTH = 4, 16

_RESEAT_FIX = (
    "Drain the node, turn it off, and reseat the card and its riser. `sudo lspci -vv -s {bus}` shows the link "
    "under LnkCap and LnkSta. If it stays so, check the slot's setting in the BIOS, and try the card in another slot."
)


class GpuLinks(Struct, omit_defaults=True):
    """What is remembered of one card in one slot. It outlasts a reboot, which is when links most often train badly."""

    bus_id: str | None = None
    slot_width: int | None = None
    width: Level = field(default_factory=Level)
    generation: Level = field(default_factory=Level)  # while the card works
    worked_at_generation_for: float = 0
    nvlinks: Level = field(default_factory=Level)
    errors: dict[str, ErrorCounter] = {}

    def update(self, gpu: Gpu, moment: Moment, peers_are_up: bool, may_lead_to_mig: bool) -> None:
        seconds, self.slot_width = moment.observed, gpu.pcie_slot_width or self.slot_width
        is_working = _is_working(gpu)
        if is_working or (gpu.pcie_width or 0) >= self.width.best or not _NARROWS_WHEN_IDLE.search(gpu.name or ""):
            self.width.update(gpu.pcie_width, seconds)
        # An idle card lowers its generation to save power, so a reading at idle counts only if it is higher.
        if gpu.pcie_generation and (is_working or gpu.pcie_generation > (self.generation.latest or 0)):
            is_same = gpu.pcie_generation == self.generation.latest
            self.worked_at_generation_for = self.worked_at_generation_for + seconds if is_same else 0
            self.generation.update(gpu.pcie_generation, seconds)
        if gpu.mig_enabled or may_lead_to_mig:  # MIG turns a card's NVLinks off, at both of their ends
            self.nvlinks = Level()
        elif peers_are_up:
            self.nvlinks.update(gpu.nvlinks_up, seconds)
        for name in ("pcie_replays", *_NVLINK_LIMITS):
            if (count := getattr(gpu, name)) is not None or name in self.errors:
                counter = self.errors.get(name) or self.errors.setdefault(name, ErrorCounter())
                counter.update(count, moment.now, moment.after_gap)

    def symptoms(self, gpu: Gpu, siblings: Sequence["GpuLinks"]) -> Iterator[Symptom]:
        """`siblings` are the node's other cards of the same model."""
        yield from self._nvlink_symptoms(gpu, [sibling.nvlinks.best for sibling in siblings])
        widths = [sibling.width.best for sibling in siblings]
        is_judged = self.generation.latest is not None or not _NARROWS_WHEN_IDLE.search(gpu.name or "")
        if is_judged and (short := _shortfall(self.width, gpu.pcie_max_width, self.slot_width, widths)):
            what = f"has a PCIe link of x{self.width.latest:.0f}, where {short.reason} x{short.expected:.0f}"
            yield _pcie_symptom(gpu, "pcie_width", what, short.severity, _FALL_PENDING_SECONDS)
        if self.worked_at_generation_for >= _LOW_GENERATION_AFTER_WORK_SECONDS:
            # NVML's maximum generation already allows for the slot. A sibling that has never worked shows nothing.
            most, generations = gpu.pcie_max_generation, [s.generation.best for s in siblings if s.generation.best > 1]
            if short := _shortfall(self.generation, most, most, generations):
                what = f"works with its PCIe link at Gen{self.generation.latest:.0f}, "
                what += f"where {short.reason} Gen{short.expected:.0f}"
                # Gen1 is the idle speed, which nobody chooses for work.
                yield _pcie_symptom(
                    gpu, "pcie_generation", what, "warning" if self.generation.latest == 1 else short.severity
                )
        if "pcie_replays" in self.errors and (count := self.errors["pcie_replays"].increase(_replay_limit(gpu))):
            yield _pcie_symptom(gpu, "pcie_replays", _counted_lately(count, "PCIe replays"), "warning")

    def _nvlink_symptoms(self, gpu: Gpu, siblings: Sequence[float]) -> Iterator[Symptom]:
        if self.nvlinks.has_fallen:
            yield Symptom(
                "nvlink_down",
                f"has {self.nvlinks.latest:.0f} of its {counted(int(self.nvlinks.best), 'NVLink')} up",
                "reset",
                action_for("reset", gpu.index),
                detail=f"Inactive: {named('link', gpu.inactive_nvlinks)}." if gpu.inactive_nvlinks else None,
                pending_for=_FALL_PENDING_SECONDS,
            )
        elif self.nvlinks.latest and (short := _shortfall(self.nvlinks, int(max(siblings, default=0)), None, siblings)):
            # The links may have failed before gpuwatch first saw the card, or may never have been connected.
            what = f"has {counted(int(self.nvlinks.latest), 'NVLink')} up, where {short.reason} {short.expected:.0f}"
            yield Symptom("nvlink_down", what, "inspect", action_for("links"), "info", "medium")
        for name, limit in _NVLINK_LIMITS.items():
            if name in self.errors and (count := self.errors[name].increase(limit.errors)):
                fix = (
                    f"Find the link with `nvidia-smi nvlink --errorcounters -i {gpu.index}`. Then drain the node, "
                    "and have the card and its NVLink bridge or cable reseated."
                )
                yield Symptom(name, _counted_lately(count, limit.noun), "inspect", fix, "warning")


def _is_working(gpu: Gpu) -> bool:
    if (gpu.utilization or gpu.sm_activity or 0) < _WORKING_AT_PERCENT:
        return False
    if gpu.sm_clock_mhz and gpu.max_sm_clock_mhz and _NARROWS_WHEN_IDLE.search(gpu.name or ""):
        return gpu.sm_clock_mhz >= gpu.max_sm_clock_mhz * _IDLE_BELOW_CLOCK_RATIO
    return True


class _Shortfall(NamedTuple):
    expected: float
    reason: str  # reads on with the expected value
    severity: Severity = "warning"


def _shortfall(level: Level, card: int | None, slot: int | None, siblings: Sequence[float]) -> _Shortfall | None:
    """Why a width or generation is lower than it should be. `card` and `slot` are the most that each supports."""
    limit = min(filter(None, (card, slot)), default=level.best)
    if level.latest is None or level.latest >= limit:
        return None
    if level.has_fallen:
        return _Shortfall(min(level.best, limit), "it used to have")
    better = [value for value in siblings if value > level.latest]
    if len(better) >= max(len(siblings) / 2, 1 if slot else _MIN_SIBLINGS_WITHOUT_SLOT):
        return _Shortfall(min(*better, limit), "the node's other cards have")
    # A riser or a BIOS setting can lower a link on purpose, which is the likely cause if siblings are as low.
    if slot and (not siblings or level.latest == 1):
        return _Shortfall(limit, "the card and its slot support", "info")
    return None


def _replay_limit(gpu: Gpu) -> float:
    generation = gpu.pcie_max_generation or _USUAL_GENERATION
    lane = _GEN1_BITS_PER_SECOND * generation if generation < 3 else _GEN3_BITS_PER_SECOND * 2 ** (generation - 3)
    return float(lane * (gpu.pcie_max_width or _USUAL_WIDTH) * _PCIE_BIT_ERROR_RATE * WINDOW_SECONDS)


def _counted_lately(count: int, noun: str) -> str:
    return f"has counted {count:,} {noun} in the last {format_duration(WINDOW_SECONDS)}"


def _pcie_symptom(gpu: Gpu, name: str, what: str, severity: Severity, pending_for: float = 0) -> Symptom:
    fix = _RESEAT_FIX.format(bus=(gpu.pci_bus_id or "BUS").removeprefix("0000").lower())
    return Symptom(
        name, what, "inspect", fix, severity, "low" if severity == "info" else "high", pending_for=pending_for
    )
