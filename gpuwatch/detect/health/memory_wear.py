"""The symptoms of a card's memory that its counters and flags show."""

from collections.abc import Iterator, Mapping

from gpuwatch.detect.health.symptoms import Symptom
from gpuwatch.knowledge.xids import action_for
from gpuwatch.text import counted

# The fields of `Gpu` that `wear_symptoms` reads.
WEAR_READINGS = (
    "row_remap_failed",
    "row_remap_pending",
    "remapped_rows_corrected",
    "remapped_rows_uncorrected",
    "banks_without_spare_rows",
    "sram_threshold_exceeded",
    "page_retirement_pending",
    "retired_pages_corrected",
    "retired_pages_uncorrected",
)
# DCGM fails a card at 512 remapped rows. Three quarters of that leaves time to get another.
_MAX_REMAPPED_ROWS = 512
_WORN_AT_REMAPPED_ROWS = 384
# A card can retire about 64 pages, and DCGM fails it at 63.
_WORN_AT_RETIRED_PAGES = 60

_REPLACE_SOON = "Arrange a replacement: send `nvidia-bug-report.sh`'s output to the vendor."


def wear_symptoms(readings: Mapping[str, int], index: int) -> Iterator[Symptom]:
    def total(*names: str) -> int:
        return sum(readings.get(name, 0) for name in names)

    if total("row_remap_failed"):
        yield Symptom("row_remap_failed", "has bad memory that could not be remapped", "replace", action_for("service"))
    if total("sram_threshold_exceeded"):
        what = "has had more uncorrected errors in its on-chip memory (SRAM) than NVIDIA allows"
        yield Symptom("sram_threshold_exceeded", what, "replace", action_for("service"))
    if (rows := total("remapped_rows_corrected", "remapped_rows_uncorrected")) >= _WORN_AT_REMAPPED_ROWS:
        what = f"has remapped {rows} rows of bad memory, against a limit of {_MAX_REMAPPED_ROWS}"
        yield Symptom("remapping_used_up", what, "replace", _REPLACE_SOON, "warning")
    if banks := total("banks_without_spare_rows"):
        what = f"has {counted(banks, 'memory bank')} with no spare row left for the next error"
        yield Symptom("remapping_used_up", what, "replace", _REPLACE_SOON, "warning")
    if (pages := total("retired_pages_corrected", "retired_pages_uncorrected")) >= _WORN_AT_RETIRED_PAGES:
        what = f"has retired {pages} pages of bad memory, and can retire few more or none"
        yield Symptom("retirement_used_up", what, "replace", _REPLACE_SOON, "warning")
    for name, verb in (("row_remap_pending", "remapped"), ("page_retirement_pending", "retired")):
        if total(name):
            what = f"has bad memory that is {verb} only at its next reset"
            yield Symptom(name, what, "reset", action_for("reset", index), "warning")
