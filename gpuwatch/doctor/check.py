"""What a check is, and how the programs that it consults are run."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

# Only `failed` changes the exit status. A warning is something that may be meant, or may never matter.
CheckStatus = Literal["ok", "info", "warning", "failed"]
_MAX_OUTPUT_BYTES = 1 << 20


class Check(Struct, frozen=True):
    name: str
    status: CheckStatus
    summary: str
    fix: str | None = None  # always there for a warning or a failure; `backticks` mark what is to be typed
    details: tuple[str, ...] = ()


def best_of(alternatives: list[list[Check]]) -> list[Check]:
    """Of several releases that are installed side by side, returns the checks of one that fits, if any does."""
    return min(alternatives, key=lambda checks: any(check.status == "failed" for check in checks), default=[])


class ProgramResult(Struct, frozen=True):
    output: str
    problem: str | None  # why the program did not end well; reads on from its name


def run_program(command: Sequence[str], seconds: float) -> ProgramResult:
    """Never hangs, whatever the program or its children do, and keeps what it printed before a failure."""
    # The output goes to a file in memory: a pipe could fill, and a pod may have no folder that can be written.
    with os.fdopen(os.memfd_create("output"), "w+b") as output:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            return ProgramResult("", f"cannot be run: {error.strerror}")
        try:
            problem = _describe(process.wait(seconds))
        except subprocess.TimeoutExpired:
            problem = f"did not answer within {seconds:g} s"
        finally:
            if process.returncode is None:
                # The wait is short, because a process that is stuck in the driver cannot be killed.
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(1)
        output.seek(0)
        return ProgramResult(output.read(_MAX_OUTPUT_BYTES).decode(errors="replace"), problem)


def _describe(status: int) -> str | None:
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}" if status else None
