"""Runs the demo: a hub in a temporary folder, fed by simulated nodes."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from gpuwatch.config.alerting import NotifySettings
from gpuwatch.config.daemon import HubSettings, ServerSettings
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Duration
from gpuwatch.daemon.address import fit_to_listener
from gpuwatch.daemon.schedule import PeriodicJob
from gpuwatch.daemon.serve import serve
from gpuwatch.daemon.state import open_state
from gpuwatch.demo.cluster import build_cluster
from gpuwatch.demo.feed import TICK_SECONDS, DemoFeed
from gpuwatch.demo.past import record_past
from gpuwatch.hub.main import hub_hooks, open_hub
from gpuwatch.server.listener import bind


def demo_settings(server: ServerSettings) -> Settings:
    """Only who may reach the server carries over: the site's Slack, Prometheus and thresholds are not the demo's."""
    return Settings(
        # There is nothing to hide from the network, unless a token was set on purpose.
        server=structs.replace(server, data_dir=None, external_url=None, allow_anonymous=True),
        # A simulated node is silent only when this process is short of CPU, which is no incident.
        hub=HubSettings(node_down_after=Duration(3600)),
        # Its incidents all arrive at once, so the first visitor need not wait for their messages.
        notify=NotifySettings(preview=True, group_wait=Duration(1)),
    )


def run_demo(listen: str, nodes: int, server: ServerSettings) -> None:
    with bind(listen) as listener, tempfile.TemporaryDirectory(prefix="gpuwatch-demo-") as folder:
        settings = fit_to_listener(demo_settings(server), listener)
        with open_state("hub", "demo", settings, Path(folder)) as state:
            hub, origin = open_hub(state), time.time()
            cluster = build_cluster(nodes, origin)
            record_past(state.cards, cluster, settings, origin)
            feed = DemoFeed(cluster, settings, hub)
            feed.backfill(origin)
            hooks = hub_hooks(state, hub)
            simulating = PeriodicJob("simulating", feed.tick, lambda: TICK_SECONDS, at_once=True)
            serve(state, listener, replace(hooks, periodic_jobs=[*hooks.periodic_jobs, simulating]))
