"""gpuwatch check"""

import logging
from pathlib import Path

import click
import msgspec

from gpuwatch.cli.client import Client, Refused, Unreachable, connect
from gpuwatch.cli.options import config_option, data_dir_option, json_option, url_option
from gpuwatch.config.load import load_settings
from gpuwatch.errors import UserError
from gpuwatch.model.check import SHOULD_DRAIN, NodeCheck, cannot_tell, check_of

log = logging.getLogger(__name__)

# NHC gives all its checks 30 s together, and a one-shot check may still have to follow.
_TIMEOUT_SECONDS = 5


@click.command("check")
@url_option
@data_dir_option
@json_option
@click.option("--node", metavar="NAME", help="The node to ask a hub about. Unset: this one.")
@click.option("--ignore-maintenance", is_flag=True, help="Answer from the node's health alone.")
@config_option
def command(
    url: str | None,
    data_dir: str | None,
    as_json: bool,
    node: str | None,
    ignore_maintenance: bool,
    config: Path | None,
) -> None:
    """Say in one line whether this node may take jobs. With no agent running, it samples by itself.

    The exit status is 0 if it may, 1 if it should be drained, and 2 if that cannot be told.
    """
    try:
        result = _check(url, data_dir, node, ignore_maintenance, config)
    except UserError as error:
        result = cannot_tell(str(error), node)
    except Exception as error:  # Python would exit with 1, and so drain the node
        log.exception("the check failed")
        result = cannot_tell(f"the check failed: {error!r}", node)
    click.echo(msgspec.json.encode(result) if as_json else result.line)
    raise SystemExit(result.exit_code)


def _check(
    url: str | None, data_dir: str | None, node: str | None, ignore_maintenance: bool, config: Path | None
) -> NodeCheck:
    is_about_here = not url and not data_dir and node is None
    client = connect(url, data_dir, config, roles=["agent"] if is_about_here else ["hub", "agent"])
    client.timeout = _TIMEOUT_SECONDS
    try:
        result = _ask(client, node, ignore_maintenance, config)
    except (Unreachable, Refused) as error:
        if not is_about_here:
            raise
        result = _check_locally(config)
        # An agent that refuses the token may know of a fault or of maintenance, which one sample cannot rule out.
        if isinstance(error, Refused) and error.status in (401, 403) and result.exit_code != SHOULD_DRAIN:
            raise
        return result
    return _check_locally(config) if is_about_here and result.mode != "live" else result


def _ask(client: Client, node: str | None, ignore_maintenance: bool, config: Path | None) -> NodeCheck:
    try:
        return client.get_as("/api/v1/check", NodeCheck, node=node, ignore_maintenance=ignore_maintenance)
    except Refused as error:
        if error.status != 400 or node is not None:
            raise
    # It is a hub, which needs a name.
    return _ask(client, load_settings(config, need_secrets=False).agent.node_name, ignore_maintenance, config)


def _check_locally(config: Path | None) -> NodeCheck:
    from gpuwatch.doctor.health import check_health  # the detectors take longer to import than an agent does to answer
    from gpuwatch.model.summary import summarize

    health = check_health(load_settings(config, need_secrets=False))
    result = check_of(summarize(health.report, health.findings), "local")
    if result.exit_code:
        return result
    unread = ", and the kernel log's Xids could not be read" if health.snapshot.hidden_by.kernel_log else ""
    return msgspec.structs.replace(result, line=f"{result.line} No agent answered{unread}.")
