"""Pending, firing, resolved: turns the conditions of each moment into alerts and their changes."""

import hashlib
from collections.abc import Iterable

from msgspec import Struct, structs

from gpuwatch.model.finding import SEVERITY_RANK, Alert, Finding
from gpuwatch.model.scene import Moment
from gpuwatch.model.snapshot import Snapshot
from gpuwatch.model.verdict import Condition, Verdict


class Timers(Struct):
    """The seconds counted for one finding. Only time that was observed counts."""

    gpu_uuids: tuple[str, ...]
    clear_after: float = 60
    held: float | None = None  # while pending
    missed: float | None = None  # while firing, since it stopped holding
    regraded: float | None = None  # while firing, since it has had another severity


def _count(timer: float | None, seconds: float) -> float:
    """A timer starts at zero on the first sample that shows its cause."""
    return 0 if timer is None else timer + seconds


class Lifecycle:
    def __init__(self, node: str, firing: Iterable[Alert] = (), timers: dict[str, Timers] | None = None) -> None:
        self._node = node
        self._alerts = {alert.key: alert for alert in firing}
        self.timers = {key: Timers(alert.gpu_uuids) for key, alert in self._alerts.items()} | (timers or {})

    @property
    def firing(self) -> list[Alert]:
        """With the latest text and figures, which change more often than an alert does."""
        return list(self._alerts.values())

    def step(self, verdict: Verdict, moment: Moment, snapshot: Snapshot) -> list[Alert]:
        """The alerts whose state, severity or pids changed."""
        seconds = moment.observed
        by_severity = sorted(verdict.conditions, key=lambda condition: SEVERITY_RANK[condition.finding.severity])
        holding = {condition.finding.key: condition for condition in by_severity}
        changes = [self._holds(key, condition, seconds, snapshot.time) for key, condition in holding.items()]
        for key in sorted(self.timers.keys() - holding.keys()):
            if _is_known(key.partition("|")[0], self.timers[key].gpu_uuids, verdict, snapshot):
                changes.append(self._does_not_hold(key, seconds, snapshot.time))
        return [alert for alert in changes if alert]

    def _holds(self, key: str, condition: Condition, seconds: float, time: float) -> Alert | None:
        finding = condition.finding
        timers = self.timers.setdefault(key, Timers(finding.gpu_uuids))
        timers.clear_after, timers.missed = float(condition.clear_after), None
        before = self._alerts.get(key)
        if before is None:
            timers.held = _count(timers.held, seconds)
            if timers.held < condition.pending_for:
                return None
            timers.held = None
            self._alerts[key] = open_alert(finding, self._node, time)
            return self._alerts[key]

        fields = structs.asdict(finding) | {"observed_at": time}
        fields["severity"] = _settled_severity(before, condition, timers, seconds)
        changed = (fields["severity"], finding.pids) != (before.severity, before.pids)
        if changed:
            fields |= {"time": time, "revision": before.revision + 1}
        self._alerts[key] = structs.replace(before, **fields)
        return self._alerts[key] if changed else None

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


def _is_known(kind: str, gpu_uuids: tuple[str, ...], verdict: Verdict, snapshot: Snapshot) -> bool:
    """Whether a finding's absence means that it does not hold, as opposed to that nobody could tell."""
    if any((kind, uuid) in verdict.unknown for uuid in (None, *gpu_uuids)):
        return False
    gpus = [gpu for gpu in snapshot.gpus if gpu.uuid in gpu_uuids]
    if any(gpu.fault or (gpu.allocations is None and gpu.memory_total is None) for gpu in gpus):
        return False
    missing = set(gpu_uuids) - {gpu.uuid for gpu in gpus}
    if missing and (snapshot.driver_problem or snapshot.denied_gpus or not snapshot.gpus):
        return False
    # A missing card that no hardware_fault is waiting for has been replaced or taken out.
    awaited = (condition.finding for condition in verdict.conditions if condition.finding.kind == "hardware_fault")
    return not any(missing.intersection(finding.gpu_uuids) for finding in awaited)


def open_alert(finding: Finding, node: str, time: float) -> Alert:
    """The id follows from the finding and its start, so a recording gives the same ids at every replay."""
    identity = f"{node}|{finding.key}|{time}".encode(errors="replace")
    return Alert(
        **structs.asdict(finding),
        id=hashlib.sha256(identity).hexdigest()[:16],
        state="firing",
        started_at=time,
        time=time,
        node=node,
        revision=1,
        observed_at=time,
    )


def resolve_alert(alert: Alert, time: float) -> Alert:
    return structs.replace(alert, state="resolved", time=time, revision=alert.revision + 1)
