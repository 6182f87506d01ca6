"""gpuwatch notify"""

import os
import time
from pathlib import Path
from typing import Any

import click

from gpuwatch.cli.client import HUB_FIRST, NewClient, client_options
from gpuwatch.cli.daemon_options import slack_option
from gpuwatch.cli.options import config_option, json_option
from gpuwatch.cli.own_requests import ask_agent
from gpuwatch.collect.accounts import user_name
from gpuwatch.config.alerting import check_names
from gpuwatch.config.load import load_settings
from gpuwatch.errors import UserError, user_input
from gpuwatch.notify.notification import trial_notification
from gpuwatch.notify.receivers.email import EmailReceiver
from gpuwatch.notify.receivers.registry import receivers_of
from gpuwatch.text import printable


@click.group("notify")
def command() -> None:
    """Send a test message, see what was sent, or stop your own mail."""


@command.command("test")
@click.argument("names", nargs=-1, metavar="[RECEIVER]...")
@click.option("--user", metavar="USER", help="Whose address gets the test mail. [default: yours, or else email.from]")
@slack_option
@config_option
def send_test(names: tuple[str, ...], user: str | None, slack_webhook: str | None, config: Path | None) -> None:
    """Send a test message to every receiver, or to those named. It needs no daemon, and exits 1 if one fails."""
    settings = load_settings(config, {"slack.webhook": slack_webhook})
    receivers = {name: receiver for name, receiver in receivers_of(settings).items() if receiver.endpoint}
    if not receivers:
        raise UserError("no receiver is set up; set GPUWATCH_SLACK_WEBHOOK, email.url, alertmanager.url or webhook.url")
    with user_input():
        check_names("receiver", names, receivers)
    if not user and settings.email.address_of(own_name := user_name(os.geteuid())):
        user = own_name
    notification = trial_notification(settings.agent.node_name, time.time())._replace(recipient=user)
    failed = False
    for name in names or receivers:
        receiver = receivers[name]
        result = receiver.send(notification)
        sent = f"sent to {receiver.address_for(notification)}" if isinstance(receiver, EmailReceiver) else "sent"
        click.echo(printable(f"{name}: {result.error or sent}"))
        failed = failed or result.outcome != "sent"
    click.get_current_context().exit(int(failed))


@command.command("off")
@config_option
def opt_out(config: Path | None) -> None:
    """Stop all mail to you. Run it on a node whose agent is running; it needs no token."""
    click.echo(f"{_choose(False, config)} gets no more mail. `gpuwatch notify on` undoes this.")


@command.command("on")
@config_option
def opt_in(config: Path | None) -> None:
    """Undo `notify off`."""
    click.echo(f"{_choose(True, config)} gets mail again.")


def _choose(wants_mail: bool, config: Path | None) -> str:
    """Returns the user whom the agent took the caller for."""
    return printable(ask_agent("/api/v1/own/mail", {"wanted": wants_mail}, config).user)


@command.command("log")
@click.option("--limit", type=click.IntRange(1, 200), default=10, show_default=True, help="How many messages.")
@click.option("--destination", metavar="NAME", help="Only the messages for this receiver.")
@json_option
@client_options(HUB_FIRST)
def show_log(limit: int, destination: str | None, as_json: bool, new_client: NewClient) -> None:
    """Show the latest messages, or in preview mode what would have been sent, and how each receiver is doing."""
    client = new_client()
    answer = client.get("/api/v1/notifications", limit=limit, destination=destination)
    state = client.fields(answer, "messages", "destinations", "preview", "storage_error")
    if as_json:
        click.echo(answer)
        return
    lines = [line for message in reversed(state["messages"]) for line in _message_lines(message)]
    lines = lines or ["No messages yet."]
    lines += [_receiver_line(item) for item in state["destinations"]] or ["No receiver is set up."]
    if state["preview"]:
        lines.append("Preview mode is on: nothing is being sent.")
    if state["storage_error"]:
        lines.append(f"Alerts are not being stored: {state['storage_error']}")
    click.echo("\n".join(map(printable, lines)))


def _message_lines(message: dict[str, Any]) -> list[str]:
    verbs = {"sent": "sent to", "preview": "would be sent to", "unanswered": "perhaps delivered to"}
    error = f": {message['error']}" if message["error"] else ""
    verb = verbs.get(message["status"], "not delivered to")
    recipient = f" for {message['recipient']}" if message.get("recipient") else ""
    heading = f"{_local_time(message['time'])}  {verb} {message['destination']}{recipient}{error}"
    return [heading, *(f"  {line}" for line in message["text"].split("\n")), ""]


def _receiver_line(receiver: dict[str, Any]) -> str:
    parts = [f"{receiver['name']}: {receiver['sent']} sent, {receiver['failed']} failed, {receiver['queued']} waiting"]
    if receiver["last_error"]:
        parts.append(f"{receiver['last_error']} at {_local_time(receiver['last_error_at'])}")
    if next_attempt := receiver.get("next_attempt_at"):  # a daemon of release 0.1.0 does not say
        parts.append(f"next try at {_local_time(next_attempt)}")
    if receiver["last_sent_at"]:
        parts.append(f"last sent at {_local_time(receiver['last_sent_at'])}")
    return "; ".join(parts)


def _local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
