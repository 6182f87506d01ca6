"""gpuwatch top"""

import logging
import sys
from contextlib import closing
from pathlib import Path

import click

from gpuwatch.cli.options import config_option, data_dir_option, url_option
from gpuwatch.cli.terminal import current_user
from gpuwatch.cli.top.sources import FramePoller, open_source
from gpuwatch.config.values import Duration
from gpuwatch.errors import UserError, user_input

_MIN_INTERVAL_SECONDS = 0.25


@click.command("top")
@url_option
@data_dir_option
@click.option("--interval", default="2s", metavar="SECONDS", help="The time between updates. Unset: 2s.")
@click.option("--user", metavar="NAME", help="Whose processes count as yours. Unset: your login name.")
@config_option
def command(url: str | None, data_dir: str | None, interval: str, user: str | None, config: Path | None) -> None:
    """Watch problems, GPUs and processes in a full-screen view. With no agent running, it runs the detectors itself."""
    with user_input("--interval"):
        seconds = Duration.parse(interval)
        if seconds < _MIN_INTERVAL_SECONDS:
            raise ValueError(f"must be at least {_MIN_INTERVAL_SECONDS}s")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UserError("top needs a terminal; `gpuwatch status` prints text")
    with closing(FramePoller(open_source(url, data_dir, config), seconds)) as poller:
        logging.disable()  # a log line would be written across the screen
        poller.start()  # first, so that NVML starts up while Textual is being imported
        from gpuwatch.cli.top.app import TopApp

        app = TopApp(poller, user or current_user() or "?")
        app.run()
    sys.exit(app.return_code)
