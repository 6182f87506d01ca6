"""gpuwatch silence"""

import contextlib
import json
import time
from typing import Any
from urllib.parse import quote

import click
import msgspec

from gpuwatch.cli.client import HUB_FIRST, Client, NewClient, client_options
from gpuwatch.cli.options import json_option
from gpuwatch.cli.terminal import current_user, local_time, table_lines, warn
from gpuwatch.config.values import Duration
from gpuwatch.errors import UserError, user_input
from gpuwatch.text import counted, format_duration, printable

_MATCHERS = ("node", "gpu", "user", "job", "kind")
_SCOPES = (*_MATCHERS, "namespace", "workload", "alert_id")


class _ListedSilences(msgspec.Struct):
    silences: list[dict[str, Any]]
    next: str | None


@click.group("silence")
def command() -> None:
    """Add, list and end silences. A silenced alert is still shown; it is only not sent.

    \b
    gpuwatch silence add --node node7 --for 4h --reason "Replacing a fan"
    """


@command.command()
@click.option("--alert", "alert_id", metavar="ID", help="This alert's node, GPU, kind and job, or user and program.")
@click.option("--node", metavar="NAMES", help="Nodes: names, wildcards or a host list such as gpu[01-04].")
@click.option("--gpu", metavar="GPUS", help="GPUs by index or UUID, such as 0,1 or 4-7.")
@click.option("--user", metavar="NAMES", help="Users.")
@click.option("--job", metavar="IDS", help="Jobs by id, array id, group, pod or name; * and ? are wildcards.")
@click.option("--namespace", metavar="NAMES", help="Kubernetes namespaces.")
@click.option("--workload", metavar="NAMES", help="Workloads, such as a Deployment or a PyTorchJob, by name.")
@click.option("--kind", metavar="KINDS", help="Kinds of finding, such as stray_context.")
@click.option("--for", "duration", default="2h", show_default=True, metavar="TIME", help="Such as 90m, 12h or 7d.")
@click.option("--reason", metavar="TEXT", help="Why, for whoever finds it later. Required, except with --dry-run.")
@click.option("--dry-run", is_flag=True, help="Show what it would cover, and add nothing.")
@json_option
@client_options(HUB_FIRST)
def add(dry_run: bool, as_json: bool, new_client: NewClient, **fields: str | None) -> None:
    """Silence the alerts that fit every option given."""
    if fields["reason"] is None and not dry_run:
        raise click.UsageError("Missing option '--reason'.")
    with user_input("--for"):
        Duration.parse(fields["duration"])
    # An empty value is most likely an unset shell variable, and leaving it out would silence far more than was meant.
    if empty := [name for name, value in fields.items() if value is not None and not value.strip()]:
        raise UserError(f"--{empty[0].removesuffix('_id')} is empty")
    if not any(fields[name] for name in _SCOPES):
        raise UserError(
            "say what to silence: --alert, --node, --gpu, --user, --job, --namespace, --workload or --kind; "
            "--node '*' is all"
        )
    body = {name: printable(value) for name, value in (fields | {"author": current_user()}).items() if value}
    client = new_client()
    if dry_run:
        answer = client.get("/api/v1/silences/preview", **{name: body.get(name) for name in _SCOPES})
    else:
        answer = client.post("/api/v1/silences", body)
    silence = client.fields(answer, "alert_count")
    click.echo(answer if as_json else "\n".join(map(printable, _outcome(silence, dry_run))))
    for warning in silence.get("warnings", ()):  # a 0.1.0 daemon gives none
        warn(warning)
    _warn_if_hub_still_sends(client)
    if not dry_run:
        warn_if_unstored(silence)


def _outcome(silence: dict[str, Any], dry_run: bool) -> list[str]:
    covered = counted(silence["alert_count"], "firing alert")
    if not dry_run:
        until = local_time(silence["expires_at"])
        return [f"Silence {silence['id']}: {_scope(silence)} until {until}. It covers {covered}."]
    lines = [f"  {alert['id']}  {alert['node']}  {alert['summary']}" for alert in silence["alerts"]]
    more = silence["alert_count"] - len(lines)
    return [f"{_scope(silence)} would cover {covered}.", *lines, *([f"  and {more} more"] if more else [])]


@command.command("list")
@click.option("--all", "ended_too", is_flag=True, help="Also those that have ended.")
@json_option
@client_options(HUB_FIRST)
def list_silences(ended_too: bool, as_json: bool, new_client: NewClient) -> None:
    """List the silences in force."""
    pages = new_client().get_pages("/api/v1/silences", _ListedSilences, state="all" if ended_too else "active")
    silences = [silence for page in pages for silence in page.silences]
    if as_json:
        click.echo(json.dumps({"silences": silences}))
    elif not silences:
        click.echo("No silences.")
    else:
        header = ["ID", "COVERS", "ALERTS", "ENDS", "BY", "REASON"]
        rows = [[s["id"], _scope(s), str(s["alert_count"]), _end(s), s["author"], s["reason"]] for s in silences]
        click.echo("\n".join(table_lines(header, rows)))


@command.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@client_options(HUB_FIRST)
def end(ids: tuple[str, ...], new_client: NewClient) -> None:
    """End silences now. Their alerts that are still firing are then sent."""
    client = new_client()
    for silence_id in ids:
        answer = client.delete(f"/api/v1/silences/{quote(printable(silence_id), safe='')}", author=current_user())
        silence = client.fields(answer, "id", "stored")
        click.echo(printable(f"Silence {silence['id']} has ended: {_scope(silence)}."))
        warn_if_unstored(silence)


def _scope(silence: dict[str, Any]) -> str:
    """A daemon of release 0.1.0 gives no labels."""
    shown = {name: silence.get(f"{name}_label") or silence.get(name) for name in _MATCHERS}
    return " ".join(f"{name}={text}" for name, text in shown.items() if text)


def _end(silence: dict[str, Any]) -> str:
    if silence["active"]:
        return f"in {format_duration(max(0, silence['expires_at'] - time.time()))}"
    by = f" by {silence['ended_by']}" if silence["ended_by"] else ""
    return f"ended {local_time(silence['ended_at'] or silence['expires_at'])}{by}"


def _warn_if_hub_still_sends(client: Client) -> None:
    with contextlib.suppress(UserError):  # the silence has been added, so a failure here must not fail the command
        if hub := client.fields(client.get("/api/v1/session")).get("hub"):
            warn(f"this silence is on an agent, and its hub goes on sending; to silence that, pass --url {hub}")


def warn_if_unstored(silence: dict[str, Any]) -> None:
    if not silence["stored"]:
        warn("the daemon cannot write to its disk, so a restart would undo this")
