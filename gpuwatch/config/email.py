"""Settings for e-mail, and the rule from a user to an address."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import field

from gpuwatch.config.values import UNREADABLE, Secret, Section, about

# This is narrower than RFC 5322. A pod can claim any user name, and some relays route by the `%` or `!` in one.
_LOCAL_PART = r"[A-Za-z0-9_][A-Za-z0-9_+'-]*(?:\.[A-Za-z0-9_+'-]+)*"
_DOMAIN = r"[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)*"
_ADDRESS = rf"{_LOCAL_PART}@{_DOMAIN}"
_SENDER = re.compile(rf"(?P<name>[^<>]*)<(?P<address>{_ADDRESS})>|{_ADDRESS}")
_MAX_LOCAL_PART_CHARS = 64


class EmailSettings(Section, frozen=True, kw_only=True):
    """E-mail to each job's owner."""

    url: Annotated[
        Secret | None, about("The mail server: smtp://HOST:PORT, or smtps:// for TLS, with user:password@ if need be.")
    ] = None
    sender: Annotated[str | None, about("The sender, such as `GPU cluster <gpus@example.org>`.")] = field(
        default=None, name="from"
    )
    domain: Annotated[str | None, about("A user's address is USER@DOMAIN.")] = None
    addresses: Annotated[
        dict[str, str], about('Addresses by user, where that rule does not hold: { user1 = "u1@example.org" }.')
    ] = {}  # noqa: RUF012 (msgspec copies it)
    skip_users: Annotated[tuple[str, ...], about("Users who are never mailed.")] = ("root",)
    starttls: Annotated[
        Literal["auto", "always", "never"],
        about("For smtp://: always, never, or auto, which uses it where offered and requires it for a login."),
    ] = "auto"
    max_per_day: Annotated[int, about("The most mails to one address in any 24 hours.")] = 5
    summary_gpu_hours: Annotated[
        float, about("A job that held this many GPU-hours gets a summary when it ends. 0 turns that off.")
    ] = 24

    def __post_init__(self) -> None:
        if self.url and not self.url.reveal().startswith(UNREADABLE):
            _check_smtp_url(self.url.reveal())
        if self.sender is not None and not (self.sender.isprintable() and _SENDER.fullmatch(self.sender)):
            raise ValueError("from must be an address, such as gpus@example.org or GPU cluster <gpus@example.org>")
        if self.domain is not None and not re.fullmatch(_DOMAIN, self.domain):
            raise ValueError("domain must be what follows the @ in an address, such as example.org")
        for user, address in self.addresses.items():
            if not re.fullmatch(_ADDRESS, address):
                raise ValueError(f"addresses: {user} needs one address, such as name@example.org")
        if self.url and not self.sender:
            raise ValueError("from is needed beside email.url: the address that mail is sent from")
        if self.url and not self.has_addresses:
            raise ValueError("domain or email.addresses is needed beside email.url, or nobody has an address")
        if not 1 <= self.max_per_day <= 100:
            raise ValueError("max_per_day must be from 1 to 100")
        if not self.summary_gpu_hours >= 0:
            raise ValueError("summary_gpu_hours must be 0 or more")

    @property
    def has_addresses(self) -> bool:
        return bool(self.domain or self.addresses)

    @property
    def sender_parts(self) -> tuple[str, str]:
        """The display name and the address."""
        match = _SENDER.fullmatch(self.sender or "")
        if match and match["address"]:
            return match["name"].strip().strip('"'), match["address"]
        return "gpuwatch", self.sender or ""

    def address_of(self, user: str) -> str | None:
        if user in self.skip_users:
            return None
        if user in self.addresses or not self.domain:
            return self.addresses.get(user)
        # SSSD and Kubeflow name users by their address. A bare number is a uid that has no account.
        name, at, domain = user.partition("@")
        is_usable = re.fullmatch(_LOCAL_PART, name) and len(name) <= _MAX_LOCAL_PART_CHARS and not name.isdigit()
        return f"{name}@{self.domain}" if is_usable and (not at or domain.lower() == self.domain.lower()) else None


def _check_smtp_url(url: str) -> None:
    """The message leaves the URL out, since it may hold a password."""
    try:
        parts = urlsplit(url)
        has_tail = parts.path.strip("/") or parts.query or parts.fragment
        valid = parts.scheme in ("smtp", "smtps") and parts.hostname and parts.port != 0 and not has_tail
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(
            "url must be like smtp://HOST:587 or smtps://USER:PASSWORD@HOST; percent-encode a password's /, ? and #"
        )
