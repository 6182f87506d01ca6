"""gpuwatch explain: accuracy on the labelled incidents, and time and memory on logs of 100 MB.

python -m benchmarks.explain [--megabytes 100]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.score import CASES, read_labels, score_incident
from gpuwatch.explain.catalog import phrases

MIN_RIGHT = 0.95
MAX_SECONDS = 10
MAX_MIB = 100
MAX_GROWTH = 5  # in time, for four times the size; a quadratic step would make it 16
BURIED = "RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution\n"


def _incidents() -> str:
    return "".join(path.read_text() for path in sorted(CASES.glob("*/*.txt")))


def _shuffled_words() -> str:
    """Every word of every phrase, and hardly a phrase: the worst case for the prefilter."""
    words = [word.decode() for phrase in phrases() for word in sorted(phrase.words)]
    random.Random(0).shuffle(words)
    return " ".join(words) + "\n"


# Each is repeated to fill the log.
FILLINGS: dict[str, Callable[[], str]] = {
    "training steps": lambda: "".join(
        f"[rank{step % 8}]: 2026-01-05 10:00:00 step {step} loss {1 / (step + 1):.4f} cuda memory 31.2 GiB\n"
        for step in range(5000)
    ),
    "one line of words": lambda: "cuda out of tried to allocate 12 MiB | GPU 0 error ",
    "one line of digits": lambda: "7",
    "empty lines": lambda: "\n",
    "one-letter lines": lambda: "a\n",
    "two-letter lines": lambda: "ab\n",
    "progress bars": lambda: "\r\x1b[32m 41%|████▏     | 410/1000 [00:41<00:59, 10.0it/s]\x1b[0m",
    "colour codes": lambda: "\x1b[m",
    "quote marks": lambda: "> ",
    "table bars": lambda: "| 0 / ",
    "one error": lambda: (CASES / "incidents/036.txt").read_text(),
    "tracebacks": lambda: (CASES / "logs/exception-behind-timeout.txt").read_text(),
    "tables": lambda: (CASES / "incidents/057.txt").read_text(),
    "every incident": _incidents,
    "every phrase's words": _shuffled_words,
}


def accuracy() -> bool:
    met = True
    for folder in (CASES / "incidents", CASES / "explain", CASES / "logs"):
        labels = read_labels(folder)
        wrong = [one["file"] for one in labels if score_incident((folder / one["file"]).read_text(), one).faults]
        share = 1 - len(wrong) / len(labels)
        print(f"{folder.name}: {len(labels) - len(wrong)}/{len(labels)} right (target {MIN_RIGHT:.0%})", *wrong)
        met &= share >= MIN_RIGHT and not any(name.startswith("core-") for name in wrong)
    return met


def write_log(path: Path, filling: str, size: int, encoding: str) -> None:
    """Writes a long log with one error in the middle."""
    unit = filling.encode(encoding)
    block = unit * max(1, 250_000 // len(unit))
    blocks = size // len(block)
    with path.open("wb") as log:
        for index in range(blocks):
            log.write(f"\n{BURIED}".encode(encoding) if index == blocks // 2 else b"")
            log.write(block)


def measure(path: Path) -> tuple[float, float, bool]:
    """CPU seconds, peak MiB, and whether the buried error was found."""
    command = [sys.executable, "-m", "gpuwatch", "explain", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        findings = json.loads(process.stdout.read())["findings"]
        usage = os.wait4(process.pid, 0)[2]
    found = any(finding["kind"] == "hardware_fault" for finding in findings)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, found


def speed(megabytes: int) -> bool:
    print(f"{megabytes} MB logs (targets: {MAX_SECONDS} s of CPU, {MAX_MIB} MiB, at most x{MAX_GROWTH} from a quarter)")
    logs = [(name, "utf-8") for name in FILLINGS] + [("training steps", "utf-16-le")]
    met = True
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "job.log"
        for name, encoding in logs:
            results = []
            for size in (megabytes * 250_000, megabytes * 1_000_000):
                write_log(path, FILLINGS[name](), size, encoding)
                results.append(measure(path))
            (quarter, _, _), (seconds, mib, found) = results
            passed = seconds < MAX_SECONDS and mib < MAX_MIB and seconds < MAX_GROWTH * quarter and found
            note = "" if passed else "  MISSED" if found else "  MISSED the buried error"
            print(
                f"  {name:22} {encoding:10} {seconds:5.1f} s {mib:4.0f} MiB  x{seconds / quarter:.1f}{note}", flush=True
            )
            met &= passed
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=100)
    megabytes = parser.parse_args().megabytes
    return int(not all([accuracy(), speed(megabytes)]))


if __name__ == "__main__":
    sys.exit(main())
