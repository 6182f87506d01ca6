"""Keeps glibc from holding on to memory that a burst of work needed only for a moment."""

import ctypes

_LIBC = ctypes.CDLL(None)
_M_ARENA_MAX = -8


def share_one_arena() -> None:
    """Makes all threads share one malloc arena, since each arena keeps its own peak. Call it before threads start."""
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def release_free_memory() -> None:
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
