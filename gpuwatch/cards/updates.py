"""How a report changes a card's record, and how an alert becomes one of its faults."""

from collections import Counter
from collections.abc import Iterator

from msgspec import structs

from gpuwatch.knowledge.xids import xid
from gpuwatch.model.cards import LIFETIME_COUNTERS, Card, CardFault, CardLocation, JobHit, XidEvent
from gpuwatch.model.finding import SEVERITY_RANK, Alert
from gpuwatch.model.gpu import UNIDENTIFIED, Gpu
from gpuwatch.model.kinds import traits_of
from gpuwatch.model.report import NodeReport

IDENTITY_FIELDS = ("name", "serial", "part_number", "vbios_version")
# A cloud's card has a new node with each virtual machine.
_MAX_LOCATIONS = 50


def is_identified(uuid: str) -> bool:
    return not uuid.startswith(UNIDENTIFIED)


def card_after(before: Card | None, gpu: Gpu, report: NodeReport) -> Card:
    """A value that the report lacks stays as it was. Another node or PCI address starts another location."""
    card = before or Card(uuid=gpu.uuid, locations=())
    locations = list(card.locations)
    here = CardLocation(
        node=report.node,
        gpu=gpu.index,
        slot=gpu.slot,
        pci_bus_id=gpu.pci_bus_id,
        first_seen=report.time,
        last_seen=report.time,
    )
    if locations and _is_same_place(locations[-1], here):
        last = locations.pop()
        known = {"slot": here.slot or last.slot, "pci_bus_id": here.pci_bus_id or last.pci_bus_id}
        # A report from before the card came has a wrong clock, which must not make the card look long gone.
        last_seen = report.time if report.time >= last.first_seen else last.last_seen
        here = structs.replace(here, first_seen=last.first_seen, last_seen=last_seen, **known)
    counters = {name: value for name in LIFETIME_COUNTERS if (value := getattr(gpu, name)) is not None}
    return structs.replace(
        card,
        **{name: getattr(gpu, name) or getattr(card, name) for name in IDENTITY_FIELDS},
        driver_version=report.driver_version or card.driver_version,
        counters=card.counters | counters,
        locations=(*locations, here)[-_MAX_LOCATIONS:],
    )


def _is_same_place(last: CardLocation, here: CardLocation) -> bool:
    return last.node == here.node and (last.pci_bus_id == here.pci_bus_id or None in (last.pci_bus_id, here.pci_bus_id))


def seen_until(card: Card, time: float) -> Card:
    *earlier, last = card.locations
    return structs.replace(card, locations=(*earlier, structs.replace(last, last_seen=max(last.last_seen, time))))


def card_known_only_by(fault: CardFault) -> Card:
    """A card that vanished before the hub first heard from its node is in no report."""
    time = fault.started_at
    location = CardLocation(node=fault.node, gpu=fault.gpu, first_seen=time, last_seen=time)
    return Card(uuid=fault.uuid, locations=(location,))


def is_card_fault(alert: Alert) -> bool:
    """A fault that names several GPUs, or none, is the node's."""
    is_about_one = len(alert.gpu_uuids) == len(alert.gpus) == 1
    return is_about_one and traits_of(alert.kind).hits_jobs and is_identified(alert.gpu_uuids[0])


def fault_of(alert: Alert, driver_version: str | None) -> CardFault:
    return CardFault(
        alert_id=alert.id,
        revision=alert.revision,
        uuid=alert.gpu_uuids[0],
        node=alert.node,
        gpu=alert.gpus[0],
        kind=alert.kind,
        severity=alert.severity,
        symptoms=alert.symptoms or (alert.kind,),  # an agent of release 0.1.0 names none
        summary=alert.summary,
        evidence=alert.evidence,
        next_action=alert.next_action,
        driver_version=driver_version,
        started_at=alert.started_at,
        ended_at=alert.time if alert.state == "resolved" else None,
        jobs=tuple(JobHit(each.job.id, each.user) for each in alert.at_risk if each.job),
    )


def merged_fault(known: CardFault | None, arrived: CardFault) -> CardFault:
    """Joins two revisions of one alert, which may come in any order and more than once."""
    if known is None:
        return arrived
    earlier, later = sorted([known, arrived], key=lambda fault: fault.revision)
    # An alert loses symptoms as the card recovers, and a vendor wants to read the worst of it.
    worst = max([later, earlier], key=lambda fault: (SEVERITY_RANK[fault.severity], len(fault.evidence)))
    return structs.replace(
        worst,
        revision=later.revision,
        ended_at=later.ended_at,
        jobs=later.jobs,
        symptoms=tuple(dict.fromkeys(worst.symptoms + earlier.symptoms + later.symptoms)),
        driver_version=known.driver_version or arrived.driver_version,
    )


def xid_events(report: NodeReport) -> Iterator[XidEvent]:
    """The Xids that a program causes say nothing about the card, and are left out."""
    for gpu in report.gpus:
        if gpu.xids and is_identified(gpu.uuid):
            for code, count in Counter(gpu.xids).items():
                if xid(code).blame == "card":
                    yield XidEvent(uuid=gpu.uuid, code=code, time=report.time, count=count)
