"""Faults that the kernel log or a table shows: the card's, or a program's."""

from collections.abc import Iterator

from gpuwatch.explain.causes.cause import Cause
from gpuwatch.explain.facts import Facts
from gpuwatch.explain.readers.table import PastedTable
from gpuwatch.explain.readers.times import seconds_between
from gpuwatch.knowledge.xids import action_for, xid
from gpuwatch.model.finding import SEVERITY_RANK
from gpuwatch.text import counted, named

SAME_INCIDENT_SECONDS = 3600  # an Xid this much older than the last is taken to be unrelated
SLOWDOWN_CELSIUS = 90  # most cards hold their clocks down from about here


def fault_causes(facts: Facts) -> Iterator[Cause]:
    yield from _xids(facts)
    for table in facts.tables[-2:]:
        yield from _unreadable(table)
        yield from _counted_errors(facts, table)
        yield from _overheated(table)


def _xids(facts: Facts) -> Iterator[Cause]:
    events = [(hit, xid(hit.number("code"), hit.quote.text)) for hit in facts.hits.named("xid")]
    if facts.observed:
        yield from _observed_xids(facts.observed)
    if not events:
        return
    latest = facts.document.prefix_at(events[-1][0].quote.position)
    recent = [
        event
        for event in events
        if seconds_between(facts.document.prefix_at(event[0].quote.position), latest) < SAME_INCIDENT_SECONDS
    ]
    # Report the most serious recent Xid: the card's before a program's, and the earliest among equals.
    hit, lead = max(
        recent,
        key=lambda event: (event[1].severity != "info", event[1].blame == "card", SEVERITY_RANK[event[1].severity]),
    )
    if lead.blame == "secondary":
        return
    related = {event.code: other for other, event in reversed(recent) if event.code != lead.code}
    older = sorted({event.code for _, event in events} - {event.code for _, event in recent})
    bus = str(hit.captures.get("bus", "")).removeprefix("PCI:")
    blame = (
        "The card is at fault"
        if lead.blame == "card"
        else f"The program is {'probably ' * (lead.blame == 'either')}at fault, not the card"
    )
    yield Cause(
        kind=lead.kind,
        weight="proof" if lead.severity != "info" else "warning",
        confidence=lead.confidence,
        severity="warning" if lead.severity == "info" else lead.severity,
        summary=f"{blame}: {f'the GPU at {bus}' if bus else 'a GPU'} reported Xid {lead.code}, {lead.meaning}.",
        quotes=[hit.quote, *(other.quote for other in related.values())],
        reasoning=[f"Left out, as more than an hour older: {named('Xid', older)}."] if older else [],
        fix=lead.action(f"{bus}.0" if bus else None),
    )


def _observed_xids(table: PastedTable) -> Iterator[Cause]:
    for gpu in table.snapshot.gpus:
        for event in (event for event in map(xid, gpu.xids) if event.severity != "info"):
            yield Cause(
                kind=event.kind,
                weight="error",
                summary=f"GPU {gpu.index} reported Xid {event.code}, {event.meaning}.",
                quotes=[],
                fix=event.action(gpu.index),
                gpus=(gpu.index,),
            )


def _unreadable(table: PastedTable) -> Iterator[Cause]:
    if not table.unreadable:
        return
    gpus = tuple(table.unreadable)
    which = named("GPU", gpus)
    rows = table.rows_of(gpus)
    if max(table.unreadable.values()) > 1:
        summary = f"The driver cannot read the sensors of {which}, as happens when a card has failed or hung."
        yield Cause(kind="hardware_fault", summary=summary, quotes=rows, fix=action_for("reset", gpus[0]), gpus=gpus)
    else:
        yield Cause(
            kind="hardware_fault",
            weight="state",
            confidence="low",
            summary=f"One reading of {which} is ERR!, which may be only a fan or a sensor: the others are normal.",
            quotes=rows,
            fix="Look for an Xid with `sudo dmesg -T | grep NVRM`, and watch the card's temperature. A "
            "reboot often clears it.",
            gpus=gpus,
        )


def _counted_errors(facts: Facts, table: PastedTable) -> Iterator[Cause]:
    for gpu in table.snapshot.gpus:
        if gpu.ecc_uncorrected:
            yield Cause(
                kind="hardware_fault",
                weight="error",
                confidence="high",
                summary=f"GPU {gpu.index} has had "
                f"{counted(gpu.ecc_uncorrected, 'uncorrectable memory error')} since the driver loaded.",
                quotes=[table.name_rows.get(gpu.index)],
                # A card with ECC errors refuses allocations, which looks like an OOM. An OOM message with sizes is a
                # real one.
                underlies=[] if facts.shortages else ["oom_capacity", "oom_neighbour"],
                fix=action_for("reset", gpu.index),
                gpus=(gpu.index,),
            )


def _overheated(table: PastedTable) -> Iterator[Cause]:
    hot = [gpu for gpu in table.snapshot.gpus if (gpu.temperature_celsius or 0) >= SLOWDOWN_CELSIUS]
    if hot := [gpu for gpu in hot if gpu.clock_event_reasons is None]:
        yield Cause(
            kind="throttled",
            weight="state",
            confidence="low",
            summary=f"GPU {hot[0].index} is at {hot[0].temperature_celsius:.0f} °C, where most cards slow down.",
            quotes=[table.gpu_rows.get(gpu.index) for gpu in hot],
            gpus=tuple(gpu.index for gpu in hot),
        )
