"""Reads recordings from files, a line at a time."""

import codecs
import gzip
import itertools
import json
import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from gpuwatch.collect.lenient import convert_leniently
from gpuwatch.config.limits import check_json_size
from gpuwatch.errors import UserError, reason_of
from gpuwatch.model.recording import FORMAT, VERSION, Header
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.ownership.log_once import warn_once
from gpuwatch.text import listed

log = logging.getLogger(__name__)

_GZIP_MAGIC = b"\x1f\x8b"
# A snapshot of a thousand processes takes under 5 MiB, and has under 10,000 objects and lists.
_MAX_LINE_BYTES = 32 << 20
_MAX_OBJECTS_IN_A_LINE = 100_000
_MAX_PROCESSES = 10_000
_MAX_ALLOCATIONS = 4096  # each takes some hundred MiB of a GPU, and comparing the jobs on a GPU takes quadratic time
_MAX_GPUS = 256
_MAX_BLANK_LINES_IN_A_ROW = 10_000  # a few KiB of compressed data can hold millions
_MAX_UNIX_SECONDS = 1e11  # the year 5138; anything later is in milliseconds or finer
_ALLOCATION_KINDS = ("compute", "graphics", "mps")
_decoder = msgspec.json.Decoder(Snapshot)

_Lines = Iterator[tuple[int, bytes]]


def read_recording(path: Path) -> tuple[Header, Iterator[Snapshot]]:
    """Snapshots are read as they are asked for, with the header's versions filled in. Bad input is a UserError."""
    lines = _read_lines(path)
    number, first = next(lines, (0, b""))
    if not first:
        raise UserError(f"{path} is empty")
    try:
        check_json_size(first, _MAX_OBJECTS_IN_A_LINE)
        header = _to_header(_parse(first))
    except ValueError as error:
        raise UserError(f"{path}, line {number}: {_describe_error(error)}{_hint(first)}") from None
    return header, _read_snapshots(path, header, lines)


def _read_lines(path: Path) -> _Lines:
    """The lines that are not blank, with their numbers."""
    number = blank_lines = blank_bytes = 0
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file
            for number in itertools.count(1):
                if not (line := stream.readline(_MAX_LINE_BYTES)):
                    return
                if len(line) == _MAX_LINE_BYTES:
                    raise UserError(f"{path}, line {number}: longer than {_MAX_LINE_BYTES >> 20} MiB")
                # A crash of the machine can leave NULs where the last writes were to go.
                if (line := line.removeprefix(codecs.BOM_UTF8)).strip(b" \t\r\n\0"):
                    blank_lines = blank_bytes = 0
                    yield number, line
                    continue
                blank_lines, blank_bytes = blank_lines + 1, blank_bytes + len(line)
                if blank_lines > _MAX_BLANK_LINES_IN_A_ROW or blank_bytes > _MAX_LINE_BYTES:
                    limits = f"{_MAX_BLANK_LINES_IN_A_ROW:,} lines or {_MAX_LINE_BYTES >> 20} MiB"
                    raise UserError(f"{path}, line {number}: more than {limits} in a row are blank")
    except EOFError:
        if number <= 1:
            raise UserError(f"{path}, line 1: the compressed data is cut off") from None
        log.warning("%s is cut off at line %d, and is read up to there", path, number)
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path}, line {number}: the compressed data is damaged ({error})") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {reason_of(error)}") from None


def _read_snapshots(path: Path, header: Header, lines: _Lines) -> Iterator[Snapshot]:
    for number, line in lines:
        try:
            item = _decode(line)
            if isinstance(item, Header) and item.node != header.node:
                raise ValueError(f"a recording of another node ({item.node}) starts here")
        except ValueError as error:
            if _is_cut_off(line, error) and next(lines, None) is None:
                log.warning("%s is cut off at line %d, and is read up to there", path, number)
                return
            raise UserError(f"{path}, line {number}: {_describe_error(error)}") from None
        if isinstance(item, Header):  # recordings of one node, joined with cat
            header = item
        else:
            _warn_of_unknown_kinds(path, item)
            yield msgspec.structs.replace(
                item,
                driver_version=item.driver_version or header.driver_version,
                cuda_version=item.cuda_version or header.cuda_version,
            )


def _warn_of_unknown_kinds(path: Path, snapshot: Snapshot) -> None:
    """A later release may add a kind, so this is no error. But a misspelt `graphics` would change the findings."""
    kinds = {allocation.kind for gpu in snapshot.gpus for allocation in gpu.allocations or ()}
    for kind in kinds.difference(_ALLOCATION_KINDS):
        known = listed(_ALLOCATION_KINDS)
        warn_once(f"{path}: the kind {kind!r} is none of {known}, so those allocations count as compute")


def _decode(line: bytes) -> Snapshot | Header:
    check_json_size(line, _MAX_OBJECTS_IN_A_LINE)
    try:
        snapshot = _decoder.decode(line)
        msgspec.msgpack.encode(snapshot)  # fails on an integer that JSON allows but storage does not
    except (ValueError, OverflowError, RecursionError, msgspec.DecodeError):
        fields = _parse(line)
        if isinstance(fields, dict) and fields.get("format") == FORMAT and "time" not in fields:
            return _to_header(fields)
        snapshot = convert_leniently(_with_defaults(fields), Snapshot)
    if not 0 <= snapshot.time < _MAX_UNIX_SECONDS:
        raise ValueError(f"the time {snapshot.time:g} is not in Unix seconds")
    allocations = sum(len(gpu.allocations or ()) for gpu in snapshot.gpus)
    for count, limit, what in (
        (len(snapshot.gpus), _MAX_GPUS, "GPUs"),
        (len(snapshot.processes), _MAX_PROCESSES, "processes"),
        (allocations, _MAX_ALLOCATIONS, "allocations"),
    ):
        if count > limit:
            raise ValueError(f"it has {count:,} {what}, and a sample may have {limit:,}")
    return snapshot


def _parse(line: bytes) -> Any:
    """Unlike msgspec, the standard parser accepts the NaN and unpaired surrogates that json.dumps writes."""
    try:
        return json.loads(line.decode(errors="replace").rstrip(" \t\r\n\0"))
    except RecursionError:
        raise ValueError("nested too deeply") from None


def _with_defaults(fields: Any) -> Any:
    if isinstance(fields, dict):
        for name in ("gpus", "processes"):
            if fields.get(name) is None:
                fields[name] = []
        for position, gpu in enumerate(fields["gpus"] if isinstance(fields["gpus"], list) else ()):
            if isinstance(gpu, dict) and gpu.get("index") is None:
                gpu["index"] = position
    return fields


def _to_header(fields: Any) -> Header:
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError(f'not a recording, which starts with {{"format": "{FORMAT}", "version": {VERSION}}}')
    # The version is converted first, since a later version may have changed the other fields.
    version = convert_leniently({"version": fields.get("version")}, Header).version
    if version > VERSION:
        raise ValueError(f"the format is version {version}, and this gpuwatch reads up to {VERSION}: upgrade it")
    if version < 1:
        raise ValueError(f"there is no version {version} of the format")
    return convert_leniently(fields, Header)


def _is_cut_off(line: bytes, error: ValueError) -> bool:
    """Whether the line is an unfinished JSON object, with no line end or with one that an editor added."""
    if not isinstance(error, json.JSONDecodeError) or not line.lstrip().startswith(b"{"):
        return False
    try:
        msgspec.json.decode(line.rstrip(b"\r\n\0"), type=msgspec.Raw)
    except (RecursionError, UnicodeDecodeError):
        return False
    except msgspec.DecodeError as reason:
        return "truncated" in str(reason) or not line.endswith(b"\n")
    return False


def _describe_error(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON at column {error.pos + 1} ({error.msg.removesuffix(' at')})"
    return str(error)


def _hint(first: bytes) -> str:
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "; the file is UTF-16, so save it as UTF-8"
    if first.strip() in (b"{", b"[") or b"}\r{" in first:
        return "; a recording has one JSON object a line, each ended by a line feed"
    return "" if first.lstrip().startswith(b"{") else "; this is not a recording"
