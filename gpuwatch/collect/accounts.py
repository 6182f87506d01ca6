"""Users' names and groups, from a directory that may be slow or down."""

import contextlib
import functools
import grp
import os
import pwd
import time
from dataclasses import dataclass
from typing import NamedTuple

from gpuwatch.collect.background import Background, Future

_FIRST_WAIT = 0.5  # for a user not seen before; after that, the answer is picked up whenever it comes
_KEEP_FOR = 600
_KEEP_UNKNOWN_FOR = 60
_MAX_USERS = 4096
_MAX_GROUPS = 1024


class Account(NamedTuple):
    name: str | None = None
    groups: tuple[str, ...] | None = None


@dataclass
class _Entry:
    account: Account = Account()  # noqa: RUF009
    expires: float = 0
    lookup: Future[Account] | None = None


def _clean(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _group_ids(user: pwd.struct_passwd) -> list[int]:
    """os.getgrouplist holds the GIL while it waits for the directory, which would stop the whole agent."""
    import ctypes

    count = ctypes.c_int(_MAX_GROUPS)
    ids = (ctypes.c_uint * _MAX_GROUPS)()
    ctypes.CDLL(None).getgrouplist(os.fsencode(user.pw_name), ctypes.c_uint(user.pw_gid), ids, ctypes.byref(count))
    return list(ids[: min(count.value, _MAX_GROUPS)])


def look_up(uid: int) -> Account:
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return Account()
    groups = set()
    for gid in _group_ids(user):
        with contextlib.suppress(KeyError):
            groups.add(_clean(grp.getgrgid(gid).gr_name))
    return Account(_clean(user.pw_name), tuple(sorted(groups)))


class Accounts:
    def __init__(self) -> None:
        self._background = Background("accounts", most_threads=4)
        self._entries: dict[int, _Entry] = {}

    def get(self, uid: int, until: float) -> Account:
        """What is known by `until` at the latest. A name once known is kept while the directory is away."""
        now = time.monotonic()
        wait = 0.0
        if (entry := self._entries.get(uid)) is None:
            if len(self._entries) >= _MAX_USERS:
                del self._entries[next(iter(self._entries))]
            entry = self._entries[uid] = _Entry()
            wait = min(_FIRST_WAIT, until - now)
        if entry.lookup is None and now >= entry.expires:
            entry.lookup = self._background.start(functools.partial(look_up, uid))
        if entry.lookup and entry.lookup.wait(wait):
            lookup, entry.lookup = entry.lookup, None
            found = lookup.result()
            entry.account = found if found.name else entry.account
            entry.expires = now + (_KEEP_FOR if found.name else _KEEP_UNKNOWN_FOR)
        return entry.account

    def close(self) -> None:
        self._background.close()
