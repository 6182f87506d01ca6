"""Builds the batches that an agent pushes. Each has the report and all that is firing, whatever waits in the spool."""

import gzip
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from gpuwatch.agent.latest import LatestSample
from gpuwatch.agent.trimming import trimmed_alerts, trimmed_report
from gpuwatch.model.batch import Batch, Sender, SpoolRecord
from gpuwatch.model.finding import Alert
from gpuwatch.model.report import NodeReport


class SizeLimit(NamedTuple):
    """The report and the alerts each have their own room, so that neither can crowd out the other."""

    report_bytes: int
    alert_bytes: int


# The first is far inside what a hub takes, and holds some 1,000 processes and 1,000 alerts. The others are for a proxy
# with a lower limit. The last leaves only the GPUs, which show that the node is alive, and the most important alerts.
SIZE_LIMITS = (
    SizeLimit(512 << 10, 1 << 20),
    SizeLimit(128 << 10, 256 << 10),
    SizeLimit(16 << 10, 64 << 10),
    SizeLimit(0, 16 << 10),
    SizeLimit(0, 2 << 10),
)


class CurrentState(NamedTuple):
    """The part of a batch that does not come from the spool."""

    report: NodeReport | None = None
    firing: tuple[Alert, ...] | None = None
    changes: tuple[Alert, ...] = ()
    is_trimmed: bool = False


class BatchBuilder:
    def __init__(self, latest: LatestSample, clock: Callable[[], float]) -> None:
        self._latest, self._clock = latest, clock
        self._lock = threading.Lock()
        # A hub ends an alert that is no longer listed, and has to guess when unless its resolution is in the same
        # batch. So the resolutions of the alerts that the hub knows are kept at hand, as well as in the spool.
        self._known_to_hub: set[str] = set()
        self._resolved: dict[str, Alert] = {}

    def note_changes(self, changes: Sequence[Alert]) -> None:
        with self._lock:
            self._resolved |= {a.id: a for a in changes if a.state == "resolved" and a.id in self._known_to_hub}

    def note_received(self, state: CurrentState) -> None:
        with self._lock:
            if state.firing is not None:
                self._known_to_hub = {alert.id for alert in state.firing}
            for alert in state.changes:
                (self._known_to_hub.add if alert.state == "firing" else self._known_to_hub.discard)(alert.id)
            self._resolved = {key: alert for key, alert in self._resolved.items() if key in self._known_to_hub}

    def current_state(self, limit: SizeLimit) -> CurrentState:
        with self._lock:
            resolved = list(self._resolved.values())
        changes = trimmed_alerts(resolved, limit.alert_bytes // 2)
        if not (live := self._latest.get()):
            return CurrentState(changes=changes)
        report = None if not live.report or self._latest.is_stale() else trimmed_report(live.report, limit.report_bytes)
        firing = trimmed_alerts(live.firing, limit.alert_bytes)
        if len(firing) < len(live.firing):
            # A list that is not complete would end the alerts that it leaves out, so these go as changes.
            return CurrentState(report, None, changes + firing, is_trimmed=True)
        return CurrentState(report, firing, changes, bool(report and report.trimmed) or firing != tuple(live.firing))

    def encode(self, sender: Sender, state: CurrentState, spooled: Sequence[bytes] = ()) -> bytes:
        """The records from the spool keep their positions, by which a receipt names them."""
        records = [*spooled, *([msgspec.msgpack.encode(SpoolRecord(changes=state.changes))] if state.changes else [])]
        batch = Batch(
            sender=sender,
            sent_at=self._clock(),
            report=state.report,
            firing=state.firing,
            spool_records=tuple(map(msgspec.Raw, records)),
        )
        return gzip.compress(msgspec.msgpack.encode(batch), compresslevel=3, mtime=0)
