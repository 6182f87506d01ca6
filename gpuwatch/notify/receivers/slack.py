"""Slack's incoming webhooks. In the Block Kit layout, other people's text stays text and Slack's limits hold."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Self
from urllib.parse import quote

from gpuwatch.alerts.routing import RouteTarget
from gpuwatch.config.settings import Settings
from gpuwatch.notify.notification import MessageSection, Notification
from gpuwatch.notify.receivers.base import SendResult
from gpuwatch.notify.receivers.http import HttpReceiver
from gpuwatch.text import printable

# Slack's limits are 150, 3000 and 4000. It counts some characters twice, and so does `_cut`.
_MAX_HEADER_LENGTH, _MAX_SECTION_LENGTH, _MAX_FALLBACK_LENGTH = 150, 2900, 3900
_MAX_LINE_LENGTH = 600
# At most 12 sections of 3 blocks stay under Slack's 50 blocks. This keeps them from being a wall of text.
_MAX_TOTAL_LENGTH = 9000
_MAX_MENTIONS = 10
_ICONS = {"critical": "🔴", "warning": "🟠", "resolved": "✅"}

_CONTROL_SEQUENCE = re.compile(r"<(?=[!@#A-Za-z])")
_FORMATTING = re.compile(r"[*~]|(?<![^\W_])_|_(?![^\W_])")
_ZERO_WIDTH_SPACE = "\u200b"

SlackBlock = dict[str, Any]


class SlackReceiver(HttpReceiver):
    type, label = "slack", "Slack"
    max_alerts = None  # the message counts what does not fit
    min_gap_seconds = 1  # Slack's rate limit

    @classmethod
    def from_settings(cls, settings: Settings) -> Iterator[Self]:
        # Preview needs no URL, so that one can see what Slack would get before setting it up.
        if settings.slack.webhook or settings.notify.preview:
            main = cls("slack", settings.slack.webhook, settings)
            main.takes_announcements = True
            yield main
        for channel in settings.notify.channels:
            yield cls(channel.name, channel.webhook, settings)

    @property
    def route_target(self) -> RouteTarget:
        return RouteTarget(self.name, routed_as=self.name, is_chat=True, by_default=self.name == "slack")

    def send(self, notification: Notification) -> SendResult:
        message = slack_message(notification, self.settings.slack.members)
        result = self.post(message)
        if result.outcome == "rejected":  # a layout that Slack will not take should not cost the alert
            return self.post({key: value for key, value in message.items() if key != "blocks"})
        return result


def slack_message(notification: Notification, members: Mapping[str, str]) -> dict[str, Any]:
    title = _with_icon(notification.style, notification.title)
    blocks: list[SlackBlock] = [{"type": "header", "text": _plain(_cut(printable(title), _MAX_HEADER_LENGTH))}]
    room = min(_MAX_SECTION_LENGTH, _MAX_TOTAL_LENGTH // max(1, len(notification.sections)))
    for section in notification.sections:
        blocks += _section_blocks(section, members, room)
    if notification.footer:
        link = _link(notification.link, "All alerts")
        blocks.append(
            {"type": "context", "elements": [_plain(_cut(printable(notification.footer), _MAX_LINE_LENGTH)), *link]}
        )
    return {
        # This is for the phone's notification, and for Slack-compatible servers that ignore blocks.
        "text": _cut(_escaped(notification.as_text()), _MAX_FALLBACK_LENGTH),
        "mrkdwn": False,
        "blocks": blocks,
        "unfurl_links": False,
        "unfurl_media": False,
    }


def _section_blocks(section: MessageSection, members: Mapping[str, str], room: int) -> list[SlackBlock]:
    # Plain text cannot be bold, so the icon is what shows where a section begins.
    heading = section.heading and _with_icon(section.style, section.heading)
    lines = [_cut(printable(line), _MAX_LINE_LENGTH) for line in filter(None, [heading, *section.lines])]
    blocks: list[SlackBlock] = []
    if any(line.strip() for line in lines):
        blocks.append({"type": "section", "text": _plain(_cut("\n".join(lines), room))})
    mentions = [f"<@{members[user]}>" for user in section.users if user in members][:_MAX_MENTIONS]
    fix = [f"*Fix:* {_with_code(section.fix)}"] if section.fix else []
    if mentions or fix:
        blocks.append({"type": "section", "text": _markdown(_cut(" ".join([*mentions, *fix]), room))})
    elements = [_plain(_cut(printable(" · ".join(section.facts)), _MAX_LINE_LENGTH))] if section.facts else []
    elements += _link(section.link, "Open the alert")
    return [*blocks, {"type": "context", "elements": elements}] if elements else blocks


def _with_icon(style: str, text: str) -> str:
    return f"{_ICONS.get(style, '')} {text}".strip()


def _plain(text: str) -> SlackBlock:
    # Slack parses nothing in plain text, but a server that only imitates it might.
    return {"type": "plain_text", "text": _CONTROL_SEQUENCE.sub("\u2039", text), "emoji": False}


def _markdown(text: str) -> SlackBlock:
    """`verbatim` stops Slack from making links and mentions out of bare words such as @here."""
    return {"type": "mrkdwn", "text": text, "verbatim": True}


def _escaped(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _with_code(text: str) -> str:
    """What stands between backticks can be copied as it is. Elsewhere, *, _ and ~ are kept from formatting."""
    parts = _escaped(printable(text)).split("`")
    parts[::2] = [_FORMATTING.sub(rf"{_ZERO_WIDTH_SPACE}\g<0>{_ZERO_WIDTH_SPACE}", part) for part in parts[::2]]
    return "`".join(parts)


def _link(url: str | None, label: str) -> list[SlackBlock]:
    target = _escaped(quote(url or "", safe=":/?&=%#[]@+,;"))
    return [_markdown(f"<{target}|{label}>")] if 0 < len(target) <= _MAX_LINE_LENGTH else []


def _cut(text: str, limit: int) -> str:
    """Counts in UTF-16 units, and leaves no half of an escape behind."""
    units = text.encode("utf-16-le")
    if len(units) <= 2 * limit:
        return text
    return re.sub(r"&[a-z]{0,3}$", "", units[: 2 * (limit - 1)].decode("utf-16-le", "ignore")) + "…"
