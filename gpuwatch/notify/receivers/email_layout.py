"""A notification as a mail, in plain text and in HTML. Other people's text stays text in its headers and body."""

import textwrap
from collections.abc import Iterator
from email.headerregistry import Address
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import formatdate, make_msgid

import markupsafe

from gpuwatch.config.email import EmailSettings
from gpuwatch.notify.notification import MessageSection, Notification
from gpuwatch.text import counted, printable, shortened

_MAX_SUBJECT_CHARS, _MAX_LINE_CHARS = 150, 1000
_COLOURS = {"critical": "#c62828", "warning": "#c77700", "resolved": "#2e7d32"}
# Mail clients drop style sheets, so each element carries its own style.
_BODY_STYLE = "margin:0;padding:16px;background:#fff;color:#1c1f24;font:15px/1.5 system-ui,Arial,sans-serif"
_NOTE_STYLE = "margin:8px 0;color:#5b6470;font-size:13px"
_CODE_STYLE = "padding:1px 4px;border-radius:3px;background:#eef0f3;font:13px ui-monospace,Consolas,monospace"


def email_message(notification: Notification, settings: EmailSettings, address: str) -> EmailMessage:
    name, sender = settings.sender_parts
    message = EmailMessage(SMTP.clone(cte_type="7bit"))
    # The email package and mail clients decode `=?...?=` in a header, through which a job's name could hold a newline.
    subject = shortened(printable(notification.title), _MAX_SUBJECT_CHARS).replace("=?", "= ?")
    message["Subject"] = f"[gpuwatch] {subject}"
    message["From"], message["To"] = Address(name, addr_spec=sender), address
    message["Date"] = formatdate(notification.time, localtime=True)
    message["Message-ID"] = make_msgid(domain=sender.partition("@")[2])
    message["Auto-Submitted"] = "auto-generated"  # so that no holiday reply comes back (RFC 3834)
    notes = [
        *filter(None, [notification.footer]),
        f"gpuwatch writes to you about your own GPU jobs, with at most {counted(settings.max_per_day, 'mail')} a day."
        " To stop them, run `gpuwatch notify off` on a GPU node, or ask an admin to add you to `email.skip_users`.",
    ]
    message.set_content(_text(notification, notes))
    message.add_alternative(_html(notification, notes), subtype="html")
    return message


def _line(text: str) -> str:
    return shortened(printable(text), _MAX_LINE_CHARS)


def _text(notification: Notification, notes: list[str]) -> str:
    paragraphs = [_line(notification.title)]
    for section in notification.sections:
        lines = [section.heading, *section.lines, section.fix and f"Fix: {section.fix}", " · ".join(section.facts)]
        paragraphs.append("\n".join(_line(line) for line in [*lines, section.link] if line))
    *footer, signature = map(_line, notes)
    return "\n\n".join([*paragraphs, *footer, f"-- \n{textwrap.fill(signature, 76)}\n"])


def _html(notification: Notification, notes: list[str]) -> str:
    title = _escape(_line(notification.title))
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta name="viewport" content="width=device-width"><title>{title}</title></head>',
        f'<body style="{_BODY_STYLE}"><div style="max-width:640px;overflow-wrap:anywhere">',
        f'<h1 style="margin:0 0 16px;font-size:19px">{title}</h1>',
        *(part for section in notification.sections for part in _section_html(section)),
        *(f'<p style="{_NOTE_STYLE}">{_with_code(note)}</p>' for note in notes),
        "</div></body></html>",
    ]
    return "\n".join(parts)


def _section_html(section: MessageSection) -> Iterator[str]:
    colour = _COLOURS.get(section.style, "#8a93a0")
    yield f'<div style="margin:0 0 24px;padding:0 0 0 14px;border-left:4px solid {colour}">'
    if section.heading:
        yield f'<h2 style="margin:0;font-size:16px">{_escape(_line(section.heading))}</h2>'
    for line in section.lines:
        yield f'<p style="margin:6px 0">{_with_code(line)}</p>'
    if section.fix:
        yield f'<p style="margin:10px 0"><strong>Fix:</strong> {_with_code(section.fix)}</p>'
    facts = [_escape(_line(fact)) for fact in section.facts]
    if section.link:
        facts.append(f'<a href="{_escape(printable(section.link))}">Open in gpuwatch</a>')
    yield f'<p style="{_NOTE_STYLE}">{" · ".join(facts)}</p></div>'


def _with_code(text: str) -> str:
    """What stands between backticks is to be typed or copied."""
    parts = _escape(_line(text)).split("`")
    if len(parts) % 2 == 0:
        return "`".join(parts)
    parts[1::2] = [f'<code style="{_CODE_STYLE}">{part}</code>' for part in parts[1::2]]
    return "".join(parts)


def _escape(text: str) -> str:
    """Flask has loaded MarkupSafe already, whereas the html module would bring its large table of entities."""
    return str(markupsafe.escape(text))
