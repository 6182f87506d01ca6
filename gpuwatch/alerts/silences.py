"""Silences, and the alerts that they cover. A silenced alert is still shown; it is only not sent."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from msgspec import Struct, structs

from gpuwatch.model.finding import Alert
from gpuwatch.model.kinds import traits_of
from gpuwatch.model.maintenance import Maintenance
from gpuwatch.patterns import Pattern, compile_pattern, escape, split_terms

NamesOf = Callable[[Alert], Sequence[str]]
# One of the names that the function finds in an alert must match the pattern.
FieldPattern = tuple[NamesOf, Pattern]

# These give a job an id that people use. Any other job's id comes from a pid or a container, and changes at a restart.
_SCHEDULERS = ("slurm", "kubernetes")
# Docker and Podman make up a name such as `focused_turing` for each container that is started without one.
_GENERATED_CONTAINER_NAME = re.compile(r"[a-z]+_[a-z]+[0-9]?")


def gpu_names(alert: Alert) -> list[str]:
    return [*map(str, alert.gpus), *alert.gpu_uuids, *filter(None, [alert.mig_uuid])]


_NAMES_OF: dict[str, NamesOf] = {
    "kind": lambda alert: (alert.kind,),
    # Only the node most at fault counts, so that silencing one of a job's other nodes does not hide the alert.
    "node": lambda alert: (alert.node,),
    "user": lambda alert: alert.users,
    "job": lambda alert: alert.job.names if alert.job else (),
    "gpu": gpu_names,
}


class Matcher(Struct, frozen=True, kw_only=True, dict=True):
    """An alert matches if it fits every field that is set. Each field is a pattern, as `gpuwatch.patterns` reads it."""

    node: str | None = None
    gpu: str | None = None
    user: str | None = None
    job: str | None = None
    kind: str | None = None

    @cached_property
    def conditions(self) -> dict[str, FieldPattern]:
        given = {field: text for field in _NAMES_OF if (text := getattr(self, field))}
        return {field: self._condition(field, text) for field, text in given.items()}

    @cached_property
    def terms(self) -> dict[str, set[str]]:
        """Each field's terms. Neither letter case nor the order and spacing of a list changes what it matches."""
        return {field: set(split_terms((getattr(self, field) or "").lower(), field == "node")) for field in _NAMES_OF}

    def _condition(self, field: str, text: str) -> FieldPattern:
        return _NAMES_OF[field], compile_pattern(gpu_pattern(text) if field == "gpu" else text, field == "node")

    def matches(self, alert: Alert) -> bool:
        for names_of, pattern in self.conditions.values():
            for name in names_of(alert):
                if pattern.matches(name.lower()):
                    break
            else:
                return False
        return True


class Silence(Matcher, frozen=True, kw_only=True):
    id: str
    reason: str
    author: str
    created_at: float
    expires_at: float
    ended_at: float | None = None  # if someone ended it early
    ended_by: str | None = None
    own_alerts_only: bool = False  # made by a user who is not an admin
    # False in the silences that release 0.1.0 stored, where `gpu[10-20]` was a set of characters and covered gpu1.
    host_lists: bool = False
    maintenance: bool = False  # its nodes are also marked, and their GPUs are not offered
    starts_at: float | None = None  # of maintenance that was planned ahead
    from_hub: bool = False  # it is an agent's copy of its hub's maintenance

    def is_active(self, time: float) -> bool:
        # `created_at` is not compared, so that a clock set back lifts no silence.
        return not self.is_over(time) and (self.starts_at is None or time >= self.starts_at)

    def is_over(self, time: float) -> bool:
        return self.ended_at is not None or time >= self.expires_at

    def is_planned(self, time: float) -> bool:
        return not self.is_over(time) and not self.is_active(time)

    def as_maintenance(self, time: float) -> Maintenance:
        return Maintenance(
            id=self.id,
            nodes=self.node or "*",
            reason=self.reason,
            author=self.author,
            starts_at=self.starts_at or self.created_at,
            ends_at=self.ended_at or self.expires_at,
            state="ended" if self.is_over(time) else "active" if self.is_active(time) else "planned",
        )

    def covers(self, alert: Alert) -> bool:
        return self.matches(alert) and (not self.own_alerts_only or belongs_to(alert, self.user))

    def spanned(self, alert: Alert) -> bool:
        """Whether it was in force for the whole life of an alert that is only now arriving."""
        start, end = self.starts_at or self.created_at, self.ended_at or self.expires_at
        return start <= alert.started_at and alert.time <= end

    def _condition(self, field: str, text: str) -> FieldPattern:
        names_of, pattern = super()._condition(field, text)
        if field == "node" and pattern.regex and "[" in text and not self.host_lists:
            either = f"{pattern.regex.pattern}|{fnmatch.translate(text.lower())}"
            pattern = pattern._replace(regex=re.compile(either), prefix="")
        return names_of, pattern


def copies_to_update(own: Iterable[Silence], windows: Iterable[Maintenance], now: float) -> list[Silence]:
    """The silences that an agent must store so that its copies match `windows`, which are all that its hub has for it.

    A window that the hub calls active is in force at once, even if the agent's clock is behind.
    """
    copies = {silence.id: silence for silence in own if silence.from_hub}
    changed = []
    for window in windows:
        copy = Silence(
            id=window.id,
            node=window.nodes,
            reason=window.reason,
            author=window.author,
            created_at=window.starts_at,
            starts_at=window.starts_at if window.state == "planned" else None,
            expires_at=window.ends_at,
            host_lists=True,
            maintenance=True,
            from_hub=True,
        )
        if copies.pop(window.id, None) != copy:
            changed.append(copy)
    ended = (
        structs.replace(copy, ended_at=now, ended_by="the hub") for copy in copies.values() if not copy.is_over(now)
    )
    return [*changed, *ended]


def belongs_to(alert: Alert, user: str | None) -> bool:
    """An alert that is also about someone else, or about the machine, is not one user's to silence."""
    return alert.users == (user,) and not traits_of(alert.kind).about_machine


def gpu_pattern(text: str) -> str:
    """Rewrites GPUs as people type them (`GPU 0`, `gpus 0 and 1`, `4-7`) as a pattern: `0`, `0,1`, `[4-7]`."""
    text = re.sub(r"(?i)(?<![\w-])gpus?[\s:#-]*(?=\[|[0-9]{1,3}(-[0-9]{1,3})?(?![\w*?-]))|\band\b", " ", text)
    terms = split_terms(re.sub(r"\s+-\s+", "-", text), spaces_separate=True)
    return ",".join(f"[{term}]" if re.fullmatch(r"[0-9]+-[0-9]+", term) else term for term in terms)


def matcher_for(alert: Alert) -> Matcher:
    """Matches the alert's problem, also after it has cleared and fired again, or its program has been restarted."""
    job, user, job_name = alert.job, None, None
    if job and job.kind not in _SCHEDULERS and job.name and job.name in job.names:
        user = next(iter(alert.users), None)
        job_name = job.program if job.program and _GENERATED_CONTAINER_NAME.fullmatch(job.name) else job.name
    elif job:
        job_name = job.workload_id or job.id  # a controller gives the pod that it restarts a new name
    return Matcher(
        node=escape(alert.node, spaces_separate=True),
        gpu=alert.mig_uuid or next(iter(alert.gpu_uuids), None),
        user=user and escape(user),
        job=job_name and escape(job_name),
        kind=alert.kind,
    )
