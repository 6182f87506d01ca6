"""The record that is kept for each card: what it is, where it has been, and what has gone wrong with it."""

from msgspec import Struct

from gpuwatch.model.finding import NextAction, Severity
from gpuwatch.model.maintenance import Maintenance, SchedulerDrain
from gpuwatch.model.verdict import Verdict

# The fields of `Gpu` that a card counts for life, with their names for people.
LIFETIME_COUNTERS = {
    "lifetime_ecc_corrected": "Corrected ECC errors",
    "lifetime_ecc_uncorrected": "Uncorrected ECC errors",
    "lifetime_sram_uncorrected": "Uncorrected SRAM errors",
    "sram_threshold_exceeded": "SRAM threshold exceeded",
    "remapped_rows_corrected": "Rows remapped for corrected errors",
    "remapped_rows_uncorrected": "Rows remapped for uncorrected errors",
    "banks_without_spare_rows": "Banks without a spare row",
    "row_remap_pending": "Row remapping pending",
    "row_remap_failed": "Row remapping failed",
    "retired_pages_corrected": "Pages retired for corrected errors",
    "retired_pages_uncorrected": "Pages retired for uncorrected errors",
    "page_retirement_pending": "Page retirement pending",
}


class CardLocation(Struct, frozen=True, kw_only=True, gc=False):
    node: str
    gpu: int  # its latest index there
    slot: str | None = None
    pci_bus_id: str | None = None
    first_seen: float
    last_seen: float


class Card(Struct, frozen=True, kw_only=True):
    """Each value is the last that was known, so a card that can no longer be read keeps them."""

    uuid: str
    name: str | None = None
    serial: str | None = None
    part_number: str | None = None
    vbios_version: str | None = None
    driver_version: str | None = None
    counters: dict[str, int | bool] = {}  # those of LIFETIME_COUNTERS that the card reports
    locations: tuple[CardLocation, ...]  # the earliest first, and never empty


class JobHit(Struct, frozen=True):
    id: str
    user: str | None


class CardFault(Struct, frozen=True, kw_only=True):
    """What outlasts an alert about one card. The text is from the alert at its most severe."""

    alert_id: str
    revision: int
    uuid: str
    node: str
    gpu: int
    kind: str
    severity: Severity
    symptoms: tuple[str, ...]  # all that it ever had
    summary: str
    evidence: tuple[str, ...]
    next_action: NextAction | None = None
    driver_version: str | None = None
    started_at: float
    ended_at: float | None = None
    jobs: tuple[JobHit, ...] = ()


class XidEvent(Struct, frozen=True, kw_only=True):
    """One sample's Xids of one code on one card."""

    uuid: str
    code: int
    time: float
    count: int = 1


class XidTotal(Struct, frozen=True, kw_only=True):
    code: int
    meaning: str
    count: int
    first_at: float
    last_at: float


class FaultPattern(Struct, frozen=True, kw_only=True):
    """Every time that one card has had one symptom."""

    symptom: str
    title: str
    severity: Severity  # of the worst alert that had it
    count: int  # of the Xids themselves for an Xid, and otherwise of the alerts
    first_at: float
    last_at: float


class CardSummary(Card, frozen=True, kw_only=True):
    verdict: Verdict | None  # null once the card has left its last node
    patterns: tuple[FaultPattern, ...]  # the worst and most frequent first


class CardHistory(CardSummary, frozen=True, kw_only=True):
    faults: tuple[CardFault, ...]  # the latest first, and at most 200
    xids: tuple[XidTotal, ...]


class CardMatches(Struct, frozen=True, kw_only=True):
    now: float
    cards: list[CardHistory]  # several where the GPUs of one board share its serial number
    counter_titles: dict[str, str]


class UnhealthyNode(Struct, frozen=True, kw_only=True):
    name: str
    verdict: Verdict
    maintenance: Maintenance | None
    scheduler_drain: SchedulerDrain | None
    jobs: int | None  # that are on its GPUs now; null while it is not reporting


class CardList(Struct, frozen=True, kw_only=True):
    now: float
    nodes: list[UnhealthyNode]  # those to be drained, and then those that are degraded
    cards: list[CardSummary]
    next: str | None
    total: int  # of the cards on record, whatever the filters
    total_with_faults: int
