"""Series for what is firing."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client.metrics_core import Metric

from gpuwatch.model.finding import SEVERITY_RANK, Alert
from gpuwatch.model.kinds import LIVE_KINDS
from gpuwatch.server.metrics.family import family, workload_labels
from gpuwatch.text import label_text


def alert_counts(firing: Sequence[Alert]) -> Iterator[Metric]:
    """Counts of zero are exported too, so that a rule can tell no alerts from no data."""
    counts = Counter((alert.kind, alert.severity) for alert in firing)
    yield family(
        "gpuwatch_alerts",
        "Alerts firing now.",
        (
            ({"kind": kind, "severity": severity}, counts[kind, severity])  # type: ignore[index]
            for kind in LIVE_KINDS
            for severity in SEVERITY_RANK
        ),
    )


def alert_details(firing: Sequence[Alert]) -> Iterator[Metric]:
    alerts = [
        (
            {
                "id": alert.id,
                "node": alert.node,
                "kind": alert.kind,
                "severity": alert.severity,
                "gpu": ",".join(map(str, alert.gpus)),
                "user": label_text(",".join(alert.users)),
                "job_id": label_text(alert.job.id if alert.job else None),
                **(workload_labels(alert.job.namespace, alert.job.workload) if alert.job else {}),
            },
            alert,
        )
        for alert in firing
    ]
    for name, field, description in (
        ("start_time_seconds", "started_at", "When a firing alert began, in Unix seconds."),
        ("wasted_bytes", "wasted_bytes", "GPU memory that an alert's cause wastes."),
        ("eta_seconds", "eta_seconds", "The forecast time until memory runs out."),
        ("headroom_bytes", "headroom_bytes", "GPU memory that is free when a job with low headroom is at its peak."),
    ):
        yield family(f"gpuwatch_alert_{name}", description, ((labels, getattr(a, field)) for labels, a in alerts))
