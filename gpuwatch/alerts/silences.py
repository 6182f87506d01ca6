"""Silences, and the alerts that they cover. A silenced alert is still shown; it is only not sent."""

from fnmatch import fnmatchcase

from msgspec import Struct

from gpuwatch.model.finding import Alert
from gpuwatch.model.kinds import traits_of


class Matcher(Struct, frozen=True, kw_only=True):
    """An alert matches if it fits every field that is set."""

    node: str | None = None
    gpu: str | None = None
    user: str | None = None
    job: str | None = None
    kind: str | None = None

    def matches(self, alert: Alert) -> bool:
        return (
            (not self.kind or self.kind == alert.kind)
            and (not self.user or self.user in alert.users)
            and (not self.node or node_matches(alert.node, self.node))
            and (not self.job or (alert.job is not None and self.job in alert.job.names))
            and (not self.gpu or self.gpu in gpu_names(alert))
        )


class Silence(Matcher, frozen=True, kw_only=True):
    id: str
    reason: str
    author: str
    created_at: float
    expires_at: float
    ended_at: float | None = None  # if someone ended it early
    ended_by: str | None = None
    own_alerts_only: bool = False  # made by a user who is not an admin

    def is_active(self, time: float) -> bool:
        # `created_at` is not compared, so that a clock set back lifts no silence.
        return self.ended_at is None and time < self.expires_at

    def covers(self, alert: Alert) -> bool:
        return self.matches(alert) and (not self.own_alerts_only or belongs_to(alert, self.user))

    def spanned(self, alert: Alert) -> bool:
        """Whether it was in force for the whole life of an alert that is only now arriving."""
        return self.created_at <= alert.started_at and alert.time <= (self.ended_at or self.expires_at)


def belongs_to(alert: Alert, user: str | None) -> bool:
    """An alert that is also about someone else, or about the machine, is not one user's to silence."""
    return alert.users == (user,) and not traits_of(alert.kind).about_machine


def node_matches(node: str, pattern: str) -> bool:
    return node == pattern or fnmatchcase(node, pattern)


def gpu_names(alert: Alert) -> list[str]:
    return [*map(str, alert.gpus), *alert.gpu_uuids, *filter(None, [alert.mig_uuid])]
