"""gpuwatch backup"""

import os
import signal
import sys
from pathlib import Path

import click

from gpuwatch.cli.options import config_option, data_dir_option
from gpuwatch.config.limits import size_in_words
from gpuwatch.config.load import load_settings
from gpuwatch.daemon.discovery import SERVICE_FOLDERS, running_daemons
from gpuwatch.errors import UserError
from gpuwatch.store.backup import back_up
from gpuwatch.store.folder import default_data_dir
from gpuwatch.text import MIB, format_size, printable


@click.command("backup")
@click.argument("target", type=click.Path(path_type=Path))
@data_dir_option
@config_option
def command(target: Path, data_dir: str | None, config: Path | None) -> None:
    """Copy a hub's or an agent's data folder to the new folder TARGET, even while the daemon runs.

    To restore it, stop the daemon, move its data folder away, and put the copy in that place.
    """
    chosen = load_settings(config, {"server.data_dir": data_dir}, need_secrets=False).server.data_dir
    source = Path(chosen).expanduser() if chosen else _only_data_dir()
    # Exiting by an exception removes the unfinished copy.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sizes = back_up(source, target)
    total = sum(sizes.values())
    size = format_size(total) if total >= MIB else size_in_words(total)  # "0 MiB" would read as an empty copy
    click.echo(printable(f"Backed up {source} to {target} ({size}): {', '.join(sizes)}."))


def _only_data_dir() -> Path:
    """It never picks one of several, or a nightly backup could go on copying the agent while the hub is stopped."""
    usual = [default_data_dir("hub"), default_data_dir("agent"), *SERVICE_FOLDERS]
    folders = [*(daemon.data_dir for daemon in running_daemons()), *filter(os.path.isdir, usual)]
    found = sorted({folder.resolve() for folder in folders})
    if not found:
        raise UserError("no data folder is found on this machine; name one with --data-dir")
    if len(found) > 1:
        raise UserError(f"there are several data folders; choose one with --data-dir: {', '.join(map(str, found))}")
    return found[0]
