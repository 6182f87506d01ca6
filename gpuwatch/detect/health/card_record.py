"""What is remembered about one card's health, and the symptoms that follow from it."""

from collections.abc import Collection, Iterator

from msgspec import Struct

from gpuwatch.detect.health.memory_wear import WEAR_READINGS, wear_symptoms
from gpuwatch.detect.health.repairs import NOTICE_SECONDS, REPAIRED_AFTER_WORK_SECONDS, has_new_work, pids_on
from gpuwatch.detect.health.repeats import Repeats
from gpuwatch.detect.health.symptoms import Symptom
from gpuwatch.knowledge.xids import RECOVERY_ACTION_XID, Xid, action_for, next_action_for, recovery_request, xid
from gpuwatch.model.attributed import AttributedSnapshot
from gpuwatch.model.gpu import DRAIN_AND_RESET, NO_RECOVERY, REBOOT_NODE, RESET_GPU, Gpu
from gpuwatch.text import counted, format_duration, shortened

_ECC_CRITICAL_SECONDS = 24 * 3600
MAX_MESSAGE_CHARS = 200  # of a kernel log line that is quoted as evidence
_MAX_XID_CODES = 16
# The driver withdraws one of these requests only when the card has had its reset.
_ENDED_ONLY_BY_REPAIR = (RESET_GPU, DRAIN_AND_RESET, REBOOT_NODE)


class _RepeatedEvent(Struct):
    count: int = 0
    last_at: float = 0
    message: str | None = None

    def detail(self, code: int, now: float) -> str:
        said = f" The kernel log says: {self.message}" if self.message else ""
        return f"Xid {code} came {counted(self.count, 'time')}, last {format_duration(now - self.last_at)} ago.{said}"


class CardRecord(Struct):
    """Readings keep their last known value, so that one that goes unknown resolves nothing."""

    index: int
    bus_id: str | None = None
    serial: str | None = None
    missing_for: float = 0
    seen_since_boot: bool = True
    events: dict[int, _RepeatedEvent] = {}
    pids_at_fault: set[int] = set()
    worked_since: float = 0
    energy: float | None = None
    ecc_errors: int | None = None
    ecc_rose_at: float | None = None
    recovery_action: int = NO_RECOVERY
    wear: dict[str, int] = {}  # those of WEAR_READINGS that are not zero
    repeats: dict[int, Repeats] = {}  # by Xid, for the warnings that ask for no repair

    def restarted(self) -> None:
        """The node rebooted or the driver was loaded again, which is the repair that Xids ask for."""
        self.events, self.ecc_errors, self.ecc_rose_at, self.energy = {}, None, None, None
        self.recovery_action = NO_RECOVERY

    def update(self, attributed: AttributedSnapshot, gpu: Gpu, ignored: Collection[int]) -> None:
        self.index, self.bus_id, self.missing_for = gpu.index, gpu.pci_bus_id or self.bus_id, 0
        self.serial, self.seen_since_boot = gpu.serial or self.serial, True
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
        if gpu.recovery_action is not None:
            if self.recovery_action in _ENDED_ONLY_BY_REPAIR and gpu.recovery_action == NO_RECOVERY:
                self.events = {}
            self.recovery_action = gpu.recovery_action
        self._update_wear(gpu)
        if self.events:
            self._expire_events(attributed, gpu)
        if self.repeats:
            self.repeats = {
                code: each
                for code, each in self.repeats.items()
                if code not in ignored and not each.is_over(attributed.moment.now)
            }
        if gpu.xids or gpu.xid_details:
            self._take_events(attributed, gpu, ignored)

    def _update_wear(self, gpu: Gpu) -> None:
        for name in WEAR_READINGS:
            if value := getattr(gpu, name):
                self.wear[name] = int(value)
            elif value is not None and self.wear:
                self.wear.pop(name, None)

    def _take_events(self, attributed: AttributedSnapshot, gpu: Gpu, ignored: Collection[int]) -> None:
        for code in gpu.xids:
            # Xid 154 is kept because its text, which may arrive later, says whether the card needs a repair.
            wanted = code not in ignored and (xid(code).blame == "card" or code == RECOVERY_ACTION_XID)
            if wanted and (code in self.events or len(self.events) < _MAX_XID_CODES or xid(code).needs_repair):
                event = self.events.setdefault(code, _RepeatedEvent())
                event.count, event.last_at = event.count + 1, attributed.moment.now
                self.pids_at_fault, self.worked_since = pids_on([gpu]), 0
                self._count_repeat(code, attributed.moment.now)
        for detail in gpu.xid_details:
            if detail.code in self.events and detail.message:
                event = self.events[detail.code]
                # A harmless error does not undo a fatal one with the same code. Xid 154 always says what holds now.
                is_milder = xid(detail.code, event.message).needs_repair > xid(detail.code, detail.message).needs_repair
                if detail.code == RECOVERY_ACTION_XID or not is_milder:
                    event.message = shortened(detail.message, MAX_MESSAGE_CHARS)

    def _count_repeat(self, code: int, now: float) -> None:
        is_mild = xid(code).severity == "warning" and not xid(code).needs_repair
        if is_mild and (code in self.repeats or len(self.repeats) < _MAX_XID_CODES):
            self.repeats.setdefault(code, Repeats(now, now, now)).add(now)

    def _expire_events(self, attributed: AttributedSnapshot, gpu: Gpu) -> None:
        if has_new_work(gpu, self.pids_at_fault):
            self.worked_since += attributed.moment.observed
        for code, event in list(self.events.items()):
            if xid(code, event.message).needs_repair:
                is_over = self.worked_since >= REPAIRED_AFTER_WORK_SECONDS
            else:
                is_over = attributed.moment.now - event.last_at >= NOTICE_SECONDS
            if is_over:
                del self.events[code]

    def symptoms(self, now: float, uuid: str) -> Iterator[Symptom]:
        """The driver's request for a repair is left to `request`, since it may be the same on every card."""
        patterns = {code: pattern for code in self.repeats if (pattern := self._pattern(code, now, uuid))}
        yield from patterns.values()
        for code, event in self.events.items():
            entry = xid(code, event.message)
            if code != RECOVERY_ACTION_XID and (code not in patterns or entry.needs_repair):
                yield self._symptom(
                    f"xid_{code}", f"reported Xid {code}, {entry.meaning}", entry, event.detail(code, now)
                )
        if self.ecc_errors:
            fresh = self.ecc_rose_at is not None and now - self.ecc_rose_at < _ECC_CRITICAL_SECONDS
            yield Symptom(
                "ecc_uncorrected",
                f"has had {counted(self.ecc_errors, 'uncorrected memory error')} since the driver was loaded",
                "reset",
                action_for("reset", self.index),
                "critical" if fresh else "warning",
            )
        if self.wear:
            yield from wear_symptoms(self.wear, self.index)

    def _pattern(self, code: int, now: float, uuid: str) -> Symptom | None:
        repeats, latest = self.repeats[code], self.events.get(code)
        detail = _RepeatedEvent(repeats.count, repeats.last_at, latest.message if latest else None).detail(code, now)
        return repeats.symptom(xid(code), self.serial or uuid, detail)

    def request(self, now: float) -> Symptom | None:
        """What the driver asks for, by Xid 154's text or by the reading, whichever asks for more."""
        requests: list[tuple[Xid, str, str | None]] = []
        event = self.events.get(RECOVERY_ACTION_XID)
        if event and (entry := xid(RECOVERY_ACTION_XID, event.message)).blame == "card":
            requests.append((entry, f"reported Xid {entry.code}, {entry.meaning}", event.detail(entry.code, now)))
        if read := recovery_request(self.recovery_action):
            requests.append((read, f"is marked with {read.meaning}", None))
        if not requests:
            return None
        entry, what, detail = max(requests, key=lambda request: request[0].remedy == "reboot")
        return self._symptom(f"driver_asks_{next_action_for(entry.remedy)}", what, entry, detail)

    def _symptom(self, name: str, what: str, entry: Xid, detail: str | None) -> Symptom:
        action = next_action_for(entry.remedy)
        return Symptom(name, what, action, entry.action(self.index), entry.severity, entry.confidence, detail)
