"""The flags that the agent and the hub share, and how they become settings."""

import logging
import signal
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from gpuwatch.config.settings import Settings

log = logging.getLogger(__name__)

_SETTING_OF_FLAG = {
    "data_dir": "server.data_dir",
    "external_url": "server.external_url",
    "slack_webhook": "slack.webhook",
    "node": "agent.node",
    "interval": "agent.interval",
    "hub": "agent.hub",
    "prometheus": "history.prometheus",
}


def _warn_of_visible_secret(_context: click.Context, _option: click.Parameter, url: str | None) -> str | None:
    if url:
        log.warning("every user can read --slack-webhook with ps; GPUWATCH_SLACK_WEBHOOK_FILE keeps it secret")
    return url


slack_option = click.option(
    "--slack-webhook",
    metavar="URL",
    callback=_warn_of_visible_secret,
    help="Slack's incoming webhook. Better: GPUWATCH_SLACK_WEBHOOK, or its _FILE.",
)
external_url_option = click.option(
    "--external-url", metavar="URL", help="The dashboard's URL as people reach it. [GPUWATCH_EXTERNAL_URL]"
)


def listen_option(default: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option("--listen", metavar="ADDRESS", help=f"Where to serve. Unset: {default}. [GPUWATCH_LISTEN]")


def settings_reader(role: str, config: Path | None, flags: Mapping[str, str | None]) -> Callable[[], "Settings"]:
    """The function that it returns is called at start and at each reload. Flags override the file each time."""
    # Until the daemon installs its handler, SIGHUP would end it, and systemd would take that for a clean exit.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    # This loads msgspec, and so must come after the command has deferred what msgspec need not import.
    from gpuwatch.config.load import (
        load_settings,
        warn_of_agent_settings,
        warn_of_hub_settings,
        warn_of_misspelt_variables,
    )

    warn_of_misspelt_variables()
    names = _SETTING_OF_FLAG | {"listen": f"{role}.listen"}

    def read_settings() -> "Settings":
        settings = load_settings(config, {names[flag]: value for flag, value in flags.items()})
        if role == "hub":
            warn_of_agent_settings(settings)
        else:
            warn_of_hub_settings(settings)
        return settings

    return read_settings
