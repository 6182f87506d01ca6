"""Settings that turn kinds of finding off, or change their thresholds, for some jobs."""

from functools import lru_cache
from typing import Annotated, Any

from msgspec import to_builtins

from gpuwatch.config.alerting import check_names
from gpuwatch.config.efficiency import EfficiencySettings
from gpuwatch.config.forecast import HealthSettings, MemorySettings
from gpuwatch.config.placement import PlacementSettings
from gpuwatch.config.straggler import StragglerSettings
from gpuwatch.config.values import Duration, Section, Size, about
from gpuwatch.model.finding import Finding
from gpuwatch.model.job import Job
from gpuwatch.model.kinds import LIVE_KINDS
from gpuwatch.patterns import check_size, compile_pattern

Thresholds = dict[str, dict[str, Any]]  # by section, then by that section's key

_SECTIONS: dict[str, type[Section]] = {
    "placement": PlacementSettings,
    "memory": MemorySettings,
    "health": HealthSettings,
    "efficiency": EfficiencySettings,
    "straggler": StragglerSettings,
}
_SELECTORS = ("accounts", "namespaces", "partitions")


class Override(Section, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A job matches if it fits every list that is given."""

    accounts: Annotated[tuple[str, ...], about("Any of these Slurm accounts; * is a wildcard.")] = ()
    namespaces: Annotated[tuple[str, ...], about("Any of these Kubernetes namespaces; * is a wildcard.")] = ()
    partitions: Annotated[tuple[str, ...], about("Any of these Slurm partitions; * is a wildcard.")] = ()
    off: Annotated[tuple[str, ...], about("The kinds of finding that are not raised for these jobs.")] = ()
    misplaced_after: Annotated[Duration | None, about("Replaces `placement.misplaced_after`.")] = None
    idle_after: Annotated[Duration | None, about("Replaces `placement.idle_after`.")] = None
    idle_min_memory: Annotated[Size | None, about("Replaces `placement.idle_min_memory`.")] = None
    idle_allocation_after: Annotated[Duration | None, about("Replaces `placement.idle_allocation_after`.")] = None
    critical_within: Annotated[Duration | None, about("Replaces `memory.critical_within`.")] = None
    oom_within: Annotated[Duration | None, about("Replaces `memory.oom_within`.")] = None
    leak_within: Annotated[Duration | None, about("Replaces `memory.leak_within`.")] = None
    stall_after: Annotated[Duration | None, about("Replaces `health.stall_after`.")] = None
    low_utilization_percent: Annotated[float | None, about("Replaces `efficiency.low_utilization_percent`.")] = None
    low_utilization_after: Annotated[Duration | None, about("Replaces `efficiency.low_utilization_after`.")] = None
    straggler_after: Annotated[Duration | None, about("Replaces `straggler.after`.")] = None
    straggler_clock_percent: Annotated[float | None, about("Replaces `straggler.clock_percent`.")] = None
    straggler_utilization_percent: Annotated[float | None, about("Replaces `straggler.utilization_percent`.")] = None

    def __post_init__(self) -> None:
        check_names("off", self.off, LIVE_KINDS)
        for kind in self.off:
            if LIVE_KINDS[kind].about_machine:
                raise ValueError(f"off: {kind} is about a machine, not a job; use a silence or a route for it")
        if any(not name.strip() for key in _SELECTORS for name in getattr(self, key)):
            raise ValueError("accounts, namespaces and partitions must not hold an empty name")
        for key in _SELECTORS:
            check_size(",".join(getattr(self, key)))
        thresholds = self.thresholds()
        if not self.off and not thresholds:
            raise ValueError("a rule must turn a kind off or set a threshold")
        for section, values in thresholds.items():
            try:
                _SECTIONS[section](**values)
            except ValueError as error:
                raise ValueError(f"straggler_{error}" if section == "straggler" else str(error)) from None

    def thresholds(self) -> Thresholds:
        found: Thresholds = {}
        for name in self.__struct_fields__:
            key, value = name.removeprefix("straggler_"), getattr(self, name)
            for section, section_type in _SECTIONS.items():
                if value is not None and key in section_type.__struct_fields__:
                    found.setdefault(section, {})[key] = value
        return found


class OverrideSettings(Section, frozen=True, kw_only=True):
    """Exceptions by account, namespace or partition. A hub passes them on to its agents."""

    rules: Annotated[
        tuple[Override, ...], about("Every rule that matches a job applies. For a threshold, the first one wins.")
    ] = ()

    def as_tables(self) -> tuple[dict[str, Any], ...]:
        """The rules as the hub sends them."""
        return _as_tables(self.rules)

    def turn_off(self, finding: Finding) -> bool:
        return self.is_off(finding.kind, finding.job)

    def is_off(self, kind: str, job: Job | None) -> bool:
        return bool(self.rules) and kind in _combined(self.rules, _names_of(job))[0]

    def thresholds_for(self, job: Job | None) -> Thresholds:
        return _combined(self.rules, _names_of(job))[1] if self.rules else {}


@lru_cache(maxsize=1)
def _as_tables(rules: tuple[Override, ...]) -> tuple[dict[str, Any], ...]:
    return tuple(to_builtins(rules, enc_hook=lambda value: int(value) if isinstance(value, Size) else float(value)))


def _names_of(job: Job | None) -> tuple[str | None, ...]:
    """In the order of `_SELECTORS`."""
    return (job.account, job.namespace, job.partition) if job else (None, None, None)


@lru_cache(maxsize=4096)
def _combined(rules: tuple[Override, ...], names: tuple[str | None, ...]) -> tuple[set[str], Thresholds]:
    off: set[str] = set()
    thresholds: Thresholds = {}
    for rule in reversed(rules):
        if all(_fits(getattr(rule, key), name) for key, name in zip(_SELECTORS, names, strict=True)):
            off.update(rule.off)
            for section, values in rule.thresholds().items():
                thresholds.setdefault(section, {}).update(values)
    return off, thresholds


def _fits(patterns: tuple[str, ...], name: str | None) -> bool:
    return not patterns or bool(name and any(compile_pattern(one).matches(name.lower()) for one in patterns))
