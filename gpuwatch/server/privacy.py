"""Takes other people's command lines out of answers, under `server.private_commands`.

It works on whatever a route returns, so a new route is covered too. A struct belongs to its `user` or `users`, or else
to whoever owns the struct around it.
"""

import gzip
from typing import Any

import msgspec
from msgspec import Struct, structs

from gpuwatch.config.settings import Settings
from gpuwatch.ownership.hints import without_quoted_flags
from gpuwatch.server.routing import Caller
from gpuwatch.text import program_name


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
