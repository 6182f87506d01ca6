"""gpuwatch run"""

import difflib
import logging
import os
import sys
from pathlib import Path

import click

from gpuwatch.cli.local_agent import LocalAgent
from gpuwatch.cli.options import config_option
from gpuwatch.cli.own_requests import notify_of_run
from gpuwatch.cli.terminal import finding_lines
from gpuwatch.config.load import load_settings
from gpuwatch.config.values import Size
from gpuwatch.errors import UserError, user_input
from gpuwatch.launch.acquire import NoneFree
from gpuwatch.launch.own_stderr import OwnStderr
from gpuwatch.launch.run import Launch, RunResult, run
from gpuwatch.launch.selection import GpuRequest
from gpuwatch.launch.signals import exit_like_the_command
from gpuwatch.launch.supervise import CannotStart
from gpuwatch.model.finding import Finding
from gpuwatch.model.kinds import LIVE_KINDS
from gpuwatch.text import MIB, printable, program_name

_TRY_AGAIN_LATER = 75  # EX_TEMPFAIL
_GUARDED_KINDS = [name for name, kind in LIVE_KINDS.items() if kind.found_by == "agent" and name != "monitor_blind"]


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--gpus", type=click.IntRange(min=1), default=1, metavar="N", help="How many GPUs. [default: 1]")
@click.option("--memory", metavar="SIZE", help="The free memory that each must have, such as 20G.")
@click.option("--wait", is_flag=True, help="Wait until they are free.")
@click.option(
    "--fail-on", multiple=True, metavar="KIND", help="Exit 1 on this finding, such as stray_context. Can be repeated."
)
@click.option("--no-capture", is_flag=True, help="Leave the error output alone, and so do without its explanation.")
@click.option("--notify", is_flag=True, help="Tell you by e-mail, or else in Slack, when the command ends and why.")
@config_option
@click.argument("arguments", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(
    gpus: int,
    memory: str | None,
    wait: bool,
    fail_on: tuple[str, ...],
    no_capture: bool,
    notify: bool,
    config: Path | None,
    arguments: tuple[str, ...],
) -> None:
    """Run a command on free GPUs, and say what went wrong.

    The command sees only those GPUs, numbered from 0. Its signals, terminal and exit status pass through.
    The exit status is 75 if too few GPUs are free.
    """
    logging.getLogger().setLevel(logging.ERROR)  # warnings about other people's jobs do not belong in this one's log
    request, kinds = GpuRequest(gpus, _size(memory)), _kinds(fail_on)
    sys.stderr = OwnStderr()  # the tracebacks of other threads go there too
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(sys.stderr)
    launch = Launch(command=arguments, request=request, wait=wait, fail_on=kinds, capture=not no_capture)
    try:
        result = run(
            launch, load_settings(config, need_secrets=False), LocalAgent(config).ask, _print_line, _print_finding
        )
    except (NoneFree, CannotStart) as error:
        _print_line(str(error))
        status = error.status if isinstance(error, CannotStart) else _TRY_AGAIN_LATER
        result = RunResult(status=status, ending=f"{program_name(arguments)} did not start", lines=[str(error)])
    status = result.status
    if notify:
        notify_of_run(result.ending, result.lines, status != 0, config, _print_line)
    exit_like_the_command(status)


def _print_line(line: str) -> None:
    _write(printable(f"gpuwatch: {line}" if line[:1].strip() else line))


def _print_finding(finding: Finding) -> None:
    text = "\n".join(finding_lines(finding, finding.kind, evidence=True))
    _write(text if os.isatty(2) else click.unstyle(text))


def _write(text: str) -> None:
    sys.stderr.write(f"{text}\n")


def _size(text: str | None) -> int | None:
    with user_input("--memory"):
        size = None if text is None else Size.parse(text)
    if size is not None and size < MIB:
        raise UserError(f"--memory: {text} is less than 1 MiB; give it a unit, as in 20G")
    return size


def _kinds(values: tuple[str, ...]) -> tuple[str, ...]:
    kinds = tuple(kind.strip() for value in values for kind in value.split(","))
    for kind in kinds:
        if kind not in _GUARDED_KINDS:
            close = difflib.get_close_matches(kind, _GUARDED_KINDS, n=1)
            hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(_GUARDED_KINDS)}"
            raise UserError(f"--fail-on: {kind!r} is not a finding that a running command can have; {hint}")
    return kinds
