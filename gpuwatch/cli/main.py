"""The `gpuwatch` command."""

import importlib
import io
import logging
import sys

import click

from gpuwatch import __version__
from gpuwatch.errors import UserError
from gpuwatch.text import printable

# Each command is `gpuwatch.cli.NAME.command`. The summaries are here so that --help need not import those modules.
COMMANDS = {
    "status": "Show what is wrong, and where the free GPUs are.",
    "top": "Watch problems, GPUs and processes in a full-screen view.",
    "explain": "Say why a GPU job failed, from its log or a pasted table.",
    "doctor": "Check this machine's driver, CUDA stack and settings.",
    "check": "Say in one line whether this node may take jobs.",
    "run": "Run a command on free GPUs, and say what went wrong.",
    "report": "Show GPU-hours held, used and wasted, or what became of a job.",
    "cards": "List the nodes to drain and the faulty cards, or print one's record.",
    "silence": "Add, list and end silences.",
    "maintenance": "Take nodes out of service, now or later.",
    "agent": "Watch this node: dashboard, /metrics and alerts.",
    "hub": "Gather many agents into one dashboard and one stream of alerts.",
    "demo": "Serve a simulated cluster.",
    "record": "Save this node's raw samples to a file.",
    "replay": "Run a recording through the detectors.",
    "notify": "Send a test message, or see what was sent.",
    "release": "Have the agent close the GPUs for a while, as for a reset.",
    "retire": "Remove a node from the hub.",
    "backup": "Copy a data folder, even while its daemon runs.",
    "config": "Check the settings, and print those in effect.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"gpuwatch.cli.{cmd_name}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except UserError as error:
            click.echo(f"gpuwatch: {printable(str(error))}", err=True)
            ctx.exit(2)


class OneLineFormatter(logging.Formatter):
    """Messages quote other people's text, which must not be able to forge a line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        record.level = record.levelname.lower()
        return printable(super().formatMessage(record))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="gpuwatch")
def main() -> None:
    """A GPU cluster monitor that says what is wrong, whose it is and what to do."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # someone's job name may not fit this terminal's encoding
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(OneLineFormatter("gpuwatch: %(level)s: %(message)s"))
    logging.logMultiprocessing = False  # or the first line of a daemon's log would load that deferred package
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
