"""A card's record as text for its vendor, who is asked to take it back (an RMA). It lists no users or jobs.

It answers the questions of NVIDIA's initial incident report (what was seen, when and how often), and lists the logs
that the RMA process asks for.
https://docs.nvidia.com/deploy/gpu-debug-guidelines/index.html
https://docs.nvidia.com/deploy/rma-process/index.html
"""

from collections.abc import Iterator
from datetime import UTC, datetime

from gpuwatch.model.cards import LIFETIME_COUNTERS, CardFault, CardHistory, CardLocation, CardMatches, FaultPattern
from gpuwatch.text import counted, format_duration, printable

_MAX_FAULTS = 20
_ATTACHMENTS = (
    "The file that `sudo nvidia-bug-report.sh` writes. Run it soon after a fault, and before a reboot.",
    "The log of NVIDIA's Field Diagnostic, which the vendor provides, and the output of `dcgmi diag -r 3`.",
    "The server's model and serial number, from `sudo dmidecode -t system`.",
    "What has been ruled out (power, cooling, seating, another slot), and what changed before the first fault.",
)


def rma_text(matches: CardMatches) -> str:
    return "\n\n".join("\n".join(map(printable, _lines(card, matches.now))) for card in matches.cards)


def pattern_text(pattern: FaultPattern) -> str:
    return pattern.title + (f" ({pattern.count} times)" if pattern.count > 1 else "")


def _lines(card: CardHistory, now: float) -> Iterator[str]:
    yield f"GPU record, as of {_when(now)}. All times are UTC."
    facts = {
        "Product": card.name,
        "Serial number": card.serial,
        "Part number": card.part_number,
        "UUID": card.uuid,
        "VBIOS": card.vbios_version,
        "Driver": card.driver_version,
    }
    yield from (f"  {name + ':':<15}{value or 'not reported'}" for name, value in facts.items())
    yield f"  {'State:':<15}{_state(card)}"
    yield from _section("Where it has been", [_location(location) for location in card.locations])
    counters = [
        f"{title + ':':<38}{_counter(card.counters[name])}"
        for name, title in LIFETIME_COUNTERS.items()
        if name in card.counters
    ]
    yield from _section("Lifetime counters", counters or ["The card reports none."])
    if card.patterns:
        lines = [f"{pattern_text(each)}: {_period(each.first_at, each.last_at)}" for each in card.patterns]
        yield from _section("Symptoms", lines)
    if card.xids:
        lines = [
            f"Xid {each.code}, {each.meaning}: {counted(each.count, 'time')}, {_period(each.first_at, each.last_at)}"
            for each in card.xids
        ]
        yield from _section("Xids", lines)
    faults = [line for fault in card.faults[:_MAX_FAULTS] for line in _fault_lines(fault)]
    faults += [f"Only the latest {_MAX_FAULTS} are shown."] if len(card.faults) > _MAX_FAULTS else []
    yield from _section("Faults, latest first, in the words of their alerts", faults or ["None is on record."])
    yield from _section("Send with this", [f"- {line}" for line in _ATTACHMENTS])


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", title, *(f"  {line}" for line in lines)]


def _state(card: CardHistory) -> str:
    if card.verdict is None:
        return f"no longer in {card.locations[-1].node}"
    health = "to be drained" if card.verdict.health == "drain" else card.verdict.health
    action = f" Next action: {card.verdict.next_action}." if card.verdict.next_action else ""
    return f"{health}. {card.verdict.reason}{action}" if card.verdict.reason else health


def _location(location: CardLocation) -> str:
    parts = [location.node, f"GPU {location.gpu}", location.slot, location.pci_bus_id and f"PCI {location.pci_bus_id}"]
    return f"{_when(location.first_seen)} to {_when(location.last_seen)}  {', '.join(filter(None, parts))}"


def _counter(value: int | bool) -> str:
    return ("yes" if value else "no") if isinstance(value, bool) else f"{value:,}"


def _fault_lines(fault: CardFault) -> Iterator[str]:
    lasted = (
        "not over" if fault.ended_at is None else f"for {format_duration(max(0, fault.ended_at - fault.started_at))}"
    )
    driver = fault.driver_version and f"driver {fault.driver_version}"
    jobs = f"{counted(len(fault.jobs), 'job')} hit" if fault.jobs else None
    yield f"{_when(fault.started_at)}  {', '.join(filter(None, [fault.severity, fault.node, lasted, driver, jobs]))}"
    yield from (f"  {line}" for line in (fault.summary, *fault.evidence) if fault.uuid not in line)


def _period(first: float, last: float) -> str:
    return _when(first) if _when(first) == _when(last) else f"{_when(first)} to {_when(last)}"


def _when(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M}"
