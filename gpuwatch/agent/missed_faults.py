"""Faults that the kernel logged while no agent ran, so that starting an agent does not resume a drained node."""

import time

from gpuwatch.collect.kmsg import KernelEvents, KernelLog, LoggedEvents, pci_address
from gpuwatch.doctor.health import bears_on_repair, with_logged_events
from gpuwatch.model.snapshot import Snapshot

# The log does not show a reset, so an older Xid would drain a node that was repaired and has worked for months.
_MAX_AGE_SECONDS = 24 * 3600


class MissedFaults:
    def __init__(self, kernel_log: str, last_sample_time: float | None) -> None:
        """What was logged before an earlier run's last sample is left out, since that run has judged it."""
        unwatched_for = time.time() - (last_sample_time or 0)
        since = time.monotonic() - min(unwatched_for, _MAX_AGE_SECONDS)
        self._logged = [
            LoggedEvents(uptime, faults)
            for uptime, events in KernelLog.read_past(kernel_log)
            if uptime > since and any(faults := _needing_repair(events))
        ]

    def add_to(self, snapshot: Snapshot) -> Snapshot:
        """Adds them to the first snapshot in which the GPUs were read."""
        if not self._logged or not snapshot.gpus or snapshot.is_released:
            return snapshot
        # A driver that names its recovery action knows better than the log whether a card still needs a repair.
        known = {pci_address(gpu.pci_bus_id) for gpu in snapshot.gpus if gpu.recovery_action is not None}
        logged = [
            LoggedEvents(uptime, events._replace(xids=[one for one in events.xids if one.address not in known]))
            for uptime, events in self._logged
        ]
        self._logged = []
        return with_logged_events(snapshot, logged, time.monotonic())


def _needing_repair(events: KernelEvents) -> KernelEvents:
    """A program's own Xid is left out: it would be blamed on whoever has the GPU now."""
    xids = [one for one in events.xids if bears_on_repair(one.detail)]
    return KernelEvents(xids, tuple(sxid for sxid in events.sxids if sxid.fatal))
