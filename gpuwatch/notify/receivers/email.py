"""E-mail, which goes to each job's owner and not to one place."""

from collections.abc import Iterator
from typing import Self

from gpuwatch.alerts.routing import RouteTarget
from gpuwatch.config.settings import Settings
from gpuwatch.notify.notification import Notification
from gpuwatch.notify.receivers.base import Receiver, SendResult


class EmailReceiver(Receiver):
    type = "email"
    max_retry_seconds = 3600  # an address that does not exist is refused for days

    @classmethod
    def from_settings(cls, settings: Settings) -> Iterator[Self]:
        # Preview needs no server, so that one can see who would get what before setting one up.
        if settings.email.url or (settings.notify.preview and settings.email.has_addresses):
            yield cls("email", settings.email.url, settings)

    @property
    def route_target(self) -> RouteTarget:
        return RouteTarget(self.name, self.type, is_chat=False, address_of=self.settings.email.address_of)

    def address_for(self, notification: Notification) -> str | None:
        """A notification for nobody in particular, as a test can be, goes to the sender's own address."""
        email = self.settings.email
        return email.address_of(notification.recipient) if notification.recipient else email.sender_parts[1]

    def send(self, notification: Notification) -> SendResult:
        # smtplib and the email package cost memory that most agents need not spend.
        from gpuwatch.notify.receivers.email_layout import email_message
        from gpuwatch.notify.receivers.smtp import submit

        if not (address := self.address_for(notification)):
            return SendResult("rejected", f"{notification.recipient} has no address, or is in email.skip_users")
        message = email_message(notification, self.settings.email, address)
        return submit(message.as_bytes(), address, self.settings.email, self.settings.notify)
