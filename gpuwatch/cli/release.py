"""gpuwatch release"""

import click

from gpuwatch.cli.client import NewClient, Refused, client_options
from gpuwatch.config.values import Duration
from gpuwatch.errors import UserError, user_input
from gpuwatch.text import format_duration, printable

_PATH = "/api/v1/release"


@click.command("release")
@click.option("--for", "duration", default="10m", show_default=True, metavar="TIME", help="From 1s to 24h.")
@click.option("--end", is_flag=True, help="Have the agent read the GPUs again now.")
@client_options(["agent"])
def command(duration: str, end: bool, new_client: NewClient) -> None:
    """Have this node's agent close the GPUs for a while, for a reset, a MIG change or a driver reload.

    It returns once they are closed. The node stays up, and its alerts neither fire nor resolve meanwhile.

    \b
    sudo gpuwatch release && sudo nvidia-smi --gpu-reset -i 3; sudo gpuwatch release --end
    """
    with user_input("--for"):
        seconds = float(Duration.parse(duration))
    client = new_client()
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
