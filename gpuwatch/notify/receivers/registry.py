"""Every type of receiver."""

from gpuwatch.config.settings import Settings
from gpuwatch.notify.receivers.alertmanager import AlertmanagerReceiver
from gpuwatch.notify.receivers.base import Receiver
from gpuwatch.notify.receivers.email import EmailReceiver
from gpuwatch.notify.receivers.slack import SlackReceiver
from gpuwatch.notify.receivers.webhook import WebhookReceiver

RECEIVER_TYPES: list[type[Receiver]] = [SlackReceiver, AlertmanagerReceiver, WebhookReceiver, EmailReceiver]


def receivers_of(settings: Settings) -> dict[str, Receiver]:
    """The receivers that are set up, by name."""
    return {receiver.name: receiver for each in RECEIVER_TYPES for receiver in each.from_settings(settings)}
