"""gpuwatch retire"""

from urllib.parse import quote

import click

from gpuwatch.cli.client import NewClient, client_options
from gpuwatch.text import printable


@click.command("retire")
@click.argument("nodes", nargs=-1, required=True)
@client_options(["hub"])
def command(nodes: tuple[str, ...], new_client: NewClient) -> None:
    """Remove nodes that are gone for good from the hub. Their alerts end, and their history stays."""
    client = new_client()
    for node in nodes:
        client.delete(f"/api/v1/nodes/{quote(node, safe='', errors='replace')}")
        click.echo(f"Retired {printable(node)}.")
