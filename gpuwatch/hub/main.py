"""Runs the hub."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gpuwatch.config.settings import Settings
from gpuwatch.daemon.address import fit_to_listener
from gpuwatch.daemon.schedule import PeriodicJob
from gpuwatch.daemon.serve import Hooks, serve
from gpuwatch.daemon.state import AppState, data_dir_for, open_state
from gpuwatch.hub.core import Hub
from gpuwatch.hub.metrics import cluster_families, hub_families
from gpuwatch.hub.routes import hub_routes, take_push
from gpuwatch.pipeline.cluster import EVALUATION_INTERVAL_SECONDS
from gpuwatch.server.listener import bind
from gpuwatch.text import listed

_LOOPBACK = ("127.", "::1", "[::1]")
# Each push replaces a node's objects and makes almost no cycles. At Python's usual 700, the garbage collector walks
# every one of them for nothing, which takes 1.5% of a core at 1,000 nodes.
_GC_AFTER_ALLOCATIONS = 50_000


def open_hub(state: AppState, monotonic: Callable[[], float] = time.monotonic) -> Hub:
    return Hub(
        state.settings, state.data_dir, state.alerts, state.history, state.cards, state.cluster, state.clock, monotonic
    )


def hub_hooks(state: AppState, hub: Hub) -> Hooks:
    def evaluate() -> None:
        hub.evaluate()
        state.metrics.invalidate()
        if hub.overload.is_ongoing:
            state.notices["overload"] = (
                "The hub is overloaded and refuses some pushes, so readings and alerts may be late. "
                "Check its CPU and disk."
            )
        else:
            state.notices.pop("overload", None)
        if state.settings.value.history.prometheus and (closed := _closed_to_prometheus(hub)):
            state.notices["scrapes"] = (
                f"Prometheus cannot scrape agents that listen only on loopback, so {listed(closed, limit=3)} "
                "will have no charts. Start them with --listen :9480 and GPUWATCH_READ_TOKEN."
            )
        else:
            state.notices.pop("scrapes", None)

    return Hooks(
        periodic_jobs=[
            PeriodicJob("evaluating the cluster", evaluate, lambda: EVALUATION_INTERVAL_SECONDS),
            PeriodicJob("saving the inventory", hub.save_if_due, lambda: EVALUATION_INTERVAL_SECONDS),
        ],
        routes=hub_routes(hub),
        metrics=[lambda: cluster_families(state.cluster), lambda: hub_families(hub)],
        on_push=partial(take_push, hub),
        on_ingest_overload=hub.note_overload,
        reconfigure=hub.reconfigure,
    )


def _closed_to_prometheus(hub: Hub) -> list[str]:
    """Agents on other machines that were left with the default address."""
    return [
        member.sender.node
        for member in hub.members()
        if (member.sender.scrape_address or "").startswith(_LOOPBACK) and not member.address.startswith(_LOOPBACK)
    ]


def run_hub(read_settings: Callable[[], Settings]) -> None:
    settings = read_settings()
    with bind(settings.hub.listen) as listener:
        settings = fit_to_listener(settings, listener)
        with open_state("hub", "live", settings, data_dir_for("hub", settings)) as state:
            hub = open_hub(state)
            hooks = hub_hooks(state, hub)
            serve(
                state, listener, replace(hooks, read_settings=read_settings, gc_after_allocations=_GC_AFTER_ALLOCATIONS)
            )
            hub.save()
