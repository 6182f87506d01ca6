"""Finds alerts, and ranks them by the harm that they do."""

import math
import re
from collections.abc import Container
from functools import cached_property
from operator import attrgetter

from msgspec import structs

from gpuwatch.alerts.silences import FieldPattern, Matcher, gpu_names
from gpuwatch.model.finding import SEVERITY_RANK, Alert, Severity
from gpuwatch.model.kinds import title_of, traits_of

_GPU_TERM = re.compile(r"(?<!\S)gpu +([0-9]{1,4})(?!\S)")


def harm(alert: Alert) -> tuple[float, ...]:
    """Sorts the worst first. Values that change with each sample are left out, so the order is stable."""
    return (
        -SEVERITY_RANK[alert.severity],
        not alert.at_risk and alert.kind != "oom_risk",
        -traits_of(alert.kind).priority,
        -len(alert.gpus),
        -alert.started_at,
        min(alert.gpus, default=0),
    )


def searchable_text(alert: Alert) -> str:
    names = [alert.id, *alert.nodes, alert.kind, title_of(alert.kind), *alert.users, *map(str, alert.pids)]
    job = alert.job.search_words if alert.job else []
    return " ".join([*names, *job, *gpu_names(alert), alert.summary]).lower()


class Search(Matcher, frozen=True, kw_only=True):
    """Unlike a silence, a search by node finds an alert from any of the nodes that it concerns."""

    severity: Severity | None = None
    since: float = -math.inf  # the alert was firing at some time between `since` and `until`
    until: float = math.inf
    text: str = ""
    or_at_risk: bool = False  # `job` also finds the alerts that put that job at risk
    concerns: str | None = None  # a user whom it is about, or whom it puts at risk

    @cached_property
    def _terms(self) -> tuple[set[int], set[str], list[str]]:
        """In `text`, "GPU 7" means that GPU and "critical" that severity. The other words are searched for."""
        text = self.text.lower()
        words = _GPU_TERM.sub("", text).split()
        severities = SEVERITY_RANK.keys() & words
        return set(map(int, _GPU_TERM.findall(text))), severities, [word for word in words if word not in severities]

    @property
    def words(self) -> list[str]:
        return self._terms[2]

    @property
    def required_words(self) -> list[str]:
        """What `searchable_text` must contain, so that the database can skip most alerts without decoding them."""
        return [*self._exact_names(self.conditions), *self.words]

    @property
    def required_nodes_and_users(self) -> list[str]:
        """What must be among an alert's nodes, its users and the users whom it puts at risk, in lower case."""
        return [*self._exact_names(("node", "user")), *([self.concerns.lower()] if self.concerns else [])]

    def _exact_names(self, fields: Container[str]) -> list[str]:
        patterns = [pattern for field, (_, pattern) in self.conditions.items() if field in fields]
        return [name for p in patterns if len(p.names) == 1 and not p.regex for name in p.names]

    def _condition(self, field: str, text: str) -> FieldPattern:
        names_of, pattern = super()._condition(field, text)
        return attrgetter("nodes") if field == "node" else names_of, pattern

    def finds(self, alert: Alert) -> bool:
        at_risk = self.or_at_risk and any(other.job and other.job.id == self.job for other in alert.at_risk)
        matcher = structs.replace(self, job=None) if at_risk else self
        if not matcher.matches(alert) or self.severity not in (None, alert.severity):
            return False
        if self.concerns and self.concerns not in (*alert.users, *(other.user for other in alert.at_risk)):
            return False
        if alert.started_at > self.until or (alert.state == "resolved" and alert.time < self.since):
            return False
        gpus, severities, words = self._terms
        if not gpus.issubset(alert.gpus) or (severities and alert.severity not in severities):
            return False
        haystack = searchable_text(alert) if words else ""
        return all(word in haystack for word in words)
