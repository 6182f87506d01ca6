"""Every open case and silence, in memory, and how each piece of news changes them."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import structs

from gpuwatch.alerts.case import Case, Change, Delivery, Event, Now
from gpuwatch.alerts.inhibition import CAUSE_LINGERS, can_inhibit, inhibitor
from gpuwatch.alerts.routing import Address, route
from gpuwatch.alerts.silences import Silence
from gpuwatch.config.alerting import NotifySettings
from gpuwatch.model.finding import Alert
from gpuwatch.model.kinds import traits_of

_MAX_CHANGES = 50  # a job whose helpers come and go changes its pids without end
_RECENTLY_CLOSED = 1000  # kept at hand, so that a repeated batch needs no look at the disk


def _is_from(agent: str | None, alert: Alert) -> bool:
    return alert.source == "hub" if agent is None else (alert.source, alert.node) == ("agent", agent)


class Casebook:
    """Not thread-safe. What it changes is noted in `unsaved`, for its owner to store."""

    def __init__(self, settings: NotifySettings) -> None:
        self.settings = settings
        self.addresses: Sequence[Address] = ()
        self.open: dict[str, Case] = {}
        self.firing: dict[str, dict[str, Case]] = {}  # by node, then id
        self.silences: dict[str, Silence] = {}
        self.from_hub: dict[str, Case] = {}  # the firing ones that the hub raised, by id
        self._concerning: dict[str, dict[str, Case]] = {}  # those again, by each of their `nodes`, then id
        self.stale: frozenset[str] = frozenset()  # the nodes that are down
        self.unsaved: dict[str, Case] = {}
        self._closed: OrderedDict[str, Case] = OrderedDict()
        self._active_silences: list[Silence] = []
        self._lingering: dict[str, list[tuple[float, Alert]]] = {}  # resolved causes by node, with their last tick

    def restore(self, cases: Iterable[Case], silences: Iterable[Silence], now: Now) -> None:
        self.silences = {silence.id: silence for silence in silences} | self.silences
        for case in (case for case in cases if not self.find(case.alert.id)):
            for delivery in case.deliveries.values():
                delivery.queued_tick = now.tick_of(delivery.queued_at)
                delivery.told_tick = now.tick_of(delivery.told_at)
            self._file(case)

    def configure(self, settings: NotifySettings, addresses: Sequence[Address], now: Now) -> None:
        self.settings, self.addresses = settings, addresses
        names = {address.name for address in addresses}
        for case in self.open.values():
            # What was only previewed has yet to be heard, and so has all that a new destination is to get.
            case.deliveries = {
                name: delivery
                for name, delivery in case.deliveries.items()
                if name in names and (settings.preview or not delivery.previewed)
            }
            for delivery in case.deliveries.values():
                delivery.refusal = None
        self.review_all(now)

    def find(self, alert_id: str) -> Case | None:
        return self.open.get(alert_id) or self._closed.get(alert_id) or self.unsaved.get(alert_id)

    def firing_cases(self, node: str | None = None) -> Iterator[Case]:
        for cases in self.firing.values() if node is None else [self.firing.get(node, {})]:
            yield from cases.values()

    def raised_by(self, agent: str | None) -> dict[str, Case]:
        """The firing alerts of the agent on that node, or of the hub for None."""
        if agent is None:
            return dict(self.from_hub)
        return {key: case for key, case in self.firing.get(agent, {}).items() if case.alert.source == "agent"}

    def refresh(self, agent: str | None, firing: Sequence[Alert]) -> bool:
        """The usual case, kept cheap: takes the latest text, and says whether that is all there is to do."""
        cases = self.raised_by(agent)
        for alert in firing:
            case = cases.pop(alert.id, None)
            if case is None or case.alert.revision != alert.revision or alert.state != "firing":
                return False
            case.alert = alert
        return not cases

    def apply(
        self,
        agent: str | None,
        changes: Sequence[Alert],
        firing: Sequence[Alert] | None,
        past: Mapping[str, Case],
        now: Now,
    ) -> None:
        """`past` has the stored cases of the ids that `find` does not know."""
        concerned: set[str] = set()
        touched = [self._take(alert, past, current=False) for alert in changes if _is_from(agent, alert)]
        if firing is not None:
            touched += [self._take(alert, past, current=True) for alert in firing if _is_from(agent, alert)]
            listed = {alert.id for alert in firing}
            gone = [case for key, case in self.raised_by(agent).items() if key not in listed]
            touched += [self._presume_resolved(case, now) for case in gone]
        changed: dict[str, list[Case]] = {}
        for case in dict.fromkeys(filter(None, touched)):
            alert = case.alert
            changed.setdefault(alert.node, []).append(case)
            concerned.update(alert.nodes)
            if alert.state == "resolved" and can_inhibit(alert):
                for node in alert.nodes:
                    self._lingering.setdefault(node, []).append((now.tick + CAUSE_LINGERS, alert))
        for node in concerned:
            self._review_node(node, now, changed.get(node, ()))

    def retire(self, node: str, now: Now) -> None:
        for case in [case for case in self.open.values() if case.alert.node == node]:
            if case.alert.state == "firing":
                self._presume_resolved(case, now)
            self._abandon(case, now)

    def put_silence(self, silence: Silence, now: Now) -> None:
        self.silences[silence.id] = silence
        self.review_all(now)

    def review_all(self, now: Now) -> None:
        self._active_silences = [silence for silence in self.silences.values() if silence.is_active(now.wall)]
        for node in list(self.firing):
            self._review_node(node, now)
        for case in [case for case in self.open.values() if case.alert.state == "resolved"]:
            self._settle(case, now)

    def pass_time(self, now: Now) -> float:
        """Lifts the silences and inhibitions that have run out. Returns the seconds until the next one does."""
        for node, causes in list(self._lingering.items()):
            if causes[0][0] <= now.tick:
                self._lingering[node] = [cause for cause in causes if cause[0] > now.tick]
                self._review_node(node, now)
        self._lingering = {node: causes for node, causes in self._lingering.items() if causes}
        if self._active_silences != [silence for silence in self.silences.values() if silence.is_active(now.wall)]:
            self.review_all(now)
        waits = [causes[0][0] - now.tick for causes in self._lingering.values()]
        return min([*waits, *(silence.expires_at - now.wall for silence in self._active_silences), float("inf")])

    def record_told(self, case: Case, name: str, alert: Alert, event: Event, previewed: bool, now: Now) -> None:
        """`alert` is what was sent; the case may have moved on while it was under way."""
        delivery = case.deliveries.setdefault(name, Delivery())
        delivery.told, delivery.told_at, delivery.told_tick = alert, now.wall, now.tick
        delivery.told_in_digest, delivery.previewed, delivery.refusal = event == "digest", previewed, None
        self.unsaved[alert.id] = case
        self._settle(case, now)

    def record_resent(self, case: Case, name: str, alert: Alert, told: Alert | None, now: Now) -> bool:
        """Whether it was a mere repeat, which is not worth a write to the disk."""
        delivery = case.deliveries.get(name)
        if not (delivery and told and (told.revision, told.state) == (alert.revision, alert.state)):
            return False
        delivery.told, delivery.told_tick = alert, now.tick
        return True

    def record_refused(self, case: Case, name: str, alert: Alert, refusal: str, now: Now) -> None:
        if name in case.deliveries and case.alert.state == alert.state:
            case.deliveries[name].refusal = refusal
            self.unsaved[alert.id] = case
            self._settle(case, now)

    def forget(self, now: Now, retention: float, most_waiting: int) -> None:
        """Drops old silences, and gives up on resolved alerts that have waited too long or are too many."""
        cutoff = now.wall - retention
        self.silences = {key: s for key, s in self.silences.items() if (s.ended_at or s.expires_at) >= cutoff}
        waiting = [case for case in self.open.values() if case.alert.state == "resolved"]
        for count, case in enumerate(reversed(waiting)):
            queued = max(delivery.queued_tick for delivery in case.deliveries.values())
            if count >= most_waiting or now.tick - queued > retention:
                self._abandon(case, now)

    def _abandon(self, case: Case, now: Now) -> None:
        case.abandoned = True
        self.unsaved[case.alert.id] = case
        self._settle(case, now)

    def _take(self, alert: Alert, past: Mapping[str, Case], *, current: bool) -> Case | None:
        """The case, if this is news for it."""
        case = self.find(alert.id) or past.get(alert.id)
        if case is None:
            return self._record(Case(alert=alert), alert)
        known = case.alert
        if (known.node, known.source) != (alert.node, alert.source):
            return None
        revived = case.presumed and current and alert.revision == known.revision
        if revived or (alert.revision > known.revision and (known.state == "firing" or case.presumed)):
            if alert.state == "firing":
                case.abandoned = False
            case.presumed = False
            return self._record(case, alert)
        if alert.revision == known.revision and alert.state == known.state == "firing" and current:
            case.alert = alert
        self._file(case)
        return None

    def _presume_resolved(self, case: Case, now: Now) -> Case:
        """The revision stays, since the next one is the node's to give."""
        case.presumed = True
        return self._record(case, structs.replace(case.alert, state="resolved", time=max(now.wall, case.alert.time)))

    def _record(self, case: Case, alert: Alert) -> Case:
        if case.changes and case.alert.state == alert.state == "resolved":
            case.changes.pop()  # the node's own word replaces what was presumed
        if case.alert.state != alert.state:
            for delivery in case.deliveries.values():
                delivery.refusal = None
        case.alert = alert
        case.changes.append(Change(alert.time, alert.state, alert.severity, alert.pids))
        if len(case.changes) > _MAX_CHANGES:
            del case.changes[1]
        self.unsaved[alert.id] = case
        self._file(case)
        return case

    def _review_node(self, node: str, now: Now, changed: Collection[Case] = ()) -> None:
        """A resolved alert is judged once, as it resolves; a firing one whenever anything around it changes."""
        firing = list(self.firing_cases(node))
        candidates = dict.fromkeys([*firing, *self._concerning.get(node, {}).values()])
        causes = [case.alert for case in candidates if can_inhibit(case.alert)]
        causes += [alert for _, alert in self._lingering.get(node, ())]
        for case in [*firing, *(case for case in changed if case.alert.state == "resolved")]:
            cause = inhibitor(case.alert, causes)
            case.inhibited_by = cause.id if cause else None
            case.silenced_by = self._silence_of(case.alert, now)
            self._settle(case, now)

    def _silence_of(self, alert: Alert, now: Now) -> str | None:
        silences = self._active_silences
        if alert.state == "resolved":
            silences = [s for s in self.silences.values() if s.is_active(now.wall) or s.spanned(alert)]
        return next((silence.id for silence in silences if silence.covers(alert)), None)

    def _settle(self, case: Case, now: Now) -> None:
        """Brings the case's outbox entries in line with its alert."""
        alert = case.alert
        paces = route(alert, self.settings, self.addresses)
        for name in paces.keys() - case.deliveries.keys():
            case.deliveries[name] = Delivery(queued_at=now.wall, queued_tick=now.tick)
        for name, delivery in case.deliveries.items():
            delivery.pace = paces.get(name)
            given_up = case.abandoned or (delivery.refusal and alert.state == "resolved")
            owed = None if given_up else delivery.news(alert, case.muted, self.settings.group_wait)
            if owed != delivery.owed:
                if not (delivery.owed == "firing" and owed == "missed"):  # that one keeps its place in the queue
                    delivery.queued_at, delivery.queued_tick = now.wall, now.tick
                delivery.owed = owed
                self.unsaved[alert.id] = case
        self._file(case)

    def _file(self, case: Case) -> None:
        alert = case.alert
        if alert.state == "firing":
            self.firing.setdefault(alert.node, {})[alert.id] = case
        elif self.firing.get(alert.node, {}).pop(alert.id, None) and not self.firing[alert.node]:
            del self.firing[alert.node]
        if alert.source == "hub":
            self._file_hub_alert(case)
        if case.is_open:
            self.open[alert.id] = case
            self._closed.pop(alert.id, None)
        else:
            self.open.pop(alert.id, None)
            self._closed[alert.id] = case
            if len(self._closed) > _RECENTLY_CLOSED:
                self._closed.popitem(last=False)

    def _file_hub_alert(self, case: Case) -> None:
        alert = case.alert
        if alert.state == "firing":
            self.from_hub[alert.id] = case
            for node in alert.nodes:
                self._concerning.setdefault(node, {})[alert.id] = case
        elif self.from_hub.pop(alert.id, None):
            for node in alert.nodes:
                self._concerning.get(node, {}).pop(alert.id, None)
        if traits_of(alert.kind).makes_node_stale:
            is_down = any(traits_of(other.alert.kind).makes_node_stale for other in self.firing_cases(alert.node))
            if is_down != (alert.node in self.stale):
                self.stale ^= {alert.node}
