"""The login cookies that were logged out. A cookie is signed and not stored, so it would otherwise stay valid."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

import msgspec

log = logging.getLogger(__name__)

SESSION_SECONDS = 30 * 86400
_MAX_LOGOUTS = 10_000


class _Saved(msgspec.Struct):
    issued_at: dict[str, float] = {}  # by the cookie's signed text, oldest logout first
    # When the list overflows, every cookie up to the one that is dropped from it counts as logged out.
    all_until: float = 0


class Logouts:
    def __init__(self, saved: bytes = b"", save: Callable[[bytes], None] = lambda _: None) -> None:
        self._saved, self._save, self._lock = _Saved(), save, threading.Lock()
        try:
            self._saved = msgspec.json.decode(saved or b"{}", type=_Saved)
        except (msgspec.DecodeError, UnicodeDecodeError):
            log.warning("the list of logouts cannot be read, so everyone must log in again")
            self._saved.all_until = time.time() - 1

    def has(self, signed_text: str, issued_at: float) -> bool:
        return signed_text in self._saved.issued_at or issued_at <= self._saved.all_until

    def add(self, signed_text: str, issued_at: float) -> None:
        with self._lock:
            # No entry is dropped for its age, since a clock that is wrongly ahead would then bring its cookie back.
            kept = self._saved.issued_at | {signed_text: issued_at}
            if len(kept) > _MAX_LOGOUTS:
                self._saved.all_until = max(self._saved.all_until, kept.pop(next(iter(kept))))
            self._saved.issued_at = kept
            with contextlib.suppress(OSError):  # on a full disk, the logout holds until the daemon restarts
                self._save(msgspec.json.encode(self._saved))
