"""gpuwatch release"""

from pathlib import Path

import click

from gpuwatch.cli.client import Refused, connect
from gpuwatch.cli.options import config_option, data_dir_option, url_option
from gpuwatch.config.values import Duration
from gpuwatch.errors import UserError, user_input
from gpuwatch.text import format_duration, printable

_PATH = "/api/v1/release"


@click.command("release")
@click.option("--for", "duration", default="10m", show_default=True, metavar="TIME", help="From 1s to 24h.")
@click.option("--end", is_flag=True, help="Have the agent read the GPUs again now.")
@url_option
@data_dir_option
@config_option
def command(duration: str, end: bool, url: str | None, data_dir: str | None, config: Path | None) -> None:
    """Have this node's agent close the GPUs for a while, for a reset, a MIG change or a driver reload.

    It returns once they are closed. The node stays up, and its alerts neither fire nor resolve meanwhile.

    \b
    sudo gpuwatch release && sudo nvidia-smi --gpu-reset -i 3; sudo gpuwatch release --end
    """
    with user_input("--for"):
        seconds = float(Duration.parse(duration))
    client = connect(url, data_dir, config, roles=["agent"])
    try:
        answer = client.delete(_PATH) if end else client.post(_PATH, {"seconds": seconds})
    except Refused as error:
        if error.status == 404:
            raise UserError(f"{client.url} is a hub or an older agent; run this on the node itself") from None
        raise
    node = printable(client.fields(answer, "node")["node"])
    if end:
        click.echo(f"The agent on {node} reads the GPUs again.")
    else:
        click.echo(f"The agent on {node} has closed the GPUs for {format_duration(seconds)}.")
        click.echo("To end that sooner: gpuwatch release --end")
