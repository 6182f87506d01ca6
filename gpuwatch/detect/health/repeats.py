"""Turns a mild Xid that keeps coming back to one card into one lasting symptom."""

from msgspec import Struct

from gpuwatch.detect.health.symptoms import Symptom
from gpuwatch.knowledge.xids import Xid
from gpuwatch.text import format_duration

# One error is often logged several times, for each channel and process that it hit.
_SAME_OCCASION_WITHIN_SECONDS = 300
# Any card may have a contained memory error, and two can be chance.
_MIN_OCCASIONS = 3
# Repeats end after this long without one. A reboot does not end them, since these codes ask for none.
_QUIET_SECONDS = 7 * 86400

_FIX = (
    "Drain the GPU and test it with `dcgmi diag -r 3`. If it fails, send the output of `gpuwatch cards {card}` to the "
    "vendor."
)


class Repeats(Struct):
    first_at: float
    last_at: float
    occasion_at: float  # when the latest occasion began
    count: int = 0
    occasions: int = 1

    def add(self, now: float) -> None:
        if now - self.occasion_at >= _SAME_OCCASION_WITHIN_SECONDS:
            self.occasions, self.occasion_at = self.occasions + 1, now
        self.count, self.last_at = self.count + 1, now

    def is_over(self, now: float) -> bool:
        return now - self.last_at >= _QUIET_SECONDS

    def symptom(self, entry: Xid, card: str, detail: str | None) -> Symptom | None:
        """`card` is its serial number or UUID. Returns None while the repeats are too few to be a pattern."""
        if self.occasions < _MIN_OCCASIONS:
            return None
        span = format_duration(self.last_at - self.first_at)
        what = f"keeps reporting Xid {entry.code}, {entry.meaning}: {self.count} times in {span}"
        fix = _FIX.format(card=card)
        return Symptom(f"xid_{entry.code}", what, "inspect", fix, "warning", entry.confidence, detail, recurring=True)
