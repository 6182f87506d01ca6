"""Lays a letter out in Slack's Block Kit, so that other people's text stays text and Slack's limits hold."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from gpuwatch.notify.wording import Letter, Passage
from gpuwatch.text import printable

# Slack's limits are 150, 3000 and 4000. It counts some characters twice, and so does `_cut`.
_HEADER, _SECTION, _FALLBACK = 150, 2900, 3900
_LINE = 600
# A letter has at most 12 passages of 3 blocks, against Slack's 50 blocks. This keeps it from being a wall of text.
_ALL_PASSAGES = 9000
_MAX_MENTIONS = 10
_ICONS = {"critical": "🔴", "warning": "🟠", "resolved": "✅"}

_CONTROL_SEQUENCE = re.compile(r"<(?=[!@#A-Za-z])")
_FORMATTING = re.compile(r"[*~]|(?<![^\W_])_|_(?![^\W_])")
_ZERO_WIDTH_SPACE = "\u200b"

Block = dict[str, Any]


def slack_message(letter: Letter, members: Mapping[str, str]) -> dict[str, Any]:
    title = _with_icon(letter.mood, letter.title)
    blocks: list[Block] = [{"type": "header", "text": _plain(_cut(printable(title), _HEADER))}]
    room = min(_SECTION, _ALL_PASSAGES // max(1, len(letter.passages)))
    for passage in letter.passages:
        blocks += _passage_blocks(passage, members, room)
    if letter.postscript:
        link = _link(letter.link, "All alerts")
        blocks.append({"type": "context", "elements": [_plain(_cut(printable(letter.postscript), _LINE)), *link]})
    return {"text": _fallback(letter), "mrkdwn": False, "blocks": blocks, "unfurl_links": False, "unfurl_media": False}


def _fallback(letter: Letter) -> str:
    """For the phone's notification, and for Slack-compatible servers that ignore blocks."""
    return _cut(_escaped(letter.as_text()), _FALLBACK)


def _passage_blocks(passage: Passage, members: Mapping[str, str], room: int) -> list[Block]:
    # Plain text cannot be bold, so the icon is what shows where a passage begins.
    heading = passage.heading and _with_icon(passage.mood, passage.heading)
    lines = [_cut(printable(line), _LINE) for line in filter(None, [heading, *passage.lines])]
    blocks: list[Block] = []
    if any(line.strip() for line in lines):
        blocks.append({"type": "section", "text": _plain(_cut("\n".join(lines), room))})
    mentions = [f"<@{members[user]}>" for user in passage.users if user in members][:_MAX_MENTIONS]
    fix = [f"*Fix:* {_with_code(passage.fix)}"] if passage.fix else []
    if mentions or fix:
        blocks.append({"type": "section", "text": _markdown(_cut(" ".join([*mentions, *fix]), room))})
    elements = [_plain(_cut(printable(" · ".join(passage.facts)), _LINE))] if passage.facts else []
    elements += _link(passage.link, "Open the alert")
    return [*blocks, {"type": "context", "elements": elements}] if elements else blocks


def _with_icon(mood: str, text: str) -> str:
    return f"{_ICONS.get(mood, '')} {text}".strip()


def _plain(text: str) -> Block:
    # Slack parses nothing in plain text, but a server that only imitates it might.
    return {"type": "plain_text", "text": _CONTROL_SEQUENCE.sub("\u2039", text), "emoji": False}


def _markdown(text: str) -> Block:
    """`verbatim` stops Slack from making links and mentions out of bare words such as @here."""
    return {"type": "mrkdwn", "text": text, "verbatim": True}


def _escaped(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _with_code(text: str) -> str:
    """What stands between backticks can be copied as it is. Elsewhere, *, _ and ~ are kept from formatting."""
    parts = _escaped(printable(text)).split("`")
    parts[::2] = [_FORMATTING.sub(rf"{_ZERO_WIDTH_SPACE}\g<0>{_ZERO_WIDTH_SPACE}", part) for part in parts[::2]]
    return "`".join(parts)


def _link(url: str | None, label: str) -> list[Block]:
    target = _escaped(quote(url or "", safe=":/?&=%#[]@+,;"))
    return [_markdown(f"<{target}|{label}>")] if 0 < len(target) <= _LINE else []


def _cut(text: str, most: int) -> str:
    """Counts in UTF-16 units, and leaves no half of an escape behind."""
    units = text.encode("utf-16-le")
    if len(units) <= 2 * most:
        return text
    return re.sub(r"&[a-z]{0,3}$", "", units[: 2 * (most - 1)].decode("utf-16-le", "ignore")) + "…"
