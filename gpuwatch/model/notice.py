"""News for one user that is not an alert, and what users ask of the daemons."""

from typing import Literal

from msgspec import Struct

MAX_RUN_LINES, MAX_RUN_LINE_CHARS = 12, 500  # in what `gpuwatch run --notify` hands to the agent


class Notice(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """It never holds text from a job's log, so any receiver and the message log may have it."""

    key: str  # a user is sent one notice for each key
    event: Literal["failure", "summary", "run"]
    topic: str  # the same for notices that tell the same news, such as the failures of an array's tasks
    title: str
    lines: tuple[str, ...]
    facts: tuple[str, ...] = ()
    job_id: str | None = None  # for a link to its page
    failed: bool = False
    precedence: tuple[float, ...] = ()  # until it is sent, a notice with the same key and a lower one replaces it
    queued_at: float = 0


class UserRequest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a user asked of an agent, which checked who it was. It holds a notice or a choice."""

    node: str
    user: str
    time: float
    notice: Notice | None = None
    wants_mail: bool | None = None


class RequestReceipt(Struct, frozen=True, kw_only=True):
    user: str  # whom the agent took the caller for
    receiver: str | None  # the agent's own receiver that will send the notice
    passed_to_hub: bool
