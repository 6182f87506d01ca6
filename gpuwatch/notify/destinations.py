"""The destinations that the settings name, and the body that each kind of them is sent."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from msgspec import to_builtins

from gpuwatch.alerts.case import Event
from gpuwatch.alerts.lifecycle import open_alert
from gpuwatch.alerts.messages import to_json
from gpuwatch.alerts.routing import Address
from gpuwatch.config.settings import Settings
from gpuwatch.config.values import Secret
from gpuwatch.model.finding import Alert, node_finding
from gpuwatch.notify.alertmanager import alerts_endpoint, postable_alerts
from gpuwatch.notify.slack import slack_message
from gpuwatch.notify.wording import Letter, alert_link, note

if TYPE_CHECKING:
    from gpuwatch.notify.transport import Answer

WEBHOOK_VERSION = 1


class Envelope(NamedTuple):
    """One message, before it is laid out."""

    event: Event | Literal["announcement", "test"]
    letter: Letter
    alerts: Sequence[Alert] = ()
    told: Sequence[Alert | None] = ()  # how the destination last heard each of them
    time: float = 0


class Destination:
    type: ClassVar[str]
    label: ClassVar[str]  # in sentences
    most_alerts: ClassVar[int | None] = 500  # in one request
    least_gap: ClassVar[float] = 0.1  # seconds between requests

    def __init__(self, name: str, url: Secret | None, token: Secret | None, settings: Settings) -> None:
        self.name, self.url, self.token, self.settings = name, url, token, settings

    @property
    def address(self) -> Address:
        return Address(self.name, routed_as=self.type, takes_digest=False)

    def body(self, envelope: Envelope) -> object:
        raise NotImplementedError

    def send(self, envelope: Envelope) -> "Answer":
        return self._post(self.body(envelope))

    def _post(self, body: object) -> "Answer":
        from gpuwatch.notify.transport import Transport  # urllib3 costs memory that most agents need not spend

        url = self.url.reveal() if self.url else ""
        return Transport(self.label, url, self.token, self.settings.notify).post(to_json(body))


class Slack(Destination):
    type, label = "slack", "Slack"
    most_alerts = None  # it sums up what does not fit
    least_gap = 1  # Slack's rate limit

    @property
    def address(self) -> Address:
        return Address(self.name, routed_as=self.name, takes_digest=True)

    def body(self, envelope: Envelope) -> dict[str, object]:
        return slack_message(envelope.letter, self.settings.slack.members)

    def send(self, envelope: Envelope) -> "Answer":
        message = self.body(envelope)
        answer = self._post(message)
        if answer.outcome == "rejected":  # a layout that Slack will not take should not cost the alert
            return self._post({key: value for key, value in message.items() if key != "blocks"})
        return answer


class Webhook(Destination):
    type, label = "webhook", "The webhook"

    def body(self, envelope: Envelope) -> object:
        base_url = self.settings.server.external_url
        return {
            "version": WEBHOOK_VERSION,
            "event": envelope.event,
            "time": envelope.time,
            "title": envelope.letter.title,
            "text": envelope.letter.as_text(),
            "alerts": [to_builtins(alert) | {"url": alert_link(base_url, alert)} for alert in envelope.alerts],
        }


class Alertmanager(Destination):
    type, label = "alertmanager", "Alertmanager"

    def body(self, envelope: Envelope) -> object:
        return postable_alerts(envelope.alerts, envelope.told, self.settings.server.external_url, envelope.time)


def trial_envelope(node: str, now: float) -> Envelope:
    """For `gpuwatch notify test`. Alertmanager and the webhook need an alert, so it carries one of a made-up kind."""
    summary = f"This is a test, sent by gpuwatch notify test on {node}. Nothing is wrong."
    finding = node_finding("gpuwatch_test", "info", summary, evidence=(), fix="")
    letter = note("Test message from gpuwatch", [summary])
    return Envelope("test", letter, [open_alert(finding, node, now)], [None], now)


def destinations_of(settings: Settings) -> list[Destination]:
    found: list[Destination] = []
    # Preview needs no URL, so that one can see what Slack would get before setting it up.
    if settings.slack.webhook or settings.notify.preview:
        found.append(Slack("slack", settings.slack.webhook, None, settings))
    found += [Slack(channel.name, channel.webhook, None, settings) for channel in settings.notify.channels]
    replicas = settings.alertmanager.url.reveal().split() if settings.alertmanager.url else []
    for number, url in enumerate(replicas, 1):
        name = "alertmanager" if number == 1 else f"alertmanager-{number}"
        found.append(Alertmanager(name, Secret(alerts_endpoint(url)), settings.alertmanager.token, settings))
    if settings.webhook.url:
        found.append(Webhook("webhook", settings.webhook.url, settings.webhook.token, settings))
    return found
