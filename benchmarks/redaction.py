"""Redaction: how its time grows on text that makes patterns backtrack, which any local user can write.

python -m benchmarks.redaction
"""

import sys
import time
import timeit

from benchmarks.measuring import misses, show
from gpuwatch.collect.redaction import redact_log, redact_text

PIECES = ("key=", "key=[", "keys:\n ", "token=1,", "password: a ", "\\", "curl -x ", "key=a1a1")
MAX_GROWTH = 6  # in time, for four times the size; a quadratic pattern would make it 16


def seconds(text: str) -> float:
    return min(timeit.repeat(lambda: (redact_log(text), redact_text(text)), timer=time.process_time, number=1))


def main() -> int:
    for piece in PIECES:
        growth = seconds(piece * 16_000) / seconds(piece * 4000)
        show(f"time for 16,000 of {piece!r} against 4,000", growth, "x", MAX_GROWTH)
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
