"""The nodes that the hub has heard from, kept on disk so that a node that dies while the hub restarts is reported."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from gpuwatch.decode_errors import describe_error
from gpuwatch.errors import reason_of
from gpuwatch.files import replace_file
from gpuwatch.model.batch import Sender
from gpuwatch.model.summary import NodeSummary
from gpuwatch.store.folder import set_aside

_FILE = "nodes.json"


class Member(msgspec.Struct, kw_only=True):
    sender: Sender
    address: str  # as the hub sees it
    summary: NodeSummary  # when it was last heard, or last saved


class _InventoryFile(msgspec.Struct):
    nodes: list[Member]


def load_inventory(data_dir: Path) -> list[Member]:
    path = data_dir / _FILE
    try:
        return msgspec.json.decode(path.read_bytes(), type=_InventoryFile).nodes
    except FileNotFoundError:
        return []
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = reason_of(error) if isinstance(error, OSError) else describe_error(error, _InventoryFile)
        set_aside(path, cause, "nodes rejoin as they report")
        return []


def save_inventory(data_dir: Path, members: Iterable[Member]) -> bool:
    try:
        replace_file(data_dir / _FILE, msgspec.json.encode(_InventoryFile(list(members))), durable=True)
    except OSError:
        return False  # history reports a full disk, and the next round tries again
    return True
