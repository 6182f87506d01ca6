"""Serves a recording in the agent's pages."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from gpuwatch.agent.feed import Feed
from gpuwatch.agent.metrics import node_families
from gpuwatch.config.settings import Settings
from gpuwatch.daemon.address import fit_to_listener
from gpuwatch.daemon.serve import Duties, serve
from gpuwatch.daemon.station import kept_to_itself, open_station
from gpuwatch.errors import UserError
from gpuwatch.pipeline.node import Step
from gpuwatch.server.listener import bind


def serve_replay(node: str, steps: Iterable[Step], settings: Settings) -> None:
    """The clock stops at the last snapshot, so the pages show that moment, with the rest as history."""
    now = 0.0
    with bind(settings.agent.listen) as listener, tempfile.TemporaryDirectory(prefix="gpuwatch-replay-") as folder:
        settings = fit_to_listener(kept_to_itself(settings), listener)
        with open_station("agent", "replay", settings, Path(folder), lambda: now) as station:
            feed = Feed(station)
            for step in steps:
                now = step.report.time
                feed.publish(step)
            if not station.cluster.get(node):
                raise UserError("the recording holds no snapshot, so there is nothing to show")
            feed.flush()
            station.history.maintain()
            station.metrics.sources.append(lambda: node_families(station, node, feed))
            serve(station, listener, Duties())
