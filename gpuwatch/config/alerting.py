"""Settings for what is sent, when and where."""

import difflib
import re
from collections.abc import Collection, Iterable
from typing import Annotated, Literal

from gpuwatch.config.daemon import check_url
from gpuwatch.config.values import Duration, Secret, Section, about
from gpuwatch.model.kinds import LIVE_KINDS

# Where an alert goes when no route matches it, as far as they are set up.
DEFAULT_RECEIVERS = ("slack", "alertmanager", "webhook", "email")


def check_names(key: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            completions = [each for each in known if each.startswith(name)]
            nearest = difflib.get_close_matches(name, completions or known, n=1, cutoff=0)[0]
            raise ValueError(f"{key}: there is no {name!r}; did you mean {nearest}?")


def _check_secret_urls(key: str, secret: Secret | None, *, several: bool = False) -> None:
    if secret:
        for url in secret.reveal().split() if several else [secret.reveal()]:
            check_url(key, url)


class SlackChannel(Section, frozen=True, kw_only=True):
    """A further Slack webhook, which gets only what a route sends to it."""

    name: Annotated[str, about("What routes call it.")] = ""
    webhook: Annotated[Secret | None, about("Its incoming webhook's URL.")] = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]{1,64}", self.name) or self.name.startswith("alertmanager"):
            raise ValueError("name must be letters, digits, dots and dashes, and not start with alertmanager")
        if not self.webhook:
            raise ValueError("webhook or webhook_file is needed")
        _check_secret_urls("webhook", self.webhook)


class AlertRoute(Section, frozen=True, kw_only=True):
    """An alert matches if it fits every list that is given."""

    severities: Annotated[tuple[Literal["warning", "critical"], ...], about("Any of these severities.")] = ()
    kinds: Annotated[tuple[str, ...], about("Any of these kinds of finding.")] = ()
    users: Annotated[tuple[str, ...], about("Any of these owners.")] = ()
    accounts: Annotated[tuple[str, ...], about("Any of these Slurm accounts or Kubernetes namespaces.")] = ()
    namespaces: Annotated[tuple[str, ...], about("Any of these Kubernetes namespaces; * is a wildcard.")] = ()
    workloads: Annotated[
        tuple[str, ...], about("Any of these workloads, as NAME or NAMESPACE/NAME; * is a wildcard.")
    ] = ()
    labels: Annotated[
        dict[str, str], about('All of these pod labels, which kubernetes.labels must list: { team = "vision" }.')
    ] = {}  # noqa: RUF012 (msgspec copies it)
    nodes: Annotated[tuple[str, ...], about("Any of these nodes: names, wildcards or Slurm host lists.")] = ()
    to: Annotated[tuple[str, ...], about("The receivers and channels that get it. An empty list sends it nowhere.")] = (
        DEFAULT_RECEIVERS
    )
    digest: Annotated[bool | None, about("Whether it waits for Slack's daily digest. This overrides digest_kinds.")] = (
        None
    )

    def __post_init__(self) -> None:
        check_names("kinds", self.kinds, LIVE_KINDS)


class NotifySettings(Section, frozen=True, kw_only=True):
    """When and how alerts are sent."""

    preview: Annotated[bool, about("Send nothing, and keep what would be sent for `gpuwatch notify log`.")] = False
    group_wait: Annotated[Duration, about("How long a message waits for related alerts to join it.")] = Duration(10)
    group_interval: Annotated[
        Duration, about("How long latecomers to a reported problem are gathered; at most 1m if critical.")
    ] = Duration(300)
    repeat_interval: Annotated[Duration, about("The time between reminders. 0 turns them off.")] = Duration(4 * 3600)
    digest_kinds: Annotated[tuple[str, ...], about("Warnings that Slack gets once a day instead of at once.")] = (
        "idle_holder",
        "idle_allocation",
        "low_utilization",
    )
    digest_at: Annotated[str, about("The local time of the daily digest.")] = "09:00"
    timeout: Annotated[
        Duration, about("How long connecting to a receiver may take. Its answer may take six times as long.")
    ] = Duration(10)
    ca_file: Annotated[str | None, about("A PEM file with the site's CA, trusted beside the system's.")] = None
    channels: Annotated[tuple[SlackChannel, ...], about("Further Slack webhooks, for routes.")] = ()
    routes: Annotated[tuple[AlertRoute, ...], about("The first that matches an alert says where it goes.")] = ()

    def __post_init__(self) -> None:
        check_names("digest_kinds", self.digest_kinds, LIVE_KINDS)
        if not re.fullmatch(r"([01]?[0-9]|2[0-3]):[0-5][0-9]", self.digest_at):
            raise ValueError('digest_at must be a time of day, such as "09:00" or "17:30"')
        if not 0.1 <= self.timeout <= 300:
            raise ValueError("timeout must be from 0.1s to 5m")
        channels = [channel.name for channel in self.channels]
        names = [*DEFAULT_RECEIVERS, *channels]
        # Release 0.1.0 let a channel be called email, which therefore stays valid while e-mail is not set up.
        if len(set(channels) - {"slack", "webhook"}) < len(channels):
            raise ValueError("channels must each have a name of their own, other than slack and webhook")
        check_names("routes", [name for route in self.routes for name in route.to], names)


class SlackSettings(Section, frozen=True, kw_only=True):
    """Slack's incoming webhook."""

    webhook: Annotated[Secret | None, about("The incoming webhook's URL.")] = None
    members: Annotated[
        dict[str, str], about('Slack member ids by user, so that owners are mentioned: { user1 = "U012AB3CD" }.')
    ] = {}  # noqa: RUF012 (msgspec copies it)

    def __post_init__(self) -> None:
        _check_secret_urls("webhook", self.webhook)
        for user, member in self.members.items():
            if not re.fullmatch(r"[UW][A-Z0-9]{2,20}", member):
                raise ValueError(f"members: {user} needs a member id such as U012AB3CD (profile, Copy member ID)")


class AlertmanagerSettings(Section, frozen=True, kw_only=True):
    """Prometheus Alertmanager."""

    url: Annotated[
        Secret | None, about("Its URL, with user:password@ if need be. For replicas, all of them, with spaces between.")
    ] = None
    token: Annotated[Secret | None, about("Sent as a bearer token.")] = None

    def __post_init__(self) -> None:
        _check_secret_urls("url", self.url, several=True)


class WebhookSettings(Section, frozen=True, kw_only=True):
    """A generic JSON webhook."""

    url: Annotated[Secret | None, about("Where to POST, with user:password@ if need be.")] = None
    token: Annotated[Secret | None, about("Sent as a bearer token.")] = None

    def __post_init__(self) -> None:
        _check_secret_urls("url", self.url)
