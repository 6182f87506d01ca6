"""What is remembered about one card's health, and the symptoms that follow from it."""

from collections.abc import Collection, Iterator

from msgspec import Struct

from gpuwatch.knowledge.xids import Xid, action_for, xid
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.finding import Confidence, Severity
from gpuwatch.model.gpu import Gpu
from gpuwatch.text import counted, format_duration, shortened

_NOTICE_SECONDS = 3600  # an Xid that needs no repair is shown this long
# A reset is not always visible, but a card that runs new programs this long has had one, or did not need it.
_REPAIRED_AFTER_WORK_SECONDS = 600
_ECC_CRITICAL_SECONDS = 24 * 3600
MAX_MESSAGE_CHARS = 200  # of a kernel log line that is quoted as evidence
_MAX_XID_CODES = 16
_RECOVERY_ACTION_XID = 154


class Symptom(Struct, frozen=True):
    what: str  # completes "GPU 3 ..."
    fix: str
    severity: Severity = "critical"
    confidence: Confidence = "high"
    detail: str | None = None
    pending_for: float = 0


class _Event(Struct):
    count: int = 0
    last_at: float = 0
    message: str | None = None


class CardRecord(Struct):
    """Readings keep their last known value, so that one that goes unknown resolves nothing."""

    index: int
    bus_id: str | None = None
    missing_for: float = 0
    events: dict[int, _Event] = {}
    pids_at_fault: set[int] = set()
    worked_since: float = 0
    energy: float | None = None
    ecc_errors: int | None = None
    ecc_rose_at: float | None = None
    remap_pending: bool = False
    remap_failed: bool = False

    def restarted(self) -> None:
        """The node rebooted or the driver was loaded again, which is the repair that Xids ask for."""
        self.events, self.ecc_errors, self.ecc_rose_at, self.energy = {}, None, None, None

    def update(self, attributed: AttributedSnapshot, gpu: Gpu, ignored: Collection[int]) -> None:
        self.index, self.bus_id, self.missing_for = gpu.index, gpu.pci_bus_id or self.bus_id, 0
        # The energy counter restarts with the driver. It must halve, so that a small glitch is not taken for that.
        if gpu.energy_joules is not None and self.energy is not None and gpu.energy_joules < self.energy / 2:
            self.restarted()
        if gpu.energy_joules is not None:
            self.energy = gpu.energy_joules
        if gpu.ecc_uncorrected is not None:
            if self.ecc_errors is not None and gpu.ecc_uncorrected > self.ecc_errors:
                self.ecc_rose_at = attributed.moment.now
            elif self.ecc_errors and not gpu.ecc_uncorrected:
                self.restarted()
            self.ecc_errors = gpu.ecc_uncorrected
        if gpu.row_remap_pending is not None:
            self.remap_pending = gpu.row_remap_pending
        if gpu.row_remap_failed is not None:
            self.remap_failed = gpu.row_remap_failed
        if self.events:
            self._expire_events(attributed, gpu)
        if gpu.xids or gpu.xid_details:
            self._take_events(attributed, gpu, ignored)

    def _take_events(self, attributed: AttributedSnapshot, gpu: Gpu, ignored: Collection[int]) -> None:
        for code in gpu.xids:
            # Xid 154 is kept because its text, which may arrive later, says whether the card needs a repair.
            wanted = code not in ignored and (xid(code).blame == "card" or code == _RECOVERY_ACTION_XID)
            if wanted and (code in self.events or len(self.events) < _MAX_XID_CODES or xid(code).needs_repair):
                event = self.events.setdefault(code, _Event())
                event.count, event.last_at = event.count + 1, attributed.moment.now
                self.pids_at_fault, self.worked_since = {a.pid for a in gpu.allocations or ()}, 0
        for detail in gpu.xid_details:
            if detail.code in self.events and detail.message:
                self.events[detail.code].message = shortened(detail.message, MAX_MESSAGE_CHARS)

    def _expire_events(self, attributed: AttributedSnapshot, gpu: Gpu) -> None:
        newcomers = (a for a in gpu.allocations or () if a.pid not in self.pids_at_fault)
        if gpu.utilization != 0 and any(allocation.sm_utilization != 0 for allocation in newcomers):
            self.worked_since += attributed.moment.observed
        for code, event in list(self.events.items()):
            if xid(code, event.message).needs_repair:
                is_over = self.worked_since >= _REPAIRED_AFTER_WORK_SECONDS
            else:
                is_over = attributed.moment.now - event.last_at >= _NOTICE_SECONDS
            if is_over:
                del self.events[code]

    def symptoms(self, now: float) -> Iterator[Symptom]:
        if self.remap_failed:
            yield Symptom("has bad memory that could not be remapped", action_for("service"))
        for code, event in self.events.items():
            if (entry := xid(code, event.message)).blame == "card":
                yield _xid_symptom(entry, event, now, self.index)
        if self.ecc_errors:
            fresh = self.ecc_rose_at is not None and now - self.ecc_rose_at < _ECC_CRITICAL_SECONDS
            yield Symptom(
                f"has had {counted(self.ecc_errors, 'uncorrected memory error')} since the driver was loaded",
                action_for("reset", self.index),
                "critical" if fresh else "warning",
            )
        if self.remap_pending:
            yield Symptom(
                "has bad memory that is remapped only at its next reset", action_for("reset", self.index), "warning"
            )


def _xid_symptom(entry: Xid, event: _Event, now: float, index: int) -> Symptom:
    detail = f"Xid {entry.code} came {counted(event.count, 'time')}, last {format_duration(now - event.last_at)} ago."
    if event.message:
        detail += f" The kernel log says: {event.message}"
    what = f"reported Xid {entry.code}, {entry.meaning}"
    return Symptom(what, entry.action(index), entry.severity, entry.confidence, detail)
