"""Hands one mail to an SMTP server, and says what became of it without ever naming the login."""

import base64
import smtplib
import socket
import ssl
from contextlib import closing, suppress
from urllib.parse import SplitResult, unquote, urlsplit

from gpuwatch.config.alerting import NotifySettings
from gpuwatch.config.email import EmailSettings
from gpuwatch.connections import cause_of
from gpuwatch.notify.receivers.base import (
    CA_SETTING,
    MAY_HAVE_ARRIVED,
    Outcome,
    SendResult,
    answer_timeout,
    tls_context,
)
from gpuwatch.text import printable, shortened

_CLOSING = 421  # the server is going down, whichever command it answers
_LOGIN_NEEDED = 530
_LOGGED_IN = 235
_MAX_REPLY_CHARS = 160


class _NotSent(Exception):
    def __init__(self, outcome: Outcome, error: str) -> None:
        self.result = SendResult(outcome, error)


def submit(message: bytes, address: str, email: EmailSettings, notify: NotifySettings) -> SendResult:
    """Mails are rare, so each gets a connection of its own."""
    url = urlsplit(email.url.reveal() if email.url else "")
    try:
        with closing(_connect(url, notify)) as server:
            _secure(server, url, email, notify)
            _transfer(server, url, message, email.sender_parts[1], address, notify)
            with suppress(OSError):
                server.quit()
    except _NotSent as failure:
        return failure.result
    except smtplib.SMTPResponseException as error:
        return _refusal(url, "the connection", error.smtp_code, error.smtp_error).result
    except (OSError, ValueError) as error:
        is_hang_up = isinstance(error, smtplib.SMTPServerDisconnected) and not error.__context__
        cause = "the connection was closed" if is_hang_up else cause_of(error, CA_SETTING)
        return SendResult("failed", f"The mail server could not be reached: {cause}")
    return SendResult("sent")


def _tls(notify: NotifySettings) -> ssl.SSLContext:
    try:
        return tls_context(notify)
    except OSError as error:
        raise _NotSent("failed", f"{CA_SETTING} cannot be used: {cause_of(error, CA_SETTING)}") from None


def _connect(url: SplitResult, notify: NotifySettings) -> smtplib.SMTP:
    # Without a name of ours, smtplib asks DNS for one, which can take longer than the mail.
    host, own_name, timeout = url.hostname or "", socket.gethostname(), float(notify.timeout)
    if url.scheme == "smtps":
        port = url.port or smtplib.SMTP_SSL_PORT
        return smtplib.SMTP_SSL(host, port, own_name, timeout=timeout, context=_tls(notify))
    return smtplib.SMTP(host, url.port or smtplib.SMTP_PORT, own_name, timeout)


def _secure(server: smtplib.SMTP, url: SplitResult, email: EmailSettings, notify: NotifySettings) -> None:
    server.ehlo_or_helo_if_needed()
    if url.scheme == "smtp" and email.starttls != "never":
        if server.has_extn("starttls"):
            server.starttls(context=_tls(notify))
            server.ehlo_or_helo_if_needed()
        elif url.username or email.starttls == "always":
            raise _NotSent("refused", "The mail server offers no STARTTLS, which a login or email.starttls requires")
    if url.username:
        _log_in(server, unquote(url.username), unquote(url.password or ""))


def _log_in(server: smtplib.SMTP, user: str, password: str) -> None:
    """Of a refusal only the code is shown, since its text might quote what was sent."""
    try:
        if (user + password).isascii():
            code, _ = server.login(user, password)
        else:  # smtplib encodes a login as ASCII, where RFC 4616 asks for UTF-8
            login = base64.b64encode(f"\0{user}\0{password}".encode())
            code, _ = server.docmd("AUTH", f"PLAIN {login.decode()}")
    except smtplib.SMTPResponseException as error:
        code = error.smtp_code
    except smtplib.SMTPServerDisconnected:
        raise
    except smtplib.SMTPException:
        raise _NotSent("refused", "The mail server offers no login by password, yet email.url has one") from None
    if code != _LOGGED_IN:
        raise _NotSent("refused" if code >= 500 else "failed", f"The mail server answered {code} to the login")


def _transfer(
    server: smtplib.SMTP, url: SplitResult, message: bytes, sender: str, address: str, notify: NotifySettings
) -> None:
    code, reply = server.mail(sender)
    if code // 100 != 2:
        raise _refusal(url, f"the sender {sender}", code, reply)
    if server.sock:
        server.sock.settimeout(answer_timeout(notify))
    code, reply = server.rcpt(address)
    if code // 100 == 2:
        try:
            code, reply = server.data(message)
        except smtplib.SMTPDataError as error:
            code, reply = error.smtp_code, error.smtp_error  # type: ignore[assignment]
        except OSError:
            error_text = f"The mail server gave no answer to the mail for {address}, {MAY_HAVE_ARRIVED}"
            raise _NotSent("unanswered", error_text) from None
    if code // 100 != 2:
        # Greylisting and a full mailbox are passing faults, but they concern one address, as an unknown user does.
        is_about_address = code not in (_CLOSING, _LOGIN_NEEDED)
        raise _refusal(url, f"the mail for {address}", code, reply, "rejected" if is_about_address else None)


def _refusal(url: SplitResult, what: str, code: int, reply: bytes | str, outcome: Outcome | None = None) -> _NotSent:
    text = " ".join((reply.decode(errors="replace") if isinstance(reply, bytes) else reply).split())
    if url.password:
        text = text.replace(unquote(url.password), "<secret>")
    error = f"The mail server answered {code} to {what} ({shortened(printable(text), _MAX_REPLY_CHARS)})"
    return _NotSent(outcome or ("refused" if code >= 500 else "failed"), error)
