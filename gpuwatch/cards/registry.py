"""Keeps the cards' records up to date from each node's reports and alerts, on an agent and on a hub."""

import logging
import math
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from msgspec import structs

from gpuwatch.cards import updates
from gpuwatch.errors import StorageError
from gpuwatch.model.cards import LIFETIME_COUNTERS, Card, CardFault, XidEvent
from gpuwatch.model.finding import Alert
from gpuwatch.model.report import NodeReport
from gpuwatch.store import cards as tables
from gpuwatch.store.database import Connection, Database

log = logging.getLogger(__name__)

_recorded_fields = attrgetter("uuid", "index", "slot", "pci_bus_id", *updates.IDENTITY_FIELDS, *LIFETIME_COUNTERS)
# A card that has not changed is written this often, which is the most by which a crash sets `last_seen` back.
_REWRITE_AFTER_SECONDS = 3600
# A node that was off this long may have lent its cards to another, and have them back.
_RECHECK_AFTER_SILENCE_SECONDS = 120
_PRUNE_EVERY_SECONDS = 1800
_MAX_UNSAVED_XIDS = 10_000  # while the disk is full


@dataclass
class _Node:
    """What a node last reported, so that a report which repeats it costs one comparison."""

    fields: list[tuple[object, ...]] = field(default_factory=list)
    uuids: frozenset[str] = frozenset()
    driver_version: str | None = None
    reported_at: float = -math.inf
    recorded_at: float = -math.inf
    firing: dict[str, int] | None = None  # each card fault's revision, by its alert's id


class CardRegistry:
    """It is thread-safe, and never raises for a disk that is full or hangs: what is unsaved waits in memory.

    The cards are held in memory, and their faults only in cards.db. A fault is written at once, and a card by `save`.
    """

    def __init__(self, data_dir: Path) -> None:
        self.database = Database(data_dir / "cards.db", tables.migrations, additions=tables.ADDITIONS)
        self.storage_error: str | None = None
        self._lock = threading.RLock()
        self._cards: dict[str, Card] = {}
        self._nodes: dict[str, _Node] = {}
        self._unsaved_cards: set[str] = set()
        self._unsaved_faults: dict[str, CardFault] = {}
        self._unsaved_xids: deque[XidEvent] = deque(maxlen=_MAX_UNSAVED_XIDS)
        self._unsaved_firing: dict[str, float] = {}  # when each node's list of firing faults changed
        self._loaded, self._files_replaced, self._pruned_at = False, 0, -math.inf
        self.save()
        self.database.verify()  # after the load, so that a file that is set aside is refilled from memory

    def observe(self, report: NodeReport) -> None:
        fields = list(map(_recorded_fields, report.gpus))
        with self._lock:
            node = self._node(report.node)
            if (
                fields != node.fields
                or report.driver_version != node.driver_version
                or abs(report.time - node.reported_at) > _RECHECK_AFTER_SILENCE_SECONDS
                or abs(report.time - node.recorded_at) > _REWRITE_AFTER_SECONDS
            ):
                self._record(node, report)
                node.fields, node.driver_version, node.recorded_at = fields, report.driver_version, report.time
            node.reported_at = report.time

    def update(
        self,
        name: str,
        now: float,
        changes: Sequence[Alert] = (),
        firing: Sequence[Alert] | None = None,
        xids: Sequence[XidEvent] = (),
    ) -> None:
        """Takes a node's alerts as the alert manager does: `firing` is all of them, and ends any that it leaves out."""
        with self._lock:
            node, changed = self._node(name), list(filter(updates.is_card_fault, changes))
            if firing is not None:
                faults = list(filter(updates.is_card_fault, firing))
                revisions = {alert.id: alert.revision for alert in faults}
                if revisions != node.firing:
                    node.firing, self._unsaved_firing[name] = revisions, now
                    changed += faults
            for alert in changed:
                fault = updates.fault_of(alert, node.driver_version)
                self._unsaved_faults[alert.id] = updates.merged_fault(self._unsaved_faults.get(alert.id), fault)
                if fault.uuid not in self._cards:
                    self._put(updates.card_known_only_by(fault))
            self._unsaved_xids += xids
            if (changed or xids) and not self.storage_error:
                self.save()

    def cards(self) -> list[Card]:
        with self._lock:
            return list(self._cards.values())

    def with_last_seen(self, card: Card) -> Card:
        """A card's own `last_seen` is brought up to date only when it is written."""
        node = self._nodes.get(card.locations[-1].node)
        return updates.seen_until(card, node.reported_at) if node and card.uuid in node.uuids else card

    def save(self) -> None:
        with self._lock:
            try:
                self._load()
                if self._unsaved_cards or self._unsaved_faults or self._unsaved_xids or self._unsaved_firing:
                    self._write()
            except StorageError as error:
                if not self.storage_error:
                    log.error("the cards' records wait in memory, since they cannot be stored: %s", error)
                self.storage_error = str(error)
            else:
                self.storage_error = None

    def maintain(self, now: float, retention: float) -> None:
        with self._lock:
            self.save()
            if abs(now - self._pruned_at) < _PRUNE_EVERY_SECONDS:
                return
            self._pruned_at = now
            with suppress(StorageError):  # the next write reports it
                before = self.database.commit(lambda db: tables.advance_clock(db, now, retention)) - retention
                old = (card for card in self._cards.values() if card.locations[-1].last_seen < before)
                gone = {card.uuid for card in old if self.with_last_seen(card).locations[-1].last_seen < before}
                self.database.commit(lambda db: tables.prune(db, before, gone))
                self._cards = {uuid: card for uuid, card in self._cards.items() if uuid not in gone}
                self._unsaved_cards -= gone

    def close(self) -> None:
        with self._lock:
            for card in self.cards():
                self._put(self.with_last_seen(card))
            self.save()
            self.database.close()

    def _node(self, name: str) -> _Node:
        return self._nodes.get(name) or self._nodes.setdefault(name, _Node())

    def _put(self, card: Card) -> None:
        if card != self._cards.get(card.uuid):
            self._cards[card.uuid] = card
            self._unsaved_cards.add(card.uuid)

    def _record(self, node: _Node, report: NodeReport) -> None:
        gpus = {gpu.uuid: gpu for gpu in report.gpus if updates.is_identified(gpu.uuid)}
        # A card that leaves this node, or comes from another, was there until that node's previous report.
        for uuid in (node.uuids | gpus.keys()) & self._cards.keys():
            self._put(self.with_last_seen(self._cards[uuid]))
        for uuid, gpu in gpus.items():
            self._put(updates.card_after(self._cards.get(uuid), gpu, report))
        node.uuids = frozenset(gpus)

    def _load(self) -> None:
        if self._files_replaced != len(self.database.set_aside):  # the new file needs all that memory holds
            self._files_replaced = len(self.database.set_aside)
            self._unsaved_cards |= self._cards.keys()
            for node in self._nodes.values():
                node.firing = None
        if not self._loaded:
            self._cards |= self.database.thread.call(self._stored_cards)
            # Reports that came while the file could not be read are applied again, on top of what it holds.
            for node in self._nodes.values():
                node.fields, node.uuids = [], frozenset()
            self._loaded = True

    def _stored_cards(self) -> dict[str, Card]:
        with self.database.reading() as db:
            return {card.uuid: card for card in tables.all_cards(db) if card.locations}

    def _write(self) -> None:
        """A write that outlasts the deadline is made again later, which changes nothing if it had succeeded."""
        # The write may outlast this call, and so the lock, which is why it is given copies.
        cards = [self._cards[uuid] for uuid in self._unsaved_cards]
        faults, xids = list(self._unsaved_faults.values()), list(self._unsaved_xids)
        firing = [(name, time, self._nodes[name].firing or {}) for name, time in self._unsaved_firing.items()]

        def write(db: Connection) -> None:
            for card in cards:
                tables.put_card(db, card)
            for fault in faults:
                tables.put_fault(db, updates.merged_fault(tables.find_fault(db, fault.alert_id), fault))
            for name, time, alert_ids in firing:
                for fault in tables.open_faults(db, name):
                    if fault.alert_id not in alert_ids:
                        tables.put_fault(db, structs.replace(fault, ended_at=max(time, fault.started_at)))
            for event in xids:
                tables.add_xid(db, event)

        self.database.commit(write)
        for unsaved in (self._unsaved_cards, self._unsaved_faults, self._unsaved_firing, self._unsaved_xids):
            unsaved.clear()
