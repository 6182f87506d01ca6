"""Prometheus Alertmanager, through its API v2."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Self

from gpuwatch.alerts.grouping import RESEND_INTERVAL_SECONDS, ResendScheduler, Scheduler
from gpuwatch.alerts.record import Now
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Secret
from gpuwatch.model.finding import Alert
from gpuwatch.model.kinds import title_of
from gpuwatch.notify.notification import Notification, alert_link
from gpuwatch.notify.receivers.base import SendResult
from gpuwatch.notify.receivers.http import HttpReceiver
from gpuwatch.text import printable

# As in Prometheus: an alert outlives three resends that go missing.
_LIFETIME_SECONDS = 4 * RESEND_INTERVAL_SECONDS


class AlertmanagerReceiver(HttpReceiver):
    type, label = "alertmanager", "Alertmanager"
    max_retry_seconds = RESEND_INTERVAL_SECONDS  # after a longer wait its alerts would lapse
    is_idempotent = True

    @classmethod
    def from_settings(cls, settings: Settings) -> Iterator[Self]:
        replicas = settings.alertmanager.url.reveal().split() if settings.alertmanager.url else []
        for number, url in enumerate(replicas, 1):
            name = "alertmanager" if number == 1 else f"alertmanager-{number}"
            yield cls(name, Secret(_alerts_endpoint(url)), settings, settings.alertmanager.token)

    def new_scheduler(self, now: Now) -> Scheduler:
        return ResendScheduler()

    def send(self, notification: Notification) -> SendResult:
        result = self.post(_postable_alerts(notification, self.settings.server.external_url))
        # A second copy does no harm, so it need not wait as long as it would for Slack.
        return result._replace(outcome="failed") if result.outcome == "unanswered" else result


def _alerts_endpoint(url: str) -> str:
    base, mark, query = url.partition("?")
    return base.rstrip("/").removesuffix("/api/v2/alerts") + "/api/v2/alerts" + mark + query


def _postable_alerts(notification: Notification, base_url: str | None) -> list[dict[str, Any]]:
    """Alertmanager identifies alerts by label, so if the severity or the owner has changed, the old one is ended."""
    pairs = zip(notification.alerts, notification.last_notified, strict=True)
    ended = [last or alert for alert, last in pairs if last or alert.state != "firing"]
    firing = [alert for alert in notification.alerts if alert.state == "firing"]
    # Of two alerts with the same labels the later one stays, and the hub's knows more than an agent's.
    firing.sort(key=lambda alert: alert.source == "hub")
    by_labels = {tuple(_labels(alert).items()): (alert, False) for alert in ended}
    by_labels |= {tuple(_labels(alert).items()): (alert, True) for alert in firing}
    return [_postable(alert, is_firing, base_url, notification.time) for alert, is_firing in by_labels.values()]


def _postable(alert: Alert, firing: bool, base_url: str | None, now: float) -> dict[str, Any]:
    # An end in the future would mean firing, and one before the start is refused; nodes' clocks may give either.
    # Ending a second ago allows for Alertmanager's own clock being slightly behind.
    ends_at = now + _LIFETIME_SECONDS if firing else now - 1
    annotations = {
        "title": title_of(alert.kind),
        "summary": alert.summary,
        "fix": alert.fix,
        "confidence": alert.confidence,
        "pids": ",".join(map(str, alert.pids)),
        "alert_id": alert.id,
        # These are not labels: `source` is taken, and `nodes` may grow while the alert stays the same.
        "raised_by": alert.source,
        "nodes": ",".join(alert.nodes),
    }
    postable = {
        "labels": _labels(alert),
        "annotations": _text_only(annotations) | {"description": "\n".join(map(printable, alert.evidence))},
        "startsAt": _timestamp(max(1, min(alert.started_at, now - 1))),
        "endsAt": _timestamp(ends_at),
    }
    link = alert_link(base_url, alert)
    return postable | {"generatorURL": link} if link else postable


def _labels(alert: Alert) -> dict[str, str]:
    # `job` is left to Prometheus, where it means the scrape job.
    return _text_only(
        {
            "alertname": alert.kind,
            "source": "gpuwatch",
            "kind": alert.kind,
            "severity": alert.severity,
            "node": alert.node,
            "gpu": ",".join(map(str, alert.gpus)),
            "uuid": alert.mig_uuid or ",".join(sorted(alert.gpu_uuids)),
            "user": ",".join(alert.users),
            "job_id": alert.job and alert.job.id,
            "job_group": alert.job and alert.job.group,
            "account": alert.job and alert.job.account,
            "namespace": alert.job and alert.job.namespace,
            "workload": alert.job and alert.job.workload,
        }
    )


def _text_only(fields: dict[str, Any]) -> dict[str, str]:
    return {name: printable(value) for name, value in fields.items() if value}


def _timestamp(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
