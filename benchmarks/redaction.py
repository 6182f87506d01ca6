"""Redaction: how its time grows on text that makes patterns backtrack, which any local user can write.

python -m benchmarks.redaction
"""

import sys
import time
import timeit

from gpuwatch.collect.redaction import redact_log, redact_text

PIECES = ("key=", "key=[", "keys:\n ", "token=1,", "password: a ", "\\", "curl -x ", "key=a1a1")
MAX_GROWTH = 6  # in time, for four times the size; a quadratic pattern would make it 16


def seconds(text: str) -> float:
    return min(timeit.repeat(lambda: (redact_log(text), redact_text(text)), timer=time.process_time, number=1))


def main() -> int:
    print(f"Time for 16,000 repeats against 4,000 (target: at most x{MAX_GROWTH})")
    met = True
    for piece in PIECES:
        growth = seconds(piece * 16_000) / seconds(piece * 4000)
        print(f"  {piece!r:16} x{growth:.1f}{'' if growth <= MAX_GROWTH else '  MISSED'}", flush=True)
        met &= growth <= MAX_GROWTH
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
