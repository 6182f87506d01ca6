"""gpuwatch hub"""

from pathlib import Path

import click

from gpuwatch.cli.daemon_options import external_url_option, listen_option, settings_reader, slack_option
from gpuwatch.cli.options import config_option, data_dir_option
from gpuwatch.deferred_imports import UNUSED_BY_DAEMONS, defer_imports


@click.command("hub")
@listen_option("127.0.0.1:9481")
@data_dir_option
@config_option
@slack_option
@click.option("--prometheus", metavar="URL", help="Draw history from this PromQL server. [GPUWATCH_PROMETHEUS]")
@external_url_option
def command(config: Path | None, **flags: str | None) -> None:
    """Gather the agents that push to it into one dashboard and one stream of alerts. SIGHUP reloads the settings."""
    defer_imports(UNUSED_BY_DAEMONS)
    read_settings = settings_reader("hub", config, flags)
    from gpuwatch.hub.main import run_hub

    run_hub(read_settings)
