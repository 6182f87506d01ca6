"""Runs the agent."""

import hashlib
import ipaddress
import logging
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from prometheus_client.metrics_core import Metric

from gpuwatch import __version__
from gpuwatch.agent.checkpoint import CheckpointFile
from gpuwatch.agent.core import Agent
from gpuwatch.agent.feed import Feed
from gpuwatch.agent.late_toolkit import LateToolkit
from gpuwatch.agent.latest import LatestSample
from gpuwatch.agent.metrics import node_families, sampler_families, uplink_families
from gpuwatch.agent.own_routes import own_routes
from gpuwatch.agent.routes import agent_routes
from gpuwatch.collect.host import read_boot_id
from gpuwatch.collect.sampler import Sampler
from gpuwatch.config.daemon import join_address
from gpuwatch.config.settings import Settings
from gpuwatch.daemon.address import fit_to_listener
from gpuwatch.daemon.schedule import PeriodicJob
from gpuwatch.daemon.serve import Hooks, serve
from gpuwatch.daemon.state import AppState, data_dir_for, open_state
from gpuwatch.model.batch import Sender
from gpuwatch.server.listener import bind
from gpuwatch.server.metrics.daemon import detector_failures

if TYPE_CHECKING:
    from gpuwatch.agent.uplink import Uplink

log = logging.getLogger(__name__)


def run_agent(read_settings: Callable[[], Settings]) -> None:
    if sys.version_info < (3, 11, 5):
        # These Pythons, such as Debian 12's, hold the GIL during vfork, so a hung start would stop every thread.
        vars(subprocess)["_USE_VFORK"] = False
    settings = read_settings()
    node = settings.agent.node_name
    with ExitStack() as stack:
        listener = stack.enter_context(bind(settings.agent.listen))
        settings = fit_to_listener(settings, listener)
        state = stack.enter_context(open_state("agent", "live", settings, data_dir_for("agent", settings)))
        latest, uplink = LatestSample(node, state.cluster, state.settings), None
        if settings.agent.hub:
            from gpuwatch.agent.uplink import Uplink  # a lone agent does without the HTTP client's memory

            sender = _sender(settings, state.data_dir, node, listener)
            uplink = Uplink(
                sender,
                state.settings,
                state.data_dir,
                latest,
                state.notices,
                on_maintenance=state.alerts.follow_maintenance,
            )
            if state.alerts.health().destinations:  # as when one config file serves the hub and its agents
                log.warning("this agent sends notifications itself, so they come twice if its hub sends them too")
        agent, hooks = build_agent(state, latest, stack.enter_context(Sampler(settings, state.data_dir)), uplink)
        if uplink:
            uplink.start()
            stack.callback(uplink.stop)
        serve(state, listener, replace(hooks, read_settings=read_settings))
        agent.finish()


def build_agent(
    state: AppState, latest: LatestSample, sampler: Sampler, uplink: "Uplink | None"
) -> tuple[Agent, Hooks]:
    settings, alerts = state.settings.value, state.alerts
    for former_name in {alert.node for alert in alerts.firing()} - {latest.node}:
        alerts.retire(former_name)
        state.cards.update(former_name, state.clock(), firing=())
    feed = Feed(
        alerts, state.history, state.cards, state.cluster, settings.agent.push_interval, uplink.send if uplink else None
    )
    checkpoint, late_toolkit = CheckpointFile(state.data_dir), LateToolkit(state.data_dir)
    agent = Agent(latest, settings, sampler, checkpoint, alerts.firing(), feed, state.notices, late_toolkit)

    def sample() -> None:
        is_first = latest.taken_at is None
        if uplink:
            agent.follow_overrides(uplink.overrides.rules)
        agent.sample()
        if is_first and uplink:
            uplink.wake()
        state.metrics.refresh()

    def families() -> Iterator[Metric]:
        yield from node_families(latest, feed, state.settings.value.metrics)
        yield from sampler_families(sampler.health())
        yield detector_failures(agent.pipeline.detector_failures)
        if uplink:
            yield from uplink_families(uplink)

    def reconfigure(new: Settings) -> None:
        if uplink:
            uplink.reconfigure(new)
        agent.reconfigure(new)

    return agent, Hooks(
        periodic_jobs=[PeriodicJob("sampling", sample, lambda: state.settings.value.agent.interval, at_once=True)],
        routes=[*agent_routes(latest.node, sampler), *own_routes(latest.node, uplink.send if uplink else None)],
        metrics=[families],
        not_ready=latest.not_ready,
        reconfigure=reconfigure,
        interrupt=agent.interrupt,
    )


def _sender(settings: Settings, data_dir: Path, node: str, listener: socket.socket) -> Sender:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = ""
    return Sender(
        node=node,
        agent_id=_agent_id(data_dir),
        version=__version__,
        scrape_address=settings.agent.advertise or join_address(host, port),
        scrape_scheme="https" if settings.server.tls_certificate else "http",
    )


def _agent_id(data_dir: Path) -> str:
    """Derives the id from the boot and the data folder, because a stored id would be cloned with a disk image."""
    machine, folder = read_boot_id() or socket.gethostname(), data_dir.stat()
    return hashlib.sha256(f"{machine} {folder.st_dev} {folder.st_ino}".encode()).hexdigest()[:16]
