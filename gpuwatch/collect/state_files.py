"""Reads the JSON files in which kubelets and container runtimes keep their state."""

import codecs
import os
import stat
from pathlib import Path
from typing import TypeVar

import msgspec

from gpuwatch.config.limits import check_json_size, size_in_words
from gpuwatch.decode_errors import describe_error

Shape = TypeVar("Shape")
_MAX_FILE_BYTES = 16 << 20
_MAX_OBJECTS = 200_000


def read_state_file(path: Path, shape: type[Shape]) -> Shape:
    """Raises OSError or ValueError. Some of these files are users' own, so one may be a pipe, or endless."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("it is not a plain file")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1) or b""
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"it is too large: over {size_in_words(_MAX_FILE_BYTES)}")
    check_json_size(data, _MAX_OBJECTS)
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(describe_error(error, shape)) from None
