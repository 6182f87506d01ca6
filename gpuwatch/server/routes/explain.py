"""Explains pasted text."""

import io
import json
import re

import msgspec
from msgspec import Struct

from gpuwatch.decode_errors import describe_error
from gpuwatch.errors import UserError
from gpuwatch.model.finding import Finding
from gpuwatch.server.routing import Routes
from gpuwatch.text import MIB

MAX_BYTES = 2 * MIB
_OPENS_AS_PASTE = re.compile(rb'\s*\{\s*"text"\s*:')

routes = Routes()


class Paste(Struct):
    text: str


class Explanation(Struct, omit_defaults=True):
    findings: list[Finding]
    note: str = ""  # how the job ended, if somebody interrupted it


@routes.post("/api/v1/explain", access="read", max_body=MAX_BYTES)
def explain(body: bytes) -> Explanation:
    """Why a GPU job failed, likeliest cause first. The body is the text itself, or `{"text": "..."}`; 2 MiB at most."""
    # Imported on first use: most agents are never asked, and need not carry the catalog.
    from gpuwatch.explain.diagnose import diagnose_stream

    diagnosis = diagnose_stream(io.BytesIO(_text_of(body)))
    return Explanation(diagnosis.findings, diagnosis.note)


def _text_of(body: bytes) -> bytes:
    """A log may be JSON too, so only an object with a `text` counts as a wrapper."""
    try:
        return msgspec.json.decode(body, type=Paste).text.encode()
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        if _OPENS_AS_PASTE.match(body) and not _opens_with_object(body):
            cause = describe_error(error, Paste)
            raise UserError(f'The body is not a valid {{"text": "..."}} object: {cause}.') from None
        return body


def _opens_with_object(body: bytes) -> bool:
    """Whether more text follows a whole JSON object, as in a log whose first line is one."""
    text = body.decode(errors="replace").strip()
    try:
        return json.JSONDecoder().raw_decode(text)[1] < len(text)
    except (ValueError, RecursionError):
        return False
