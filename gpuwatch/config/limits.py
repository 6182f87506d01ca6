"""Bounds on input that are checked before it is parsed, so that refusing it takes little time and memory."""

from pathlib import Path

MAX_SECRET_BYTES = 64 << 10  # the longest real ones, signed tokens and URLs, take a few KiB
_MAX_VALUES_PER_OBJECT = 10  # on average, over a whole document


def size_in_words(size: int) -> str:
    return f"{size >> 20} MiB" if size >= 1 << 20 else f"{size >> 10} KiB"


def read_limited(path: Path, max_bytes: int) -> bytes:
    """Raises OSError, or ValueError for a file that is too large. It may be a pipe or a device, and so endless."""
    with path.open("rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"it is larger than {size_in_words(max_bytes)}")
    return data


def check_json_size(data: bytes, max_objects: int) -> None:
    """Raises ValueError. `{},` takes 3 bytes as text and over 70 once parsed, so a limit on bytes is not enough.

    Brackets and commas in strings count too, which leaves the parsing to the parser.
    """
    if len(data) <= max_objects:
        return
    if data.count(b"{") + data.count(b"[") > max_objects:
        raise ValueError(f"it has more than {max_objects:,} objects and lists")
    if data.count(b",") > _MAX_VALUES_PER_OBJECT * max_objects:
        raise ValueError(f"it has more than {_MAX_VALUES_PER_OBJECT * max_objects:,} values")
