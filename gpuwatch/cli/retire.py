"""gpuwatch retire"""

from pathlib import Path
from urllib.parse import quote

import click

from gpuwatch.cli.client import connect
from gpuwatch.cli.options import config_option, data_dir_option, url_option
from gpuwatch.text import printable


@click.command("retire")
@click.argument("nodes", nargs=-1, required=True)
@url_option
@data_dir_option
@config_option
def command(nodes: tuple[str, ...], url: str | None, data_dir: str | None, config: Path | None) -> None:
    """Remove nodes that are gone for good from the hub. Their alerts end, and their history stays."""
    client = connect(url, data_dir, config, roles=["hub"])
    for node in nodes:
        client.delete(f"/api/v1/nodes/{quote(node, safe='', errors='replace')}")
        click.echo(f"Retired {printable(node)}.")
