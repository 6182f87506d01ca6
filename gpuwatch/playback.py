"""Serves a replay in the dashboard: one recording as an agent would, and several as a hub would."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from gpuwatch.agent.feed import Feed
from gpuwatch.agent.latest import LatestSample
from gpuwatch.agent.metrics import node_families
from gpuwatch.config.history import HistorySettings
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Duration
from gpuwatch.daemon.address import fit_to_listener
from gpuwatch.daemon.serve import Hooks, serve
from gpuwatch.daemon.state import AppState, open_state, without_outputs
from gpuwatch.errors import UserError
from gpuwatch.hub.metrics import cluster_families
from gpuwatch.pipeline.cluster import ClusterStep
from gpuwatch.pipeline.node import Step
from gpuwatch.server.cluster import silent_node
from gpuwatch.server.listener import bind
from gpuwatch.store.postmortems import MAX_PER_NODE

# Nothing in a replay expires, however long its recording is or however far its clock jumped.
_RETENTION = Duration(100 * 365 * 86400)


def serve_replay(nodes: Sequence[str], steps: Iterable[Step | ClusterStep], settings: Settings) -> None:
    """The clock stops at the last snapshot, so the pages show that moment, with the rest as history."""
    now = 0.0
    with bind(settings.agent.listen) as listener, tempfile.TemporaryDirectory(prefix="gpuwatch-replay-") as folder:
        settings = fit_to_listener(without_outputs(settings), listener)
        settings = structs.replace(settings, history=HistorySettings(retention=_RETENTION, usage_retention=_RETENTION))
        with open_state("hub" if len(nodes) > 1 else "agent", "replay", settings, Path(folder), lambda: now) as state:
            feeds = {
                node: Feed(state.alerts, state.history, state.cards, state.cluster, settings.agent.push_interval)
                for node in nodes
            }
            postmortems: set[tuple[str, str]] = set()
            for step in steps:
                now = step.time
                if isinstance(step, Step):
                    feeds[step.report.node].publish(step)
                    postmortems.update((step.report.node, record.postmortem.id) for record in step.postmortems)
                else:
                    state.alerts.update(None, step.changes, step.firing)
            if not state.cluster.nodes():
                raise UserError("the recording holds no snapshot, so there is nothing to show")
            for node, count in Counter(node for node, _ in postmortems).items():
                if count > MAX_PER_NODE:
                    state.notices[f"post-mortems of {node}"] = (
                        f"Only the latest {MAX_PER_NODE} of {node}'s {count} post-mortems are shown. "
                        "`gpuwatch replay` prints them all."
                    )
            for feed in feeds.values():
                feed.flush()
            state.history.maintain()
            if state.role == "hub":
                _show_hub_alerts(state)
                hooks = Hooks(metrics=[lambda: cluster_families(state.cluster)])
            else:
                latest = LatestSample(nodes[0], state.cluster, state.settings)
                hooks = Hooks(metrics=[lambda: node_families(latest, feeds[nodes[0]], settings.metrics)])
            serve(state, listener, hooks)


def _show_hub_alerts(state: AppState) -> None:
    """Each node's feed knows only the alerts of that node's agent."""
    for node in state.cluster.nodes():
        firing, is_down = state.alerts.firing(node.name), node.name in state.alerts.stale_nodes()
        state.cluster.put(
            silent_node(node.summary, node.report, firing, up=False) if is_down else replace(node, firing=firing)
        )
