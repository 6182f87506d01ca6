"""One `gpuwatch run`, from choosing the GPUs to the final report."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection

from msgspec import Struct

from gpuwatch.alerts.inhibition import without_symptoms
from gpuwatch.collect.sampler import Sampler
from gpuwatch.config.settings import Settings
from gpuwatch.launch import summary
from gpuwatch.launch.acquire import AskAgent, acquire
from gpuwatch.launch.capture import Capture, is_interactive
from gpuwatch.launch.confinement import confine_to
from gpuwatch.launch.failure import explain_failure, host_oom_kills
from gpuwatch.launch.leasing import LEASE_VARIABLE
from gpuwatch.launch.leftovers import descendants, find_leftovers
from gpuwatch.launch.selection import GpuRequest, name_slots
from gpuwatch.launch.supervise import check_runnable, supervise
from gpuwatch.launch.watch import Observations, Watch
from gpuwatch.model.finding import Finding
from gpuwatch.model.kinds import title_of
from gpuwatch.text import listed, program_name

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


def run(
    launch: Launch, settings: Settings, ask_agent: AskAgent, say: Say, show: Callable[[Finding], None]
) -> RunResult:
    _behave_like_a_plain_process()
    check_runnable(launch.command[0])
    with Sampler(settings, one_shot=True, follow_logs=False) as sampler:
        acquired = acquire(sampler, settings, os.environ, launch.request, ask_agent, say if launch.wait else None)
        with contextlib.closing(acquired.lease):
            confinement = confine_to(acquired.slots, acquired.snapshot.gpus, os.environ)
            environment = {**os.environ, **confinement, LEASE_VARIABLE: str(os.getpid())}
            watch = Watch(sampler, settings, acquired.slots, acquired.snapshot, guarding=bool(launch.fail_on))
            capture = Capture(acquired.lease.descriptor, launch.capture and not is_interactive(launch.command))
            own_helpers = descendants()
            say(f"running on {name_slots(acquired.slots)}, as {summary.describe_numbers(acquired.slots)}")
            started, kills_before = time.monotonic(), host_oom_kills()
            ending = supervise(launch.command, environment, acquired.lease.descriptor, capture, watch.start)
            seconds = time.monotonic() - started
        seen = watch.finish()
    leftovers = find_leftovers(own_helpers)
    output = capture.finish()

    if output and not output.endswith("\n"):
        say("")  # a progress bar leaves its line open
    ended = summary.describe_ending(program_name(launch.command), ending.status, seconds)
    usage_lines = [summary.describe_peaks(acquired.slots, seen)]
    usage_lines += filter(None, [summary.describe_utilization(acquired.slots, seen)])
    for line in [ended, *usage_lines, *summary.describe_leftovers(leftovers, seen)]:
        say(line)
    failed = ending.status != 0 and not ending.interrupted
    causes = explain_failure(ending.status, output, acquired.slots, seen, kills_before) if failed else []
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
