"""Which silences cover which alerts, kept so that thousands of each stay cheap to match."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable

from gpuwatch.alerts.silences import NamesOf, Silence, belongs_to
from gpuwatch.model.finding import Alert
from gpuwatch.patterns import Pattern


class SilenceCoverage:
    """Knows every active silence that covers a firing alert.

    With this, a silence that starts or ends costs one pass over the alerts, however many other silences there are.
    """

    def __init__(self) -> None:
        self.active: dict[str, Silence] = {}  # by id
        self._covering: dict[str, list[str]] = {}  # silences' ids, by the alert's id

    def silence_of(self, alert: Alert) -> str | None:
        """The id of the first silence that covers this firing alert."""
        covering = self._covering.get(alert.id)
        return covering[0] if covering else None

    def match(self, alert: Alert) -> None:
        """For a firing alert that is new or has changed."""
        self._covering[alert.id] = [silence.id for silence in self.active.values() if silence.covers(alert)]

    def forget(self, alert: Alert) -> None:
        self._covering.pop(alert.id, None)

    def set_active(self, active: dict[str, Silence], firing: Iterable[Alert]) -> bool:
        """Returns whether any silence has started, ended or been replaced since the last call."""
        before, self.active = self.active, active
        ended = {key for key, silence in before.items() if active.get(key) is not silence}
        started = [silence for key, silence in active.items() if before.get(key) is not silence]
        if not ended and not started:
            return False
        for alert_id, covering in self._covering.items():
            if not ended.isdisjoint(covering):
                self._covering[alert_id] = [key for key in covering if key not in ended]
        index = AlertIndex(firing)
        for silence in started:
            for alert in index.covered_by(silence):
                self._covering.setdefault(alert.id, []).append(silence.id)
        return True


class AlertIndex:
    """Finds the alerts that each of many silences covers, without trying every silence on every alert."""

    def __init__(self, alerts: Iterable[Alert]) -> None:
        self._alerts = list(alerts)
        self._positions: dict[NamesOf, dict[str, set[int]]] = {}  # built for a field when a silence first uses it
        self._sorted_names: dict[NamesOf, list[str]] = {}

    def covered_by(self, silence: Silence) -> list[Alert]:
        fitting = sorted((self._fitting(*condition) for condition in silence.conditions.values()), key=len)
        alerts = [self._alerts[i] for i in sorted(set.intersection(*fitting))] if fitting else self._alerts
        return [alert for alert in alerts if not silence.own_alerts_only or belongs_to(alert, silence.user)]

    def _fitting(self, names_of: NamesOf, pattern: Pattern) -> set[int]:
        if (positions := self._positions.get(names_of)) is None:
            positions = self._positions[names_of] = defaultdict(set)
            for position, alert in enumerate(self._alerts):
                for name in names_of(alert):
                    positions[name.lower()].add(position)
            self._sorted_names[names_of] = sorted(positions)
        names = list(pattern.names)
        if pattern.regex:
            known, prefix = self._sorted_names[names_of], pattern.prefix
            end = bisect_right(known, prefix, key=lambda name: name[: len(prefix)])
            names += filter(pattern.regex.fullmatch, known[bisect_left(known, prefix) : end])
        found = [positions[name] for name in names if name in positions]
        return found[0] if len(found) == 1 else set().union(*found)
