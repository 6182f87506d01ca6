"""gpuwatch config"""

from pathlib import Path

import click

from gpuwatch.cli.options import config_option
from gpuwatch.config.load import (
    config_path,
    is_for_a_hub,
    load_settings,
    warn_of_agent_settings,
    warn_of_hub_settings,
    warn_of_misspelt_variables,
)
from gpuwatch.config.render import settings_as_toml
from gpuwatch.daemon.discovery import running_daemons
from gpuwatch.text import printable


@click.command("config")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@config_option
@click.option("--explain", is_flag=True, help="Say what each setting does.")
def command(file: Path | None, config: Path | None, explain: bool) -> None:
    """Check the config file and the GPUWATCH_* variables, and print the settings in effect, without secrets."""
    path = config_path(file or config)
    warn_of_misspelt_variables()
    settings = load_settings(path)
    if is_for_a_hub(path, settings) or any(daemon.role == "hub" for daemon in running_daemons([])):
        warn_of_agent_settings(settings)
    warn_of_hub_settings(settings)
    click.echo(f"# From the defaults{f', {printable(str(path))}' if path else ''} and GPUWATCH_* variables.\n")
    click.echo(settings_as_toml(settings, explain))
