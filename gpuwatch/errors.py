"""The errors that several packages raise or catch."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Bad input or set-up. The message is one line that names the cause; commands exit 2 and routes answer 400."""


class BadCursor(UserError):
    def __init__(self) -> None:
        super().__init__("cursor must be the `next` of an earlier page")


class StorageError(Exception):
    """The disk is full, failing or hung, or the file was corrupt."""


@contextmanager
def user_input(name: str | None = None) -> Iterator[None]:
    """A ValueError in the block is the user's to put right. `name` is the flag or parameter, if the error omits it."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{name}: {error}" if name else str(error)) from None


def reason_of(error: Exception) -> str:
    """An OSError's words without its number and path, or else the error's message."""
    return getattr(error, "strerror", None) or str(error)
