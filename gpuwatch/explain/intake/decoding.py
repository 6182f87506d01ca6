"""Reads text in whatever encoding it was saved, and refuses what is not text."""

import codecs
import os
import re
import stat
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO

from gpuwatch.errors import UserError

BLOCK = 64 * 1024
_BLOCK_OF_NULS = bytes(BLOCK)
# A log that was truncated while it was open starts with a hole of its former size. A file has an end, but a device or
# a pipe may not, so these are refused after this many NULs.
_MAX_LEADING_NULS = 1 << 30

# UTF-32's marks begin like UTF-16's, so they come first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FORMATS = {
    b"\x1f\x8b": "gzip data: unpack it first, as in `zcat FILE | gpuwatch explain -`",
    b"\x28\xb5\x2f\xfd": "zstd data: unpack it first, as in `zstdcat FILE | gpuwatch explain -`",
    b"\xfd7zXZ": "xz data: unpack it first, as in `xzcat FILE | gpuwatch explain -`",
    b"PK\x03\x04": "a zip archive: unpack it and pass the log inside",
    b"\x89PNG": "an image: paste the text itself, not a screenshot",
    b"\xff\xd8\xff": "an image: paste the text itself, not a screenshot",
    b"%PDF-": "a PDF file: paste the text itself",
    b"\x7fELF": "a program or a core dump: pass what the program printed",
}
# Terminals use bell, backspace, tab, the line ends and escape. A run of NULs counts once: a log that
# was truncated while it was open, or written over NFS, has such holes.
_NOT_TEXT = re.compile(rb"\x00+|[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_MAX_NOT_TEXT_FRACTION = 0.02  # random bytes reach 0.09


def utf8_blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """The stream's text as UTF-8, a block at a time. Bytes of a legacy code page pass through."""
    first = stream.read(BLOCK)
    for magic, description in _FORMATS.items():
        if first.startswith(magic):
            raise UserError(f"the input is binary, not text: it is {description}")
    blocks: Iterator[bytes] = chain([first], iter(partial(stream.read, BLOCK), b""))
    if encoding := _wide_encoding(first):
        blocks = (text.encode(errors="replace") for text in codecs.iterdecode(blocks, encoding, errors="replace"))
    for count, block in enumerate(blocks):
        if count == _MAX_LEADING_NULS // BLOCK and not _is_file(stream):
            raise UserError(f"the input is binary, not text: its first {_MAX_LEADING_NULS >> 30} GiB are NUL bytes")
        if block != _BLOCK_OF_NULS and block.strip(b"\0"):
            _check_is_text(block)
            yield block
            yield from blocks
            return
    if first.startswith(b"\0"):
        raise UserError("the input is binary, not text: it holds nothing but NUL bytes")


def _is_file(stream: IO[bytes]) -> bool:
    try:
        return stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    except OSError:
        return False


def _wide_encoding(start: bytes) -> str | None:
    """PowerShell's `>` writes UTF-16 with a mark. Without one, every other byte of a log is zero."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    even, odd, pairs = start[0::2].count(0), start[1::2].count(0), len(start) // 2
    if max(even, odd) > pairs / 2 and min(even, odd) <= pairs / 10:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _check_is_text(block: bytes) -> None:
    rest, strange = _NOT_TEXT.subn(b"", block)
    if strange > _MAX_NOT_TEXT_FRACTION * len(rest):
        raise UserError("the input is binary, not text: pass a log, or the output of a command such as nvidia-smi")
