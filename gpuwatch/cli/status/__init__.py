"""gpuwatch status"""

import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click
import msgspec

from gpuwatch.cli.client import Refused, Unreachable, connect
from gpuwatch.cli.options import config_option, data_dir_option, json_option, url_option
from gpuwatch.cli.status.remote import ask_daemon
from gpuwatch.cli.status.render import render, render_free
from gpuwatch.cli.status.view import FreeFilter, Status
from gpuwatch.config.values import Size
from gpuwatch.errors import user_input
from gpuwatch.text import printable

_WATCH_INTERVAL_SECONDS = 2
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


@click.command("status")
@url_option
@data_dir_option
@json_option
@click.option("--watch", is_flag=True, help="Keep it up to date until Ctrl-C.")
@click.option("--user", metavar="NAME", help="Only this user's nodes and alerts.")
@click.option("--gpus", type=click.IntRange(min=1), metavar="N", help="Say where N GPUs are free on one node.")
@click.option("--memory", metavar="SIZE", help="The free memory that each of them needs, such as 40G.")
@click.option("--model", metavar="TEXT", help="Part of their model's name, such as H100.")
@config_option
def command(
    url: str | None,
    data_dir: str | None,
    as_json: bool,
    watch: bool,
    user: str | None,
    gpus: int | None,
    memory: str | None,
    model: str | None,
    config: Path | None,
) -> None:
    """Show what is wrong, and where the free GPUs are. With no agent running, it samples briefly by itself."""
    with user_input("--memory"):
        wanted = FreeFilter(gpus or 1, Size.parse(memory or 0), model or "")

    def show() -> str:
        status = _fetch_status(url, data_dir, config, user, wanted)
        if as_json:
            return msgspec.json.encode(status).decode()
        return render_free(status, wanted) if gpus or memory or model else render(status, user)

    if watch:
        _watch(show, redraw=sys.stdout.isatty() and not as_json)
    else:
        click.echo(show())


def _fetch_status(
    url: str | None, data_dir: str | None, config: Path | None, user: str | None, wanted: FreeFilter
) -> Status:
    try:
        return ask_daemon(connect(url, data_dir, config), user, wanted)
    except (Unreachable, Refused) as error:
        if url or data_dir:
            raise
        from gpuwatch.cli.status.local import check_locally

        why = "No agent is running"
        if isinstance(error, Refused):
            is_closed = error.status in (401, 403)
            why = "The agent here is closed to you" if is_closed else f"No agent could be asked ({error})"
        return check_locally(config, user, wanted, why)


def _watch(show: Callable[[], str], redraw: bool) -> None:
    try:
        if redraw:
            click.clear()
        while True:
            try:
                text = show()
            except (Unreachable, Refused) as error:
                # A restart or an overload (429, or a 5xx from a proxy) ends by itself, but a wrong token never does.
                if isinstance(error, Refused) and error.status != 429 and error.status < 500:
                    raise
                click.echo(f"gpuwatch: {printable(str(error))}", err=True)
            else:
                click.echo(_screenful(text) if redraw else text, nl=not redraw)
            time.sleep(_WATCH_INTERVAL_SECONDS)
    except KeyboardInterrupt:
        click.echo()


def _screenful(text: str) -> str:
    lines = text.splitlines()[: shutil.get_terminal_size().lines - 1]
    return _HOME + "".join(f"{line}{_CLEAR_LINE}\n" for line in lines) + _CLEAR_BELOW
