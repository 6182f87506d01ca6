"""Takes agents' batches into the station, and notices the agents that fall silent."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec import Raw, structs

from gpuwatch import __version__
from gpuwatch.alerts.lifecycle import open_alert, resolve_alert
from gpuwatch.errors import UserError
from gpuwatch.hub import findings
from gpuwatch.hub.roster import Member, load_roster, save_roster
from gpuwatch.hub.wire import open_parcel
from gpuwatch.model.batch import Batch, Parcel, Receipt, Sender
from gpuwatch.model.finding import Alert, Finding
from gpuwatch.model.kinds import HUB_KINDS
from gpuwatch.model.summary import NodeSummary, without_readings, worst_severity
from gpuwatch.server.cluster import LiveNode
from gpuwatch.server.station import Station

log = logging.getLogger(__name__)

_MISSED_PUSHES = 3
# Another agent may take a name after this many of its holder's pushes are missed: soon enough to avoid node_down.
_TAKEOVER_PUSHES = 1.5
_RIVAL_FORGOTTEN_PUSHES = 6
_STALLED_SECONDS = 10  # a round this late means that the hub itself was not listening
_ROSTER_SECONDS = 600
# An agent that pushes but has no sample gets this much longer, as its first may wait for a hung driver.
_SAMPLING_GRACE_SECONDS = 60
# A wrong clock is off by the same in each batch. Batches that were held up on the way are each late by another amount.
_SAME_SKEW_SECONDS = 5
_UNKNOWN_AGENT = ""


class Unwelcome(Exception):
    """The batch is sound, but its sender cannot join."""


@dataclass
class _Presence:
    """Times are by the monotonic clock."""

    member: Member
    heard_at: float
    sampled_at: float  # when a batch last held a fresh sample
    skew: float = float("inf")  # of the batch before
    alerts: dict[str, Alert] = field(default_factory=dict)  # the hub's own, by kind
    rival: str | None = None  # the address of another agent that claims the name
    rival_heard_at: float = float("-inf")

    def is_active(self, now: float) -> bool:
        """Whether its agent still has a claim to the name."""
        sender = self.member.sender
        is_recent = now - self.heard_at < _TAKEOVER_PUSHES * sender.push_interval
        return is_recent and sender.agent_id != _UNKNOWN_AGENT and "node_down" not in self.alerts


class Hub:
    def __init__(self, station: Station, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._station, self._monotonic = station, monotonic
        self._lock = threading.Lock()
        self._listening_since = self._watched_at = self._saved_at = monotonic()
        self._unsaved = False
        self.batches: Counter[str] = Counter()  # by outcome
        now = monotonic()
        self._nodes = {member.sender.node: _Presence(member, now, now) for member in load_roster(station.data_dir)}
        for alert in station.desk.firing():
            # The roster may be lost or out of date. With no node, an alert could neither resolve nor be retired.
            if alert.node not in self._nodes:
                self._add(Sender(node=alert.node, agent_id=_UNKNOWN_AGENT, version=""), "an unknown address")
            if alert.kind in HUB_KINDS:
                self._nodes[alert.node].alerts[alert.kind] = alert
        for presence in self._nodes.values():
            self._show_silent(presence)
        self._mark_stale()

    def members(self) -> list[Member]:
        with self._lock:
            return [presence.member for presence in self._nodes.values()]

    def ingest(self, batch: Batch, address: str = "") -> Receipt:
        node, now = batch.sender.node, self._station.clock()
        with self._lock:
            presence = self._admit(batch, address)
            parcels, refused = _open_parcels(batch.parcels, node)
            skew = batch.sent_at - now
            was_down = "node_down" in presence.alerts
            changes = [change for parcel in parcels for change in parcel.changes] + self._review(presence, batch, skew)
            firing = None if batch.firing is None else [*batch.firing, *presence.alerts.values()]
            stored = self._station.desk.update(node, changes, firing)
            if was_down:
                self._mark_stale()
            live = LiveNode(node, batch.report, self._station.desk.firing(node), now, round(skew, 1))
            if batch.report is None:
                known = without_readings(presence.member.summary)
                known = structs.replace(known, up=not was_down, problem="Its agent has no fresh sample.")
                live = LiveNode(node, None, remembered=known)
            summary, _ = live.summary, live.compact_json  # now, so that the overview need not make a thousand at once
            before = presence.member.summary
            self._unsaved |= (was_down and summary.up) or len(summary.gpus) != len(before.gpus)
            presence.member = Member(sender=batch.sender, address=address, summary=summary)
            self._station.cluster.put(live)
        stored &= self._store(parcels, refused)
        return Receipt(version=__version__, stored=stored, refused=tuple(refused))

    def watch(self) -> None:
        """Call it every second or so."""
        now = self._monotonic()
        with self._lock:
            if now - self._watched_at > _STALLED_SECONDS:
                self._listening_since = now
            self._listening_since = max(self._listening_since, self._station.shed_batches_at)
            self._watched_at = now
            overdue = [(self._overdue(p, now), p) for p in self._nodes.values() if "node_down" not in p.alerts]
            if down := _going_down(overdue):
                for presence in down:
                    self._declare_down(presence, now)
                self._mark_stale()
        if self._unsaved or now - self._saved_at > _ROSTER_SECONDS:
            self.save()

    def retire(self, node: str) -> bool:
        """False if there is no such node."""
        with self._lock:
            presence = self._nodes.get(node)
            if presence is None:
                return False
            if presence.is_active(self._monotonic()):
                raise UserError(f"{node} is still reporting, and would come back. Stop its agent first.")
            del self._nodes[node]
            self._station.desk.retire(node)
            self._station.cluster.remove(node)
            self._mark_stale()
        self.save()
        return True

    def save(self) -> None:
        with self._lock:
            self._saved_at = self._monotonic()
            members = [
                structs.replace(p.member, summary=without_readings(p.member.summary)) for p in self._nodes.values()
            ]
            self._unsaved = not save_roster(self._station.data_dir, members)

    def _admit(self, batch: Batch, address: str) -> _Presence:
        sender, now = batch.sender, self._monotonic()
        presence = self._nodes.get(sender.node)
        if presence is None:
            if len(self._nodes) >= self._station.settings.hub.max_nodes:
                raise Unwelcome("The hub is full: raise hub.max_nodes, or retire nodes that are gone.")
            presence = self._add(sender, address)
        elif sender.agent_id != presence.member.sender.agent_id:
            if presence.is_active(now):
                presence.rival, presence.rival_heard_at = address, now
                raise Unwelcome(
                    f"Another agent, at {presence.member.address}, reports as {sender.node}. "
                    "If this one does not replace it, give it its own name with --node."
                )
            presence.rival, self._unsaved = None, True
        presence.heard_at = now
        if batch.report:
            presence.sampled_at = now
        return presence

    def _add(self, sender: Sender, address: str) -> _Presence:
        now, summary = self._monotonic(), NodeSummary(name=sender.node, up=True, last_seen=None)
        self._nodes[sender.node] = _Presence(Member(sender=sender, address=address, summary=summary), now, now)
        self._unsaved = True
        return self._nodes[sender.node]

    def _review(self, presence: _Presence, batch: Batch, skew: float) -> list[Alert]:
        """The hub's own alerts on a node that has just been heard."""
        sender = presence.member.sender
        allowed = self._station.settings.hub.max_clock_skew
        if "clock_skew" in presence.alerts:
            is_skewed = abs(skew) > allowed / 2
        else:
            is_skewed = abs(skew) > allowed and abs(skew - presence.skew) < _SAME_SKEW_SECONDS
        presence.skew = skew
        skewed = findings.clock_skew(sender.node, skew) if is_skewed else None
        # A rival is a duplicate, and not a replacement, only because the holder has now spoken after it.
        rival_is_recent = presence.heard_at - presence.rival_heard_at < _RIVAL_FORGOTTEN_PUSHES * sender.push_interval
        duplicate = None
        if presence.rival is not None and rival_is_recent:
            duplicate = findings.duplicate_node(sender.node, presence.member.address, presence.rival)
        wanted = {"clock_skew": skewed, "duplicate_node": duplicate} | ({"node_down": None} if batch.report else {})
        return [change for kind, finding in wanted.items() if (change := self._set_alert(presence, kind, finding))]

    def _set_alert(self, presence: _Presence, kind: str, finding: Finding | None) -> Alert | None:
        if finding and kind not in presence.alerts:
            presence.alerts[kind] = open_alert(finding, presence.member.sender.node, self._station.clock())
            return presence.alerts[kind]
        if not finding and kind in presence.alerts:
            return resolve_alert(presence.alerts.pop(kind), self._station.clock())
        return None

    def _store(self, parcels: Sequence[Parcel], refused: list[str]) -> bool:
        history, stored = self._station.history, True
        slices = [piece for parcel in parcels for piece in parcel.slices]
        try:
            stored = not slices or history.add(slices)
        except ValueError:
            for piece in slices:  # nothing was written, so find the bad ones and keep the rest
                try:
                    stored &= history.add([piece])
                except ValueError as error:
                    refused.append(str(error))
        for record in (record for parcel in parcels for record in parcel.postmortems):
            try:
                stored &= history.add_postmortem(record)
            except ValueError as error:
                refused.append(str(error))
        return stored

    def _overdue(self, presence: _Presence, now: float) -> float:
        limit = max(self._station.settings.hub.node_down_after, _MISSED_PUSHES * presence.member.sender.push_interval)
        alive_at = min(presence.heard_at, presence.sampled_at + _SAMPLING_GRACE_SECONDS)
        return now - max(alive_at, self._listening_since) - limit

    def _declare_down(self, presence: _Presence, now: float) -> None:
        node = presence.member.sender.node
        live = self._station.cluster.get(node)
        finding = findings.node_down(node, now - presence.heard_at, live.report if live else None)
        if presence.heard_at > presence.sampled_at + _SAMPLING_GRACE_SECONDS:
            finding = findings.node_not_sampling(node, now - presence.sampled_at)
        if alert := self._set_alert(presence, "node_down", finding):
            self._station.desk.update(node, [alert])
        self._show_silent(presence)
        self._unsaved = True

    def _show_silent(self, presence: _Presence) -> None:
        node = presence.member.sender.node
        firing = self._station.desk.firing(node)
        summary = structs.replace(
            without_readings(presence.member.summary),
            up="node_down" not in presence.alerts,
            severity=worst_severity(firing),
            alert_kinds=tuple(sorted({alert.kind for alert in firing})),
        )
        self._station.cluster.put(LiveNode(node, None, remembered=summary))

    def _mark_stale(self) -> None:
        self._station.desk.set_stale({node for node, p in self._nodes.items() if "node_down" in p.alerts})


def _going_down(overdue: Sequence[tuple[float, _Presence]]) -> list[_Presence]:
    """Nodes that went dark together last pushed up to an interval apart, so the first waits for the others."""
    late = [(seconds, presence) for seconds, presence in overdue if seconds > 0]
    if not late:
        return []
    longest, first = max(late, key=lambda pair: pair[0])
    patience = 1.1 * first.member.sender.push_interval - longest
    others_may_follow = any(-patience < seconds <= 0 for seconds, _ in overdue)
    return [] if others_may_follow else [presence for _, presence in late]


def _open_parcels(raws: Sequence[Raw], node: str) -> tuple[list[Parcel], list[str]]:
    parcels, refused = [], []
    for raw in raws:
        try:
            parcels.append(open_parcel(raw, node))
        except ValueError as error:
            refused.append(str(error))
    return parcels, refused
