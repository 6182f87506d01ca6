"""Builds the parts that an agent and a hub have in common."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import structs

from gpuwatch.cards.registry import CardRegistry
from gpuwatch.config.settings import CurrentSettings, Settings
from gpuwatch.daemon.heap import release_free_memory, share_one_arena
from gpuwatch.daemon.schedule import PeriodicJob
from gpuwatch.daemon.summaries import mail_summaries
from gpuwatch.notify.manager import AlertManager
from gpuwatch.server.cluster import Cluster
from gpuwatch.server.metrics.exposition import Exposition
from gpuwatch.server.status import DaemonNotices, Mode, Role
from gpuwatch.store.folder import claim_data_dir, default_data_dir
from gpuwatch.store.history import History, open_history
from gpuwatch.usage.digest import weekly_digest
from gpuwatch.usage.report_cache import ReportCache


@dataclass(frozen=True)
class AppState:
    """Only the code that assembles a daemon sees this. It passes each class and route the parts that it needs."""

    role: Role
    mode: Mode
    settings: CurrentSettings
    data_dir: Path
    clock: Callable[[], float]
    alerts: AlertManager
    history: History
    cards: CardRegistry
    cluster: Cluster = field(default_factory=Cluster)
    metrics: Exposition = field(default_factory=Exposition)
    notices: DaemonNotices = field(default_factory=dict)
    report_cache: ReportCache = field(default_factory=ReportCache)


def data_dir_for(role: Role, settings: Settings) -> Path:
    return Path(settings.server.data_dir).expanduser() if settings.server.data_dir else default_data_dir(role)


def without_outputs(settings: Settings) -> Settings:
    """For a demo or a replay, which must not write to the site's Slack or pass for its dashboard."""
    defaults = Settings()
    sections = "notify", "slack", "alertmanager", "webhook", "email", "history"
    outward = {name: getattr(defaults, name) for name in sections}
    return structs.replace(settings, server=structs.replace(settings.server, external_url=None), **outward)


@contextmanager
def open_state(
    role: Role, mode: Mode, settings: Settings, data_dir: Path, clock: Callable[[], float] = time.time
) -> Iterator[AppState]:
    share_one_arena()
    with ExitStack() as stack:
        stack.enter_context(claim_data_dir(data_dir))
        history = open_history(settings, data_dir, clock)
        stack.callback(history.close)
        cards = CardRegistry(data_dir)
        stack.callback(cards.close)
        cluster = Cluster()
        alerts = AlertManager(settings, data_dir, clock, cluster.set_maintenance)
        stack.callback(alerts.stop)
        alerts.start()
        yield AppState(role, mode, CurrentSettings(settings), data_dir, clock, alerts, history, cards, cluster)


def shared_periodic_jobs(state: AppState) -> list[PeriodicJob]:
    def maintain_history() -> None:
        state.report_cache.expire()
        state.history.maintain()
        state.cards.maintain(state.clock(), state.settings.value.history.usage_retention)
        state.history.database.release_cache()
        release_free_memory()
        if digest := weekly_digest(state.history, state.settings.value, state.clock()):
            state.alerts.announce(*digest)
        mail_summaries(state.alerts, state.history, state.cluster, state.settings.value, state.clock())

    return [PeriodicJob("maintaining history", maintain_history, lambda: 60)]
