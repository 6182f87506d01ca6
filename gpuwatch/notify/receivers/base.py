"""What a type of receiver provides: its instances, its scheduling and its transport."""

import ssl
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Literal, NamedTuple, Self

from gpuwatch.alerts.grouping import GroupingScheduler, Scheduler
from gpuwatch.alerts.record import Now
from gpuwatch.alerts.routing import RouteTarget
from gpuwatch.config.alerting import NotifySettings
from gpuwatch.config.settings import Settings
from gpuwatch.notify.notification import Notification

# failed: a passing fault, such as no connection. It delays everything for this receiver, briefly.
# refused: the receiver takes nothing until someone mends it, as with a revoked webhook.
# rejected: it will not take this notification, as with one bad address. Other notifications are not delayed.
# unanswered: the notification went out and may have arrived. Others are not delayed, and it is repeated only slowly.
Outcome = Literal["sent", "failed", "refused", "rejected", "unanswered"]

CA_SETTING = "notify.ca_file"
MAY_HAVE_ARRIVED = "though the message may have arrived"
# Once the request is out, giving up early risks a second copy: Slack can take a message and answer 12 s later.
# So the answer may take this many times `notify.timeout`, which makes a minute by default.
_ANSWER_TIMEOUTS = 6
_MAX_ANSWER_SECONDS = 600


def answer_timeout(settings: NotifySettings) -> float:
    return min(_ANSWER_TIMEOUTS * settings.timeout, _MAX_ANSWER_SECONDS)


def tls_context(settings: NotifySettings) -> ssl.SSLContext:
    """Raises OSError if `notify.ca_file` cannot be used."""
    context = ssl.create_default_context()  # which honours SSL_CERT_FILE and SSL_CERT_DIR
    if settings.ca_file:
        context.load_verify_locations(settings.ca_file)
    return context


class SendResult(NamedTuple):
    outcome: Outcome
    error: str | None = None  # a sentence for people, which never holds a URL or a token
    retry_after: float | None = None  # the seconds that the receiver asked for


class Receiver(ABC):
    """An instance holds settings and no state, since a reload replaces it."""

    type: ClassVar[str]
    max_alerts: ClassVar[int | None] = 500  # in one notification
    min_gap_seconds: ClassVar[float] = 0.1  # between two notifications
    max_retry_seconds: ClassVar[float] = 600
    is_idempotent: ClassVar[bool] = False  # a repeat changes nothing there, so repeats are not logged
    takes_announcements = False

    def __init__(self, name: str, endpoint: object, settings: Settings) -> None:
        """`endpoint` is compared after a reload, to forget the old one's failures. With None, it can only preview."""
        self.name, self.endpoint, self.settings = name, endpoint, settings

    @classmethod
    @abstractmethod
    def from_settings(cls, settings: Settings) -> Iterator[Self]:
        """The receivers of this type that are set up."""

    @abstractmethod
    def send(self, notification: Notification) -> SendResult:
        """Makes one attempt, on the receiver's own thread. It may block, but not for ever."""

    @property
    def route_target(self) -> RouteTarget:
        return RouteTarget(self.name, routed_as=self.type, is_chat=False)

    def new_scheduler(self, now: Now) -> Scheduler:
        return GroupingScheduler(now)
