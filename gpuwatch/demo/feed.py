"""Simulates the agents: runs each simulated node through its own pipeline, and pushes to the hub."""

import math
import time
from collections.abc import Sequence

import msgspec

from gpuwatch import __version__
from gpuwatch.cards.updates import xid_events
from gpuwatch.config.settings import Settings
from gpuwatch.demo.node import SimulatedNode
from gpuwatch.hub.core import Hub
from gpuwatch.model.batch import Batch, Sender, SpoolRecord
from gpuwatch.model.cards import XidEvent
from gpuwatch.pipeline.node import Pipeline
from gpuwatch.rollups import RollupBuilder

TICK_SECONDS = 2
_MIN_ROLLUP_SECONDS = 10
# However large the cluster, only this many nodes are sampled at every tick and start with hours of history.
_MAX_FULL_RATE_NODES = 12
# The other nodes take turns, which bounds the work of a tick.
_OTHERS_PER_TICK = 25
# They share this many samples of history, which bounds the wait at start-up.
_OTHERS_HISTORY_SAMPLES = 600
# The seconds before the start at which history is sampled: coarsely at first, and finely where it is looked at most.
_BACKFILL_AGES = (*range(3 * 3600, 3600, -120), *range(3600, 600, -60), *range(600, -1, -20))


class SimulatedAgent:
    def __init__(self, node: SimulatedNode, settings: Settings, interval: float) -> None:
        self._node = node
        self._pipeline = Pipeline(node.name, settings, has_hub=True)
        self._rollup_builder = RollupBuilder(max(_MIN_ROLLUP_SECONDS, interval))
        self._sender = Sender(node=node.name, agent_id=node.name, version=__version__, push_interval=interval)
        self._sampled_at = 0.0

    def batch(self, times: Sequence[float]) -> Batch:
        """Samples the node at each of `times`."""
        changes, rollups, postmortems = [], [], []
        xids: list[XidEvent] = []
        for moment in times:
            step = self._pipeline.step(self._node.snapshot(moment, since=self._sampled_at))
            self._sampled_at = moment
            changes += step.changes
            postmortems += step.postmortems
            xids += xid_events(step.report)
            if rollup := self._rollup_builder.add(step.report, step.firing):
                rollups.append(rollup)
        spool_record = SpoolRecord(
            changes=tuple(changes), rollups=tuple(rollups), postmortems=tuple(postmortems), xids=tuple(xids)
        )
        return Batch(
            sender=self._sender,
            sent_at=time.time(),
            report=step.report,
            firing=tuple(step.firing),
            spool_records=(msgspec.Raw(msgspec.msgpack.encode(spool_record)),),
        )


class DemoFeed:
    def __init__(self, nodes: Sequence[SimulatedNode], settings: Settings, hub: Hub) -> None:
        self._hub = hub
        others = nodes[_MAX_FULL_RATE_NODES:]
        self._turns = max(1, math.ceil(len(others) / _OTHERS_PER_TICK))
        self._full_rate = [SimulatedAgent(node, settings, TICK_SECONDS) for node in nodes[:_MAX_FULL_RATE_NODES]]
        self._others = [SimulatedAgent(node, settings, TICK_SECONDS * self._turns) for node in others]
        self._ticks = 0

    def backfill(self, until: float) -> None:
        times = [until - age for age in _BACKFILL_AGES]
        share = max(1, _OTHERS_HISTORY_SAMPLES // max(1, len(self._others)))
        for agent in self._full_rate:
            self._hub.ingest(agent.batch(times))
        for agent in self._others:
            self._hub.ingest(agent.batch(times[-share:]))

    def tick(self) -> None:
        for agent in [*self._full_rate, *self._others[self._ticks % self._turns :: self._turns]]:
            self._hub.ingest(agent.batch([time.time()]))
        self._ticks += 1
