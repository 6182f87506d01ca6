"""Series that an agent and a hub both have: alerts, delivery, storage and the process itself."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.metrics_core import Metric
from prometheus_client.process_collector import ProcessCollector

from gpuwatch import __version__
from gpuwatch.notify.manager import AlertManager
from gpuwatch.server.metrics.alerts import alert_counts
from gpuwatch.server.metrics.family import family
from gpuwatch.server.status import DaemonStatus
from gpuwatch.store.history import History

_PROCESS = ProcessCollector(registry=None)


def daemon_families(status: DaemonStatus, alerts: AlertManager, history: History) -> Iterator[Metric]:
    build = {"version": __version__, "role": status.role, "mode": status.mode}
    yield family("gpuwatch_build_info", "The release, and whether the data is live, a demo or a replay.", [(build, 1)])
    yield family("gpuwatch_ready", "1 while the data is fresh, as /readyz says.", [({}, not status.not_ready())])
    yield family(
        "gpuwatch_config_reload_ok", "0 if the latest reload was refused.", [({}, "config" not in status.notices)]
    )
    yield from alert_counts(alerts.firing())

    delivery = alerts.health()
    for name, field, description in (
        ("queued", "queued", "Alerts that are pending for a receiver."),
        ("sent_total", "sent", "Messages delivered."),
        ("failed_total", "failed", "Attempts to deliver that failed."),
        ("refused", "refused", "1 if the receiver's last answer was a refusal, such as 404."),
    ):
        samples = (({"destination": each.name}, getattr(each, field)) for each in delivery.destinations)
        yield family(f"gpuwatch_notifications_{name}", description, samples)
    yield family(
        "gpuwatch_storage_ok",
        "0 while a database cannot be written.",
        [
            ({"database": "alerts"}, delivery.storage_ok),
            ({"database": "history"}, not history.problem),
            ({"database": "cards"}, not status.cards.storage_error),
        ],
    )
    yield family(
        "gpuwatch_history_size_bytes",
        "The size of history on disk, measured once a minute.",
        [({}, history.size_bytes)],
    )
    yield from _PROCESS.collect()


def detector_failures(failures: Counter[str]) -> Metric:
    return family(
        "gpuwatch_detector_failures_total",
        "Evaluations in which a detector failed. Any is a bug.",
        (({"detector": name}, count) for name, count in failures.copy().items()),
    )
