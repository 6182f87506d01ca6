"""gpuwatch maintenance"""

import contextlib
import time
from datetime import datetime
from typing import Any
from urllib.parse import quote

import click

from gpuwatch.cli.client import HUB_FIRST, NewClient, client_options
from gpuwatch.cli.options import json_option
from gpuwatch.cli.silence import warn_if_unstored
from gpuwatch.cli.terminal import current_user, local_time, table_lines, warn
from gpuwatch.config.values import Duration
from gpuwatch.errors import UserError, user_input
from gpuwatch.patterns import node_matches
from gpuwatch.text import counted, printable

_PATH = "/api/v1/maintenance"


@click.group("maintenance")
def command() -> None:
    """Add, list and end maintenance. Its nodes are silenced, marked, and not offered as free.

    \b
    gpuwatch maintenance add 'gpu[01-04]' --for 4h --reason "New firmware"
    """


@command.command()
@click.argument("nodes", nargs=-1, required=True, metavar="NODES...")
@click.option("--reason", required=True, metavar="TEXT", help="Why. Everyone who looks for a GPU there sees it.")
@click.option("--start", metavar="WHEN", help="A time such as '2027-03-01 08:00', or a wait such as 3h. Unset: now.")
@click.option("--for", "duration", default="24h", show_default=True, metavar="TIME", help="Such as 90m, 12h or 7d.")
@json_option
@client_options(HUB_FIRST)
def add(
    nodes: tuple[str, ...], reason: str, start: str | None, duration: str, as_json: bool, new_client: NewClient
) -> None:
    """Put nodes in maintenance, now or later. NODES are names, wildcards or host lists."""
    with user_input("--for"):
        Duration.parse(duration)
    body = {
        "nodes": printable(",".join(nodes)),
        "reason": printable(reason),
        "duration": duration,
        "starts_at": None if start is None else _start_time(start),
        "author": current_user(),
    }
    client = new_client()
    answer = client.post(_PATH, body)
    window = client.fields(answer, "id", "node_count")
    begins = f"from {local_time(window['starts_at'])} " if window["state"] == "planned" else ""
    outcome = (
        f"Maintenance {window['id']}: {window['nodes']} {begins}until {local_time(window['ends_at'])}. "
        f"It covers {counted(window['node_count'], 'node')}."
    )
    click.echo(answer if as_json else printable(outcome))
    for warning in window["warnings"]:
        warn(warning)
    warn_if_unstored(window)


@command.command("list")
@click.option("--all", "ended_too", is_flag=True, help="Also what has ended.")
@json_option
@client_options(HUB_FIRST)
def list_windows(ended_too: bool, as_json: bool, new_client: NewClient) -> None:
    """List the maintenance that is in force or planned."""
    client = new_client()
    answer = client.get(_PATH, state="all" if ended_too else "open")
    windows = client.fields(answer, "maintenance")["maintenance"]
    if as_json or not windows:
        click.echo(answer if as_json else "No maintenance.")
        return
    header = ["ID", "NODES", "STATE", "STARTS", "ENDS", "BY", "REASON"]
    click.echo("\n".join(table_lines(header, map(_cells, windows))))


def _cells(window: dict[str, Any]) -> list[str]:
    starts, ends = local_time(window["starts_at"]), local_time(window["ends_at"])
    return [window["id"], window["nodes"], window["state"], starts, ends, window["author"], window["reason"]]


@command.command()
@click.argument("names", nargs=-1, required=True, metavar="ID|NODES...")
@client_options(HUB_FIRST)
def end(names: tuple[str, ...], new_client: NewClient) -> None:
    """End or cancel maintenance, by its id or by its nodes as they were given."""
    client = new_client()
    windows = client.fields(client.get(_PATH), "maintenance")["maintenance"]
    for window_id in dict.fromkeys([_find(windows, name) for name in names]):
        answer = client.delete(f"{_PATH}/{quote(window_id, safe='')}", author=current_user())
        window = client.fields(answer, "id", "nodes", "stored")
        click.echo(printable(f"Maintenance {window['id']} has ended: {window['nodes']}."))
        warn_if_unstored(window)


def _find(windows: list[dict[str, Any]], name: str) -> str:
    """One node of a host list does not name its window, since ending that would release the other nodes too."""
    exact = [window for window in windows if name in (window["id"], window["nodes"])]
    if len(exact) == 1:
        return str(exact[0]["id"])
    if near := exact or [window for window in windows if node_matches(name, window["nodes"])]:
        choices = ", ".join(f"{window['id']} ({window['nodes']}, {window['state']})" for window in near)
        raise UserError(f"give the id of the maintenance to end; {name} is in {choices}")
    raise UserError(f"no maintenance that is in force or planned has the id or the nodes {name!r}")


def _start_time(text: str) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).timestamp()
    if text.strip()[-1:].isalpha():  # a bare number could be an hour, a date or seconds
        with contextlib.suppress(ValueError):
            return time.time() + Duration.parse(text.removeprefix("+"))
    raise UserError(f"--start: {text!r} is neither a time such as '2027-03-01 08:00' nor a wait such as 3h")
