"""A generic JSON webhook."""

from collections.abc import Iterator
from typing import Self

from msgspec import to_builtins

from gpuwatch.config.settings import Settings
from gpuwatch.notify.notification import Notification, alert_link
from gpuwatch.notify.receivers.base import SendResult
from gpuwatch.notify.receivers.http import HttpReceiver

WEBHOOK_VERSION = 1


class WebhookReceiver(HttpReceiver):
    type, label = "webhook", "The webhook"

    @classmethod
    def from_settings(cls, settings: Settings) -> Iterator[Self]:
        if settings.webhook.url:
            yield cls("webhook", settings.webhook.url, settings, settings.webhook.token)

    def send(self, notification: Notification) -> SendResult:
        base_url = self.settings.server.external_url
        body = {
            "version": WEBHOOK_VERSION,
            "event": notification.event,
            "time": notification.time,
            "title": notification.title,
            "text": notification.as_text(),
            "alerts": [to_builtins(alert) | {"url": alert_link(base_url, alert)} for alert in notification.alerts],
        }
        return self.post(body)
