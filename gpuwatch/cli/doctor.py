"""gpuwatch doctor"""

import json
import os
import shutil
from pathlib import Path

import click
import msgspec

from gpuwatch.cli.local_agent import LocalAgent
from gpuwatch.cli.options import config_option, json_option
from gpuwatch.cli.terminal import styled
from gpuwatch.doctor.examine import Examination, examine
from gpuwatch.errors import UserError
from gpuwatch.text import counted, printable

_COLOURS = {"ok": "green", "info": "blue", "warning": "yellow", "failed": "red"}


@click.command("doctor")
@click.option("--python", metavar="PROGRAM", help="The Python that you train with. Unset: the one on PATH.")
@json_option
@config_option
def command(python: str | None, as_json: bool, config: Path | None) -> None:
    """Check this machine's driver, CUDA stack and settings.

    Every failed check comes with its fix, and makes the exit status 1.
    """
    if python is not None and not shutil.which(python):
        raise UserError(f"--python: {python} is not a program that can be run; name one such as .venv/bin/python")
    examination = examine(config, python, os.environ, LocalAgent(config).ask())
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(examination)))  # json also takes paths that are not UTF-8
    else:
        _show(examination)
    raise SystemExit(0 if examination.ok else 1)


def _show(examination: Examination) -> None:
    checks = examination.checks
    width = max(len(check.name) for check in checks)
    for check in checks:
        status = styled(f"{check.status:7}", _COLOURS[check.status])
        click.echo(f"{status}  {check.name:{width}}  {printable(check.summary.removesuffix('.'))}")
        for line in [*check.details, *([f"Fix: {check.fix}"] if check.fix else [])]:
            click.echo(" " * (width + 11) + printable(line))
    failures = sum(check.status == "failed" for check in checks)
    click.echo(f"\n{counted(failures, 'check')} failed." if failures else "\nNo check failed.")
