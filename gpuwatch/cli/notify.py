"""gpuwatch notify"""

import json
import time
from pathlib import Path
from typing import Any

import click

from gpuwatch.cli.client import HUB_FIRST, connect
from gpuwatch.cli.daemon_options import slack_option
from gpuwatch.cli.options import config_option, data_dir_option, json_option, url_option
from gpuwatch.config.alerting import check_names
from gpuwatch.config.load import load_settings
from gpuwatch.errors import UserError, user_input
from gpuwatch.notify.destinations import destinations_of, trial_envelope
from gpuwatch.text import printable


@click.group("notify")
def command() -> None:
    """Send a test message, or see what was sent."""


@command.command("test")
@click.argument("names", nargs=-1, metavar="[DESTINATION]...")
@slack_option
@config_option
def send_test(names: tuple[str, ...], slack_webhook: str | None, config: Path | None) -> None:
    """Send a test message to every destination, or to those named. It needs no daemon, and exits 1 if one fails."""
    settings = load_settings(config, {"slack.webhook": slack_webhook})
    destinations = {destination.name: destination for destination in destinations_of(settings) if destination.url}
    if not destinations:
        raise UserError("no destination is set up; set GPUWATCH_SLACK_WEBHOOK, alertmanager.url or webhook.url")
    with user_input():
        check_names("destination", names, destinations)
    envelope = trial_envelope(settings.agent.node_name, time.time())
    failed = False
    for name in names or destinations:
        answer = destinations[name].send(envelope)
        click.echo(printable(f"{name}: {answer.error or 'sent'}"))
        failed = failed or answer.outcome != "sent"
    click.get_current_context().exit(int(failed))


@command.command("log")
@click.option("--limit", type=click.IntRange(1, 200), default=10, show_default=True, help="How many messages.")
@click.option("--destination", metavar="NAME", help="Only the messages for this one.")
@json_option
@url_option
@data_dir_option
@config_option
def show_log(
    limit: int, destination: str | None, as_json: bool, url: str | None, data_dir: str | None, config: Path | None
) -> None:
    """Show the latest messages, or in preview mode what would have been sent, and how each destination is doing."""
    client = connect(url, data_dir, config, roles=HUB_FIRST)
    answer = client.get("/api/v1/notifications", limit=limit, destination=destination)
    if as_json:
        click.echo(answer)
        return
    state = json.loads(answer)
    lines = [line for message in reversed(state["messages"]) for line in _message_lines(message)]
    lines = lines or ["No messages yet."]
    lines += [_destination_line(item) for item in state["destinations"]] or ["No destination is set up."]
    if state["preview"]:
        lines.append("Preview mode is on: nothing is being sent.")
    if state["storage_error"]:
        lines.append(f"Alerts are not being stored: {state['storage_error']}")
    click.echo("\n".join(map(printable, lines)))


def _message_lines(message: dict[str, Any]) -> list[str]:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(message["time"]))
    verb = {"sent": "sent to", "preview": "would be sent to"}.get(message["status"], "not delivered to")
    error = f": {message['error']}" if message["error"] else ""
    return [f"{when}  {verb} {message['destination']}{error}", *(f"  {x}" for x in message["text"].split("\n")), ""]


def _destination_line(destination: dict[str, Any]) -> str:
    counts = f"{destination['sent']} sent, {destination['failed']} failed, {destination['queued']} waiting"
    return f"{destination['name']}: {counts}" + (f"; {destination['last_error']}" if destination["last_error"] else "")
