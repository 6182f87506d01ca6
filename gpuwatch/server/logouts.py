"""The login cookies that were logged out. A cookie is signed and not stored, so it would otherwise stay valid."""

import contextlib
import threading
import time
from collections.abc import Callable

import msgspec

SESSION_SECONDS = 30 * 86400
_MAX_LOGOUTS = 10_000


class _LogoutsFile(msgspec.Struct):
    issued_at: dict[str, float] = {}  # by the cookie's signed text, oldest logout first
    # When the list overflows, every cookie up to the one that is dropped from it counts as logged out.
    all_until: float = 0


class Logouts:
    def __init__(self, saved: bytes = b"{}", save: Callable[[bytes], None] = lambda _: None) -> None:
        """Raises ValueError if `saved` is damaged."""
        try:
            self._saved = msgspec.json.decode(saved, type=_LogoutsFile)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(str(error)) from None
        self._save, self._lock = save, threading.Lock()

    def has(self, signed_text: str, issued_at: float) -> bool:
        return signed_text in self._saved.issued_at or issued_at <= self._saved.all_until

    def add(self, signed_text: str, issued_at: float) -> None:
        with self._lock:
            # No entry is dropped for its age, since a clock that is wrongly ahead would then bring its cookie back.
            kept = self._saved.issued_at | {signed_text: issued_at}
            if len(kept) > _MAX_LOGOUTS:
                self._saved.all_until = max(self._saved.all_until, kept.pop(next(iter(kept))))
            self._saved.issued_at = kept
            self._write()

    def add_all(self) -> None:
        """Logs out every cookie so far. A cookie's time is in whole seconds, so this second's are spared."""
        with self._lock:
            self._saved.all_until = time.time() - 1
            self._write()

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # on a full disk, the logout holds until the daemon restarts
            self._save(msgspec.json.encode(self._saved))
