"""What waits to be mailed to one user and what was mailed lately, and the daily limit that follows from it."""

import math
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

from msgspec import Struct, structs

from gpuwatch.model.notice import Notice

DAY = 86400
# A sweep of thousands of failing jobs must not grow the row without end.
_MAX_NOTICES, _MAX_KNOWN_KEYS = 50, 500
_MAX_NOTICE_AGE_SECONDS = 7 * DAY  # it outlasts a mail server that is down over a long weekend


class Importance(IntEnum):
    ROUTINE = 0  # waste, summaries, and news that is old or was told before
    WARNING = 1
    FAILURE = 2
    CRITICAL = 3


class SentMail(Struct, frozen=True, kw_only=True, omit_defaults=True):
    time: float
    address: str
    importance: Importance
    topics: tuple[str, ...] = ()
    previewed: bool = False


class Mailbox(Struct, kw_only=True, omit_defaults=True):
    """Stored as one row, so that the limit, the queue and the user's choice outlast a restart."""

    user: str
    notices: dict[str, Notice] = {}  # waiting, by key
    known_keys: dict[str, float] = {}  # when each notice of the last day was first offered
    sent: list[SentMail] = []  # in the last day
    opted_out: bool = False
    chosen_at: float = 0  # when the user last opted out or in

    @property
    def is_empty(self) -> bool:
        return not (self.notices or self.known_keys or self.sent or self.opted_out)

    def offer(self, notice: Notice, now: float, known_since: float = -math.inf) -> None:
        """Queues a new notice, or puts a better account in the place of one that still waits.

        A key that was first offered before `known_since` is new again.
        """
        if waiting := self.notices.get(notice.key):
            if notice.precedence < waiting.precedence:
                self.notices[notice.key] = structs.replace(notice, queued_at=waiting.queued_at)
            return
        if self.opted_out or self.known_keys.get(notice.key, -math.inf) > known_since:
            return
        self.notices[notice.key] = structs.replace(notice, queued_at=now)
        self.known_keys[notice.key] = now
        if len(self.notices) > _MAX_NOTICES:
            del self.notices[min(self.notices.values(), key=importance_of).key]
        if len(self.known_keys) > _MAX_KNOWN_KEYS:
            del self.known_keys[next(iter(self.known_keys))]

    def record_sent(self, mail: SentMail, notices: Iterable[Notice] = ()) -> None:
        self.sent.append(mail)
        for notice in notices:
            self.notices.pop(notice.key, None)

    def prune(self, now: float, retention_now: float) -> bool:
        """Says whether anything was dropped. A waiting notice ages by `retention_now`, which does not jump."""
        before = len(self.notices), len(self.known_keys), len(self.sent)
        oldest = retention_now - _MAX_NOTICE_AGE_SECONDS
        self.notices = {key: one for key, one in self.notices.items() if one.queued_at > oldest}
        self.known_keys = {key: time for key, time in self.known_keys.items() if now - time < DAY}
        self.sent = [mail for mail in self.sent if now - mail.time < DAY]
        return before != (len(self.notices), len(self.known_keys), len(self.sent))


class Mailboxes:
    """Every user's mailbox. `mark_unsaved` is called with each one that changes."""

    def __init__(self, mark_unsaved: Callable[[Mailbox], None]) -> None:
        self.by_user: dict[str, Mailbox] = {}
        self.opted_out: set[str] = set()
        self._mark_unsaved = mark_unsaved

    def restore(self, saved: Iterable[Mailbox]) -> None:
        self.by_user = {mailbox.user: mailbox for mailbox in saved} | self.by_user
        self.opted_out = {user for user, mailbox in self.by_user.items() if mailbox.opted_out}

    def was_offered(self, user: str, key: str) -> bool:
        return user in self.by_user and key in self.by_user[user].known_keys

    def edit(self, user: str) -> Mailbox:
        """The user's mailbox, marked to be saved."""
        mailbox = self.by_user.setdefault(user, Mailbox(user=user))
        self._mark_unsaved(mailbox)
        return mailbox

    def choose(self, user: str, wants_mail: bool, chosen_at: float) -> None:
        """An agent's spool can bring an old choice after a newer one, which then stands."""
        mailbox = self.edit(user)
        if chosen_at < mailbox.chosen_at:
            return
        mailbox.opted_out, mailbox.chosen_at = not wants_mail, chosen_at
        if wants_mail:
            self.opted_out.discard(user)
        else:
            self.opted_out.add(user)
            mailbox.notices.clear()

    def prune(self, now: float, retention_now: float) -> None:
        for mailbox in self.by_user.values():
            if mailbox.prune(now, retention_now):
                self._mark_unsaved(mailbox)
        self.by_user = {user: mailbox for user, mailbox in self.by_user.items() if not mailbox.is_empty}


def importance_of(notice: Notice) -> Importance:
    if notice.event == "summary":
        return Importance.ROUTINE
    return Importance.FAILURE if notice.failed else Importance.WARNING


def limit_lifts_at(importance: Importance, sent: Sequence[SentMail], max_per_day: int) -> float:
    """When a mail of this importance may next go to the address that was sent `sent`.

    Each level leaves one of the day's mails to each level above it. Of five, at most two are routine, three are
    warnings or less, and four are failures or less, so that one is always left for a critical alert.
    """
    lifts_at = -math.inf
    for level in range(importance, Importance.CRITICAL + 1):
        allowed = max(1, max_per_day - (Importance.CRITICAL - level))
        times = sorted(mail.time for mail in sent if mail.importance <= level)
        if len(times) >= allowed:
            lifts_at = max(lifts_at, times[-allowed] + DAY)
    return lifts_at
