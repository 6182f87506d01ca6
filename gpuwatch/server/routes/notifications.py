"""How the receivers are doing, and what they were sent."""

from typing import Annotated

from msgspec import Meta, structs
from werkzeug.exceptions import NotFound

from gpuwatch.alerts.messages import Message
from gpuwatch.notify.manager import AlertManager
from gpuwatch.notify.views import DestinationHealth, ManagerHealth
from gpuwatch.server.routing import PageQuery, Routes

routes = Routes()


class MessageQuery(PageQuery, kw_only=True):
    destination: Annotated[str | None, Meta(description="Only the messages for the receiver of this name.")] = None


class Notifications(ManagerHealth, frozen=True, kw_only=True):
    messages: list[Message]
    next: str | None


@routes.get("/api/v1/notifications")
def list_notifications(alerts: AlertManager, query: MessageQuery) -> Notifications:
    """Each receiver's state, and the last 200 attempts to send or preview a message, newest first."""
    messages = [message for message in alerts.messages() if query.destination in (None, message.destination)]
    if query.cursor:
        # Messages are dropped oldest first, so once the cursor's message is gone, no older one is left.
        ids = [message.id for message in messages]
        messages = messages[ids.index(query.cursor) + 1 :] if query.cursor in ids else []
    page = messages[: query.limit]
    following = page[-1].id if len(messages) > query.limit else None
    return Notifications(**structs.asdict(alerts.health()), messages=page, next=following)


@routes.post("/api/v1/receivers/<name>/retry", access="admin")
def retry_receiver(alerts: AlertManager, name: str) -> DestinationHealth:
    """Ends a receiver's back-off, so that what failed is tried again now. With nothing to try, it clears the error."""
    if health := alerts.retry(name):
        return health
    raise NotFound("There is no such receiver.")
