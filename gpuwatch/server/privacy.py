"""Takes other people's command lines out of answers, under `server.private_commands`.

It works on whatever a route returns, so a new route is covered too. A struct belongs to its `user` or `users`, or else
to whoever owns the struct around it.
"""

import gzip
from collections.abc import Hashable
from typing import Any

import msgspec
from msgspec import Struct, structs

from gpuwatch.caching import RecentResults
from gpuwatch.config.settings import Settings
from gpuwatch.model.finding import Alert
from gpuwatch.ownership.hints import without_quoted_flags
from gpuwatch.server.routing import Caller
from gpuwatch.text import program_name

# The key holds all of an alert's text, so no entry is ever out of date. The age only bounds the memory.
_shown_alerts = RecentResults[dict[Hashable, Struct]](max_size=1, max_age=10)


def sees_all_commands(caller: Caller, settings: Settings) -> bool:
    return caller.is_admin or not settings.server.private_commands


def without_others_commands(value: Any, user: str | None, is_own: bool = False) -> Any:
    """`user` is the caller's name. A caller who has none owns nothing."""
    if isinstance(value, str):
        # Any text may repeat a finding's, which can quote the flag with which a command chose its GPUs.
        return value if is_own else without_quoted_flags(value)
    if type(value) in (list, tuple):
        return type(value)(without_others_commands(item, user, is_own) for item in value)
    if isinstance(value, dict):
        return {key: without_others_commands(item, user, is_own) for key, item in value.items()}
    if not isinstance(value, Struct):
        return value
    return _alert_shown_to(value, user) if isinstance(value, Alert) else _struct_shown_to(value, user, is_own)


def _alert_shown_to(alert: Alert, user: str | None) -> Struct:
    """Cached, since in a storm every dashboard asks for the same alerts. Users whom it does not name share an entry."""
    text = msgspec.json.encode(alert)
    reader = user if msgspec.json.encode(user) in text else None
    shown, key = _shown_alerts.get(None, dict), (type(alert), text, reader)
    if key not in shown:
        shown[key] = _struct_shown_to(alert, reader, is_own=False)
    return shown[key]


def _struct_shown_to(value: Struct, user: str | None, is_own: bool) -> Struct:
    fields = structs.asdict(value)
    if "user" in fields or "users" in fields:
        is_own = user is not None and (fields.get("user") == user or fields.get("users") in ((user,), [user]))
    changed = {name: without_others_commands(old, user, is_own) for name, old in fields.items()}
    if "command" in fields and not is_own:
        changed["command"] = None
    return value if changed == fields else structs.replace(value, **changed)


def recording_without_others_commands(recording: bytes, user: str | None) -> bytes:
    """Other people's processes keep only their program's name, which every page shows."""
    lines = [msgspec.json.decode(line) for line in gzip.decompress(recording).splitlines()]
    for process in (process for line in lines for process in line.get("processes", ())):
        if process.get("command") and (user is None or process.get("user") != user):
            process["command"] = [program_name(process["command"])]
    return gzip.compress(msgspec.json.Encoder().encode_lines(lines), mtime=0)
