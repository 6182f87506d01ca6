"""Pending, firing, resolved: turns the conditions of each moment into alerts and their changes."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable

from msgspec import Struct, structs

from gpuwatch.model.attributed import Moment
from gpuwatch.model.bystanders import limited_bystanders, merged_bystanders
from gpuwatch.model.evaluation import Condition, Evaluation
from gpuwatch.model.finding import SEVERITY_RANK, Alert, Finding, Source
from gpuwatch.model.kinds import traits_of
from gpuwatch.model.snapshot import Snapshot

# One user can cause any number of findings, as with a lease or a process each. A node has at most 56 MIG instances, so
# this many of one kind leaves room for one on each. Critical findings have as much room again.
_MAX_ALERTS_PER_OWNER_AND_KIND = 64


class Timers(Struct):
    """The seconds counted for one finding. Only time that was observed counts."""

    gpu_uuids: tuple[str, ...]
    clear_after: float = 60
    held: float | None = None  # while pending
    missed: float | None = None  # while firing, since it stopped holding
    regraded: float | None = None  # while firing, since it has had another severity
    node: str | None = None  # the one most at fault, for a cluster detector's finding


def _count(timer: float | None, seconds: float) -> float:
    """A timer starts at zero on the first sample that shows its cause."""
    return 0 if timer is None else timer + seconds


class Lifecycle:
    """Holds the alerts of one source: the agent on `node`, or the hub if that is None."""

    def __init__(self, node: str | None, firing: Iterable[Alert] = (), timers: dict[str, Timers] | None = None) -> None:
        self._node = node
        self._alerts = {self._key(alert, alert.node): alert for alert in firing}
        # A node's detectors need a minute after a restart to see a cause again. The hub's say when they cannot tell.
        self.timers = {
            key: Timers(alert.gpu_uuids, 0 if node is None else 60, node=alert.node)
            for key, alert in self._alerts.items()
        }
        self.timers |= timers or {}
        self.omitted = 0  # the findings of the latest step that did not fire, because their owners have too many
        self._counts: Counter[tuple[tuple[str, ...], str]] | None = None  # by owner and kind, once a step needs them

    @property
    def firing(self) -> list[Alert]:
        """With the latest text and values, which change more often than an alert does."""
        return list(self._alerts.values())

    def step(
        self,
        evaluation: Evaluation,
        moment: Moment,
        time: float,
        were_observed: Callable[[tuple[str, ...]], bool] = lambda gpu_uuids: True,
    ) -> list[Alert]:
        """Returns the alerts whose state, severity, pids, nodes or symptoms changed, or that hit another job.

        An alert resolves only if its absence is known: its kind was judged, and its GPUs `were_observed`.
        """
        seconds, self.omitted, self._counts = moment.observed, 0, None
        by_severity = sorted(evaluation.conditions, key=lambda condition: SEVERITY_RANK[condition.finding.severity])
        holding = {self._key(condition.finding, self._nodes(condition)[0]): condition for condition in by_severity}
        changes = [self._holds(key, condition, seconds, time) for key, condition in holding.items()]
        for key in sorted(self.timers.keys() - holding.keys()):
            kind, timers = key.partition("|")[0], self.timers[key]
            is_judged = all((kind, each) not in evaluation.unknown for each in (None, timers.node, *timers.gpu_uuids))
            if is_judged and were_observed(timers.gpu_uuids):
                changes.append(self._does_not_hold(key, seconds, time))
        return [alert for alert in changes if alert]

    def forget(self, node: str) -> None:
        """Drops the alerts and timers of a retired node, without resolving them."""
        self._alerts = {key: alert for key, alert in self._alerts.items() if alert.node != node}
        self.timers = {key: timers for key, timers in self.timers.items() if timers.node != node}

    def _key(self, finding: Finding, node: str) -> str:
        return f"{finding.key}|{node}" if self._node is None else finding.key

    def _nodes(self, condition: Condition) -> tuple[str, ...]:
        return condition.nodes if self._node is None else (self._node,)

    def _holds(self, key: str, condition: Condition, seconds: float, time: float) -> Alert | None:
        finding, nodes = condition.finding, self._nodes(condition)
        if (at_risk := limited_bystanders(finding.at_risk)) is not finding.at_risk:
            finding = structs.replace(finding, at_risk=at_risk)
        timers = self.timers.setdefault(key, Timers(finding.gpu_uuids, node=nodes[0]))
        timers.clear_after, timers.missed = float(condition.clear_after), None
        before = self._alerts.get(key)
        if before is None:
            timers.held = _count(timers.held, seconds)
            if timers.held < condition.pending_for or not self._admit(finding):
                return None
            timers.held = None
            self._alerts[key] = open_alert(finding, nodes[0], time, "hub" if self._node is None else "agent", nodes)
            return self._alerts[key]

        fields = structs.asdict(finding) | {"observed_at": time}
        fields["severity"] = _settled_severity(before, condition, timers, seconds)
        # A node stays listed after its part of a job has ended, since the alert did concern it.
        fields["nodes"] = tuple(sorted({*before.nodes, *nodes}))
        changed = (fields["severity"], finding.pids, fields["nodes"]) != (before.severity, before.pids, before.nodes)
        changed |= set(finding.symptoms) != set(before.symptoms)
        if traits_of(finding.kind).hits_jobs:  # a job stays listed after it ends, and a new one is a change to store
            fields["at_risk"] = hit = merged_bystanders(before.at_risk, finding.at_risk)
            changed |= [one.job for one in hit] != [one.job for one in before.at_risk]
        if changed:
            fields |= {"time": time, "revision": before.revision + 1}
        self._alerts[key] = structs.replace(before, **fields)
        return self._alerts[key] if changed else None

    def _admit(self, finding: Finding) -> bool:
        """Counts a new alert against its owner's limit. A fault of the machine has none, nor have the hub's alerts."""
        if self._node is None or traits_of(finding.kind).about_machine:
            return True
        if self._counts is None:
            self._counts = Counter((alert.owner, alert.kind) for alert in self._alerts.values())
        limit = _MAX_ALERTS_PER_OWNER_AND_KIND * (2 if finding.severity == "critical" else 1)
        if self._counts[finding.owner, finding.kind] >= limit:
            self.omitted += 1
            return False
        self._counts[finding.owner, finding.kind] += 1
        return True

    def _does_not_hold(self, key: str, seconds: float, time: float) -> Alert | None:
        timers = self.timers[key]
        timers.missed = _count(timers.missed, seconds)
        if key in self._alerts and timers.missed < timers.clear_after:
            return None
        del self.timers[key]
        alert = self._alerts.pop(key, None)
        return resolve_alert(alert, time) if alert else None


def _settled_severity(alert: Alert, condition: Condition, timers: Timers, seconds: float) -> str:
    """A severity rises as slowly as an alert fires, and falls as slowly as it resolves."""
    wanted = condition.finding.severity
    if wanted != alert.severity:
        timers.regraded = _count(timers.regraded, seconds)
        rising = SEVERITY_RANK[wanted] > SEVERITY_RANK[alert.severity]
        if timers.regraded < (condition.pending_for if rising else condition.clear_after):
            return alert.severity
    timers.regraded = None
    return wanted


def gpus_observed(gpu_uuids: tuple[str, ...], evaluation: Evaluation, snapshot: Snapshot) -> bool:
    """Whether the absence of a finding about these GPUs means that it does not hold, and not that nobody could tell."""
    gpus = [gpu for gpu in snapshot.gpus if gpu.uuid in gpu_uuids]
    if any(gpu.fault or (gpu.allocations is None and gpu.memory_total is None) for gpu in gpus):
        return False
    missing = set(gpu_uuids) - {gpu.uuid for gpu in gpus}
    if missing and (snapshot.driver_problem or snapshot.denied_gpus or not snapshot.gpus):
        return False
    # A missing card that no hardware_fault is waiting for has been replaced or taken out.
    awaited = (condition.finding for condition in evaluation.conditions if condition.finding.kind == "hardware_fault")
    return not any(missing.intersection(finding.gpu_uuids) for finding in awaited)


def open_alert(finding: Finding, node: str, time: float, source: Source = "agent", nodes: Iterable[str] = ()) -> Alert:
    """The id follows from the finding and its start, so a recording gives the same ids at every replay."""
    # The hub can raise an alert about the same GPU and job as the node's agent, and in a replay at the same time.
    identity = f"{'hub|' if source == 'hub' else ''}{node}|{finding.key}|{time}".encode(errors="replace")
    return Alert(
        **structs.asdict(finding),
        id=hashlib.sha256(identity).hexdigest()[:16],
        state="firing",
        started_at=time,
        time=time,
        node=node,
        revision=1,
        observed_at=time,
        source=source,
        nodes=tuple(sorted(nodes)),
    )


def resolve_alert(alert: Alert, time: float) -> Alert:
    return structs.replace(alert, state="resolved", time=time, revision=alert.revision + 1)
