"""gpuwatch cards"""

from collections.abc import Iterator
from urllib.parse import quote

import click
import msgspec

from gpuwatch.cli.client import HUB_FIRST, Client, NewClient, Refused, client_options
from gpuwatch.cli.options import json_option
from gpuwatch.cli.terminal import local_time, paragraph, styled, table_lines
from gpuwatch.errors import UserError
from gpuwatch.knowledge.rma import pattern_text, rma_text
from gpuwatch.model.cards import CardList, CardMatches, CardSummary, UnhealthyNode
from gpuwatch.text import counted, printable


@click.command("cards")
@click.argument("serial", required=False)
@click.option("--all", "show_all", is_flag=True, help="Also list the cards with no fault on record.")
@click.option("--find", metavar="WORDS", help="List only the cards with this serial, model, node or symptom.")
@json_option
@client_options(HUB_FIRST)
def command(serial: str | None, show_all: bool, find: str | None, as_json: bool, new_client: NewClient) -> None:
    """List the nodes to drain and the cards by their faults.

    With a card's SERIAL number or UUID, print its whole record, as a vendor asks for it in an RMA.
    """
    if serial is not None and (show_all or find is not None):
        raise UserError("SERIAL names one card, and does not go with --all or --find")
    if serial is not None and (not serial.strip(" .") or "/" in serial):
        raise UserError(f"{serial!r} is not a serial number or a UUID; `gpuwatch cards --all` lists them")
    client = new_client()
    if serial is not None:
        matches = client.get_as(f"/api/v1/cards/{quote(serial, errors='replace')}", CardMatches)
        click.echo(msgspec.json.encode(matches) if as_json else rma_text(matches))
        return
    listing = _listing(client, show_all or bool(find), find)
    click.echo(msgspec.json.encode(listing) if as_json else "\n".join(_lines(listing, find)))


def _listing(client: Client, show_all: bool, find: str | None) -> CardList:
    try:
        pages = client.get_pages("/api/v1/cards", CardList, all=show_all, q=find)
    except Refused as error:
        if error.status == 404:
            raise UserError(f"{client.url} keeps no record of cards; upgrade it to 0.2.0 or newer") from None
        raise
    return msgspec.structs.replace(pages[0], cards=[card for page in pages for card in page.cards], next=None)


def _lines(listing: CardList, find: str | None) -> Iterator[str]:
    for health, title, colour in (("drain", "Nodes to drain", "red"), ("degraded", "Degraded nodes", "yellow")):
        if nodes := [node for node in listing.nodes if node.verdict.health == health]:
            yield styled(title, colour, bold=True)
            yield from (line for node in nodes for line in _node_lines(node))
            yield ""
        elif health == "drain":
            yield from ("No node needs draining.", "")
    if listing.cards:
        heading = ["serial or UUID", "model", "where", "now", "last fault", "faults"]
        yield from table_lines(heading, map(_card_cells, listing.cards))
        yield ""
    elif find:
        yield f"No card matches {find!r}."
    yield (
        f"Faults are on record for {listing.total_with_faults or 'none'} of {counted(listing.total, 'card')}."
        + (" `gpuwatch cards SERIAL` prints one's record." if listing.cards else "")
    )


def _node_lines(node: UnhealthyNode) -> Iterator[str]:
    drain, maintenance = node.scheduler_drain, node.maintenance
    facts = [f"next action: {node.verdict.next_action}"]
    facts += ["not reporting" if node.jobs is None else f"{counted(node.jobs, 'job')} running"]
    facts += [drain.describe()] if drain else []
    facts += [f"maintenance {maintenance.state}"] if maintenance else []
    yield f"  {styled(printable(node.name), bold=True)}  {printable(', '.join(facts))}"
    yield paragraph(node.verdict.reason or "", "    ")


def _card_cells(card: CardSummary) -> list[str]:
    location, last_at = card.locations[-1], max((pattern.last_at for pattern in card.patterns), default=None)
    return [
        card.serial or card.uuid,
        (card.name or "-").removeprefix("NVIDIA "),
        f"{location.node} GPU {location.gpu}",
        (card.verdict.next_action or card.verdict.health) if card.verdict else "removed",
        "-" if last_at is None else local_time(last_at, "%Y-%m-%d"),
        ", ".join(map(pattern_text, card.patterns)) or "-",
    ]
