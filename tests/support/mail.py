"""A real SMTP server on loopback, which keeps what it is sent."""

import email
import email.policy

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from tests.support.system import free_port, wait_for


class MailServer:
    """`options` are aiosmtpd's. `replies` maps an address to the answer that refuses it."""

    def __init__(self, login=None, **options):
        self.port, self.mails, self.replies, self.logins = free_port(), [], {}, []
        self.url = f"smtp://127.0.0.1:{self.port}"
        self.hangs_up = False
        self._login, self._options = login, options

    def __enter__(self):
        options = {"authenticator": self._authenticate, "server_hostname": "mail.test"} | self._options
        self._controller = Controller(self, "127.0.0.1", self.port, ready_timeout=60, **options)
        self._controller.start()
        return self

    def __exit__(self, *_):
        self._controller.stop()

    def _authenticate(self, server, session, envelope, mechanism, offered):
        self.logins.append((offered.login.decode(), offered.password.decode()))
        return AuthResult(success=self.logins[-1] == self._login, handled=False)

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address not in self.replies:
            envelope.rcpt_tos.append(address)
        return self.replies.get(address, "250 OK")

    async def handle_DATA(self, server, session, envelope):
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        mail.recipients, mail.raw = envelope.rcpt_tos, envelope.content
        mail.text, mail.html = (mail.get_body([subtype]).get_content() for subtype in ("plain", "html"))
        self.mails.append(mail)
        if self.hangs_up:
            server.transport.abort()
        return "250 OK"

    def to(self, user):
        return [mail for mail in self.mails if mail.recipients == [f"{user}@example.org"]]

    def wait_for(self, user, count=1):
        wait_for(lambda: len(self.to(user)) >= count, what=f"mail {count} for {user}")
        return self.to(user)[count - 1]

    @property
    def variables(self):
        values = {"URL": self.url, "FROM": "gpus@example.org", "DOMAIN": "example.org"}
        return {f"GPUWATCH_EMAIL_{name}": value for name, value in values.items()}

    @property
    def flags(self):
        """For `settings_from`."""
        return {"email__url": self.url, "email__from": "gpus@example.org", "email__domain": "example.org"}
