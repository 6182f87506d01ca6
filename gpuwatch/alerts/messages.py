"""The message log's entries, and one-off announcements."""

import json
from typing import Literal

import msgspec
from msgspec import Struct

# An `unanswered` message went out and may have arrived. A `failed` one met a passing fault, such as no connection.
MessageStatus = Literal["sent", "preview", "refused", "failed", "unanswered"]


class Message(Struct, frozen=True, kw_only=True):
    """One attempt to send a notification."""

    id: str
    time: float
    destination: str  # the receiver's name
    event: str  # firing, resolved, missed, reminder, digest or announcement; or a notice's failure, summary or run
    status: MessageStatus
    error: str | None = None
    text: str  # as a person would read it
    alert_count: int = 0
    alert_ids: tuple[str, ...] = ()  # the first hundred
    recipient: str | None = None  # the user, for a mail
    cleared: bool = False  # an admin has cleared its error, which is then no longer shown as its receiver's


class Announcement(Struct, frozen=True, kw_only=True):
    key: str
    time: float
    title: str
    lines: tuple[str, ...]
    done: bool = False


def to_json(value: object) -> bytes:
    """A command line that is not UTF-8 must not keep an alert from being stored or sent."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")
