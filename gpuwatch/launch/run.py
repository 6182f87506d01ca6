"""One `gpuwatch run`, from choosing the GPUs to the final report."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from msgspec import Struct

from gpuwatch.alerts.inhibition import without_symptoms
from gpuwatch.collect.logs.oom_counters import node_counter, read_oom_kills
from gpuwatch.collect.sampler import Sampler
from gpuwatch.config.settings import Settings
from gpuwatch.launch import summary
from gpuwatch.launch.acquire import AskAgent, acquire
from gpuwatch.launch.capture import StderrCapture, is_interactive
from gpuwatch.launch.confinement import confine_to
from gpuwatch.launch.failure import explain_failure
from gpuwatch.launch.grants import Leasable
from gpuwatch.launch.leasing import LEASE_VARIABLE
from gpuwatch.launch.leftovers import Leftover, descendants, find_leftovers
from gpuwatch.launch.selection import GpuRequest, name_slots
from gpuwatch.launch.supervise import Ending, check_runnable, supervise
from gpuwatch.launch.watch import Observations, RunMonitor
from gpuwatch.model.finding import Finding
from gpuwatch.model.kinds import title_of
from gpuwatch.text import listed, program_name

log = logging.getLogger(__name__)

GUARD_FAILED = 1
Say = Callable[[str], None]


class Launch(Struct, frozen=True, kw_only=True):
    command: tuple[str, ...]
    request: GpuRequest
    wait: bool
    fail_on: tuple[str, ...]
    capture: bool


class RunResult(Struct, frozen=True, kw_only=True):
    status: int  # the exit status, or minus the number of the signal that killed the command
    ending: str
    lines: list[str]  # the rest of the summary, without any text from the command's output


class _Supervised(NamedTuple):
    ending: Ending
    ended: str  # the ending in words
    seen: Observations
    leftovers: list[Leftover]
    output: str
    kills_before: int | None


def run(
    launch: Launch, settings: Settings, ask_agent: AskAgent, say: Say, show: Callable[[Finding], None]
) -> RunResult:
    _behave_like_a_plain_process()
    check_runnable(launch.command[0])
    with contextlib.ExitStack() as resources:
        sampler = resources.enter_context(Sampler(settings, one_shot=True, follow_logs=False))
        acquired = acquire(sampler, settings, os.environ, launch.request, ask_agent, say if launch.wait else None)
        lease_until_end = resources.enter_context(contextlib.ExitStack())
        lease_until_end.callback(acquired.lease.close)
        confinement = confine_to(acquired.slots, acquired.snapshot.gpus, os.environ)
        environment = {**os.environ, **confinement, LEASE_VARIABLE: str(os.getpid())}
        watch = RunMonitor(sampler, settings, acquired.slots, acquired.snapshot, guarding=bool(launch.fail_on))
        capture = StderrCapture(acquired.lease.descriptor, launch.capture and not is_interactive(launch.command))
        own_helpers = descendants()
        say(f"running on {name_slots(acquired.slots)}, as {summary.describe_numbers(acquired.slots)}")
        started, kills_before = time.monotonic(), read_oom_kills(node_counter())
        ending = supervise(launch.command, environment, acquired.lease.descriptor, capture, watch.start)
        seconds = time.monotonic() - started
        still_open = resources.pop_all()
    try:
        with still_open:
            lease_until_end.close()  # the GPUs are free before the last sample is taken
            seen = watch.finish()
        leftovers = find_leftovers([*own_helpers, *capture.relay_pids])
        ended = summary.describe_ending(program_name(launch.command), ending.status, seconds)
        outcome = _Supervised(ending, ended, seen, leftovers, capture.finish(), kills_before)
        return _report(launch, acquired.slots, outcome, say, show)
    except Exception:  # the command has run, so its status must get through
        capture.finish()
        log.exception("the run could not be summed up")
        lines = ["The check of --fail-on did not pass."] if launch.fail_on else []
        status = ending.status or (GUARD_FAILED if launch.fail_on else 0)
        return RunResult(status=status, ending=f"{program_name(launch.command)} ended", lines=lines)


def _report(
    launch: Launch, slots: Sequence[Leasable], outcome: _Supervised, say: Say, show: Callable[[Finding], None]
) -> RunResult:
    ending, ended, seen, leftovers, output, kills_before = outcome
    if output and not output.endswith("\n"):
        say("")  # a progress bar leaves its line open
    usage_lines = [summary.describe_peaks(slots, seen)]
    usage_lines += filter(None, [summary.describe_utilization(slots, seen)])
    for line in [ended, *usage_lines, *summary.describe_leftovers(leftovers, seen)]:
        say(line)
    failed = ending.status != 0 and not ending.interrupted
    causes = explain_failure(ending.status, output, slots, seen, kills_before) if failed else []
    watched = summary.findings_to_report(seen.findings.values(), launch.fail_on)
    findings = _merged(causes, watched, launch.fail_on)
    for finding in findings:
        show(finding)
    guard_holds = _guard(launch.fail_on, watched, seen, say)
    lines = [f"Likely cause: {title_of(cause.kind)}. The full account is in its output." for cause in causes[:1]]
    lines += [] if guard_holds else ["The check of --fail-on did not pass."]
    lines += [f"{line[0].upper()}{line[1:]}." for line in usage_lines]
    lines += [finding.summary for finding in findings if finding in watched]
    return RunResult(status=ending.status or (0 if guard_holds else GUARD_FAILED), ending=ended, lines=lines)


def _behave_like_a_plain_process() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C while it waits needs no tidying up
    # If a standard stream is closed, the next file that we open would get its number, so /dev/null takes it first.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _merged(causes: list[Finding], watched: list[Finding], fail_on: Collection[str]) -> list[Finding]:
    """The causes of a failure come first, and replace what was watched of the same kind."""
    explained = {cause.kind for cause in causes}
    merged = [*causes, *(finding for finding in watched if finding.kind not in explained)]
    not_symptoms = without_symptoms(merged)
    return [finding for finding in merged if finding in not_symptoms or summary.fails_guard(finding, fail_on)]


def _guard(fail_on: Collection[str], watched: list[Finding], seen: Observations, say: Say) -> bool:
    if found := sorted({finding.kind for finding in watched if summary.fails_guard(finding, fail_on)}):
        say(f"--fail-on: found {listed(found)}")
        return False
    if fail_on and (seen.watch_failed or not seen.gpus_readable):
        say("--fail-on: the GPUs could not be watched, so the check does not pass")
        return False
    return True
