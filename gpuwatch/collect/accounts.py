"""Users' names and groups, from a directory service such as LDAP, which may be slow or down."""

import contextlib
import functools
import grp
import os
import pwd
import time
from dataclasses import dataclass
from typing import NamedTuple

from gpuwatch.collect.background import BackgroundCall, DaemonThreadPool

# A sample waits this long for a new user's name. A slower answer is picked up by a later sample.
_FIRST_LOOKUP_WAIT_SECONDS = 0.5
_CACHE_SECONDS = 600
_UNKNOWN_USER_CACHE_SECONDS = 60
_MAX_CACHED_USERS = 4096
_MAX_GROUPS_PER_USER = 1024


class Account(NamedTuple):
    name: str | None = None
    groups: tuple[str, ...] | None = None


@dataclass
class _CachedAccount:
    lookup: BackgroundCall[Account]
    account: Account = Account()  # noqa: RUF009
    expires: float = 0


def _valid_text(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _group_ids(user: pwd.struct_passwd) -> list[int]:
    """os.getgrouplist holds the GIL while it waits for the directory, which would stop the whole agent."""
    import ctypes

    count = ctypes.c_int(_MAX_GROUPS_PER_USER)
    ids = (ctypes.c_uint * _MAX_GROUPS_PER_USER)()
    ctypes.CDLL(None).getgrouplist(os.fsencode(user.pw_name), ctypes.c_uint(user.pw_gid), ids, ctypes.byref(count))
    return list(ids[: min(count.value, _MAX_GROUPS_PER_USER)])


def look_up(uid: int) -> Account:
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        return Account()
    groups = set()
    for gid in _group_ids(user):
        with contextlib.suppress(KeyError):
            groups.add(_valid_text(grp.getgrgid(gid).gr_name))
    return Account(_valid_text(user.pw_name), tuple(sorted(groups)))


def user_name(uid: int) -> str:
    """The uid itself stands for a user who is not known. The call blocks while the directory service is slow."""
    try:
        return _known_name(uid)
    except KeyError:
        return str(uid)


@functools.lru_cache(maxsize=256)  # an error is not cached, so a name is found once the directory service is back
def _known_name(uid: int) -> str:
    return pwd.getpwuid(uid).pw_name


class Accounts:
    def __init__(self) -> None:
        self._pool = DaemonThreadPool("accounts", max_threads=4)
        self._entries: dict[int, _CachedAccount] = {}

    def get(self, uid: int, until: float) -> Account:
        """Returns by `until` at the latest. A cached name is kept while the directory service is down."""
        now = time.monotonic()
        wait = 0.0
        if (entry := self._entries.get(uid)) is None:
            if len(self._entries) >= _MAX_CACHED_USERS:
                del self._entries[next(iter(self._entries))]
            entry = self._entries[uid] = _CachedAccount(BackgroundCall(self._pool))
            wait = min(_FIRST_LOOKUP_WAIT_SECONDS, until - now)
        if not entry.lookup.is_pending and now >= entry.expires:
            entry.lookup.start(functools.partial(look_up, uid), wait)
        if (found := entry.lookup.take_result()) is not None:
            entry.account = found if found.name else entry.account
            entry.expires = now + (_CACHE_SECONDS if found.name else _UNKNOWN_USER_CACHE_SECONDS)
        return entry.account

    def close(self) -> None:
        self._pool.close()
