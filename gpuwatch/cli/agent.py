"""gpuwatch agent"""

from pathlib import Path

import click

from gpuwatch.cli.daemon_options import external_url_option, listen_option, settings_reader, slack_option
from gpuwatch.cli.options import config_option, data_dir_option
from gpuwatch.deferred_imports import UNUSED_BY_DAEMONS, defer_imports


@click.command("agent")
@listen_option("127.0.0.1:9480")
@data_dir_option
@config_option
@click.option("--node", metavar="NAME", help="This node's name. Unset: its host name. [GPUWATCH_NODE]")
@click.option("--interval", metavar="SECONDS", help="The time between samples. Unset: 2. [GPUWATCH_INTERVAL]")
@slack_option
@click.option("--hub", metavar="URL", help="A hub to push to, with GPUWATCH_INGEST_TOKEN. [GPUWATCH_HUB]")
@external_url_option
def command(config: Path | None, **flags: str | None) -> None:
    """Watch this node's GPUs, and serve the dashboard, the API and /metrics. SIGHUP reloads the settings."""
    defer_imports(UNUSED_BY_DAEMONS)
    read_settings = settings_reader("agent", config, flags)
    from gpuwatch.agent.main import run_agent

    run_agent(read_settings)
