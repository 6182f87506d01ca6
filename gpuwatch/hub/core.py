"""Takes in agents' batches, and runs the cluster's pipeline over what they hold."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from gpuwatch import __version__
from gpuwatch.cards.registry import CardRegistry
from gpuwatch.config.settings import CurrentSettings, Settings
from gpuwatch.errors import UserError
from gpuwatch.hub.inventory import Member, load_inventory, save_inventory
from gpuwatch.hub.overload import Overload
from gpuwatch.hub.spool_records import open_spool_records
from gpuwatch.model.batch import Batch, Receipt, Sender, SpoolRecord
from gpuwatch.model.cluster import ClusterNode
from gpuwatch.model.gpu_sizes import GpuSize, gpu_sizes
from gpuwatch.model.summary import NodeSummary, without_readings
from gpuwatch.notify.manager import AlertManager
from gpuwatch.pipeline.cluster import ClusterPipeline
from gpuwatch.server.cluster import Cluster, LiveNode, silent_node
from gpuwatch.store.history import History

# Another agent may take a name once its holder has missed this many pushes, which is before the node counts as down.
_TAKEOVER_AFTER_PUSHES = 1.5
_SAVE_INVENTORY_EVERY_SECONDS = 600
# Saving costs about 0.15 ms a node. While nodes keep joining or going down, this holds it to 3% of the hub's time.
_MIN_SECONDS_BETWEEN_SAVES_PER_NODE = 0.005
# A batch that changes an alert makes the hub evaluate at once. This bounds what that costs in a storm.
_MIN_SECONDS_BETWEEN_EARLY_EVALUATIONS = 0.25
_LIST_GPU_SIZES_EVERY_SECONDS = 30
_UNKNOWN_AGENT = ""


class AgentRefused(Exception):
    """The batch is sound, but its sender cannot join."""


@dataclass
class _Node:
    member: Member  # what is kept on disk
    received: ClusterNode  # what cluster detectors see, with times by the monotonic clock
    has_pushed: bool = False  # since the hub started

    def is_reporting(self, now: float) -> bool:
        """Whether its agent still has a claim to the name."""
        is_recent = now - self.received.last_push_at < _TAKEOVER_AFTER_PUSHES * self.received.push_interval
        return is_recent and self.member.sender.agent_id != _UNKNOWN_AGENT and self.member.summary.up

    def may_have_rebooted(self, address: str, wall_time: float) -> bool:
        """An agent's id changes at each boot, so a machine that rebooted along with the hub comes back as a new agent.

        Until the hub hears from the agent in its inventory, that one keeps the name only against another address, and
        only if it had been pushing just before.
        """
        silent_seconds = wall_time - (self.member.summary.last_seen or 0)
        is_overdue = silent_seconds >= _TAKEOVER_AFTER_PUSHES * self.received.push_interval
        return not self.has_pushed and (is_overdue or address == self.member.address)


class Hub:
    def __init__(
        self,
        settings: CurrentSettings,
        data_dir: Path,
        alerts: AlertManager,
        history: History,
        cards: CardRegistry,
        cluster: Cluster,
        clock: Callable[[], float] = time.time,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._data_dir, self._clock, self._monotonic = settings, data_dir, clock, monotonic
        self._alerts, self._history, self._cards, self._cluster = alerts, history, cards, cluster
        self._lock = threading.Lock()
        self._save_lock = threading.Lock()  # taken before `_lock`, so that an older inventory never replaces a newer
        self._saved_at, self._evaluated_early_at = monotonic(), float("-inf")
        self.batches: Counter[str] = Counter()  # by outcome
        self.overload = Overload()
        self._nodes: dict[str, _Node] = {}
        for member in load_inventory(data_dir):
            self._add(member)
        self._unsaved = False
        self._gpu_sizes: tuple[GpuSize, ...] = ()
        self._gpu_sizes_due = -math.inf
        firing = alerts.firing()
        # The inventory may be lost or out of date. With no node, an alert could neither resolve nor be retired.
        for name in {alert.node for alert in firing if alert.kind != "hub_overloaded"} - self._nodes.keys():
            self._add(_new_member(Sender(node=name, agent_id=_UNKNOWN_AGENT, version=""), "an unknown address"))
        self.pipeline = ClusterPipeline(settings.value, (alert for alert in firing if alert.source == "hub"))
        for node in self._nodes.values():
            self._show(node, None)
        self._evaluate()

    def members(self) -> list[Member]:
        with self._lock:
            return [node.member for node in self._nodes.values()]

    def ingest(self, batch: Batch, address: str = "") -> Receipt:
        name, now = batch.sender.node, self._clock()
        with self._lock:
            node = self._admit(batch.sender, address)
            node.has_pushed = True
            records, refused, deferred = open_spool_records(batch, now, self._settings.value.history.retention)
            changes = [change for record in records for change in record.changes]
            overrides = self._settings.value.overrides
            if overrides.rules:
                # An agent of release 0.1.0 takes no overrides, and a newer one gets them only after a push.
                changes = [alert for alert in changes if not overrides.turn_off(alert)]
                firing = batch.firing and tuple(alert for alert in batch.firing if not overrides.turn_off(alert))
                batch = structs.replace(batch, firing=firing)
            skew = batch.sent_at - now
            _note_push(node.received, batch, skew, self._monotonic())
            # The hub's alerts go first, so that an agent's alert that one of them inhibits is never sent.
            if changes or not node.member.summary.up:
                self._evaluate_early()
            stored = self._alerts.update(name, changes, batch.firing)
            if batch.report:
                self._show(node, LiveNode(name, batch.report, (), now, round(skew, 1)))
            else:
                self._show(node, None, "Its agent has no fresh sample.")
        if batch.report:
            self._cards.observe(batch.report)
        self._cards.update(name, now, changes, batch.firing, [event for record in records for event in record.xids])
        stored &= self._store(records, refused)
        for request in (request for record in records for request in record.requests):
            self._alerts.take_request(request)
        maintenance = tuple(self._cluster.maintenance_of(name))
        return Receipt(
            version=__version__,
            stored=stored and not deferred,
            refused=tuple(refused),
            deferred=tuple(deferred) if stored else (),
            maintenance=maintenance,
            gpu_sizes=self._gpu_sizes,
            overrides=overrides.as_tables(),
        )

    def evaluate(self) -> None:
        """Runs the cluster's detectors. Call it once every EVALUATION_INTERVAL_SECONDS."""
        self.overload.update(self._monotonic())
        with self._lock:
            self._evaluate()
            if self._monotonic() >= self._gpu_sizes_due:
                self._gpu_sizes_due = self._monotonic() + _LIST_GPU_SIZES_EVERY_SECONDS
                reports = (node.received.report for node in self._nodes.values() if node.member.summary.up)
                self._gpu_sizes = gpu_sizes((report.node, report.gpus) for report in reports if report)

    def save_if_due(self) -> None:
        """Call it about once a second, on another thread than `evaluate`, which a slow disk must not delay."""
        wait = (
            _MIN_SECONDS_BETWEEN_SAVES_PER_NODE * len(self._nodes) if self._unsaved else _SAVE_INVENTORY_EVERY_SECONDS
        )
        if self._monotonic() - self._saved_at >= wait:
            self.save()

    def note_overload(self, address: str) -> None:
        """A push from this address was refused. This takes no lock, because the server's event loop calls it."""
        self.overload.note_refusal(address, self._monotonic())

    def reconfigure(self, settings: Settings) -> None:
        with self._lock:
            self.pipeline.reconfigure(settings)

    def retire(self, name: str) -> bool:
        """Returns False if there is no such node."""
        with self._lock:
            node = self._nodes.get(name)
            if node is None:
                return False
            if node.is_reporting(self._monotonic()):
                raise UserError(f"{name} is still reporting, and would come back. Stop its agent first.")
            del self._nodes[name]
            self.pipeline.retire(name)
            self._alerts.retire(name)
            self._cluster.remove(name)
        self._cards.update(name, self._clock(), firing=())
        self.save()
        return True

    def save(self) -> None:
        """Pushes go on meanwhile, so neither a large inventory nor a slow disk holds them up."""
        with self._save_lock:
            with self._lock:
                self._saved_at, self._unsaved = self._monotonic(), False
                nodes = [(node.member, node.received.report) for node in self._nodes.values()]
            members = (
                structs.replace(member, summary=without_readings(member.summary, report)) for member, report in nodes
            )
            if not save_inventory(self._data_dir, members):
                self._unsaved = True

    def _admit(self, sender: Sender, address: str) -> _Node:
        node, now = self._nodes.get(sender.node), self._monotonic()
        if node is None:
            if len(self._nodes) >= self._settings.value.hub.max_nodes:
                raise AgentRefused("The hub is full: raise hub.max_nodes, or retire nodes that are gone.")
            return self._add(_new_member(sender, address))
        if sender.agent_id != node.member.sender.agent_id:
            if node.is_reporting(now) and not node.may_have_rebooted(address, self._clock()):
                node.received.duplicate_address, node.received.duplicate_push_at = address, now
                raise AgentRefused(
                    f"Another agent, at {node.member.address}, reports as {sender.node}. "
                    "If this one does not replace it, give it its own name with --node."
                )
            node.received.duplicate_address, self._unsaved = None, True
        node.member = structs.replace(node.member, sender=sender, address=address)
        node.received.address = address
        return node

    def _add(self, member: Member) -> _Node:
        sender, now = member.sender, self._monotonic()
        received = ClusterNode(
            name=sender.node,
            push_interval=sender.push_interval,
            last_push_at=now,
            last_sample_at=now,
            address=member.address,
            firing=[alert for alert in self._alerts.firing(sender.node) if alert.source == "agent"],
        )
        self._nodes[sender.node], self._unsaved = _Node(member, received), True
        return self._nodes[sender.node]

    def _evaluate_early(self) -> None:
        if self._monotonic() - self._evaluated_early_at >= _MIN_SECONDS_BETWEEN_EARLY_EVALUATIONS:
            self._evaluate()
            self._evaluated_early_at = self._monotonic()

    def _evaluate(self) -> None:
        nodes = [node.received for node in self._nodes.values()]
        step = self.pipeline.step(nodes, self._clock(), self._monotonic(), self.overload.refused_at)
        self._alerts.update(None, step.changes, step.firing)
        stale = self._alerts.stale_nodes()
        for name in self._nodes.keys() & {alert.node for alert in step.changes}:
            live = self._cluster.get(name)
            self._show(self._nodes[name], live if live and live.report and name not in stale else None)

    def _show(self, node: _Node, live: LiveNode | None, problem: str | None = None) -> None:
        """Gives the pages the node with its current alerts. `live` is None while its readings are unknown."""
        name, before = node.received.name, node.member.summary
        firing = self._alerts.firing(name)
        if live:
            live = LiveNode(name, live.report, firing, live.last_seen, live.clock_skew)
        else:
            known = structs.replace(before, problem=problem) if problem else before
            live = silent_node(known, node.received.report, firing, up=name not in self._alerts.stale_nodes())
        # Both are cached now, so that the overview need not compute a thousand at once.
        summary, _ = live.summary, live.compact_json
        self._unsaved |= summary.up != before.up or len(summary.gpus) != len(before.gpus)
        node.member = structs.replace(node.member, summary=summary)
        self._cluster.put(live)

    def _store(self, records: Sequence[SpoolRecord], refused: list[str]) -> bool:
        stored = True
        rollups = [rollup for record in records for rollup in record.rollups]
        try:
            stored = not rollups or self._history.add(rollups, are_decoded=True)
        except ValueError:
            for rollup in rollups:  # nothing was written, so find the bad ones and keep the rest
                try:
                    stored &= self._history.add([rollup])
                except ValueError as error:
                    refused.append(str(error))
        for postmortem in (postmortem for record in records for postmortem in record.postmortems):
            try:
                stored &= self._history.add_postmortem(postmortem)
                self._alerts.queue_failure_notices([postmortem.postmortem])
            except ValueError as error:
                refused.append(str(error))
        return stored


def _new_member(sender: Sender, address: str) -> Member:
    return Member(sender=sender, address=address, summary=NodeSummary(name=sender.node, up=True, last_seen=None))


def _note_push(node: ClusterNode, batch: Batch, skew: float, now: float) -> None:
    node.last_push_at, node.push_interval = now, batch.sender.push_interval
    node.clock_skews = (*node.clock_skews[-1:], skew)
    if batch.report:
        node.last_sample_at, node.report = now, batch.report
    if batch.firing is not None:
        node.firing = batch.firing
