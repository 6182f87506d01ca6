"""Restarts a pod's container that may have started before NVIDIA's container toolkit was ready.

The driver's libraries are put into a container as it is created, so one that came too early never gets them.
"""

import logging
import os
import signal
import time
from pathlib import Path

from gpuwatch.knowledge.blind_spots import POD_PLATFORMS
from gpuwatch.model.snapshot import Snapshot

log = logging.getLogger(__name__)

# The GPU Operator sets the toolkit up once the kernel module is loaded, and restarts the container runtime for it.
_TOOLKIT_READY_AFTER_SECONDS = 180


class LateToolkit:
    def __init__(self, data_dir: Path) -> None:
        self._marker = data_dir / "restarted-for-toolkit"
        self._restart_at: float | None = None

    def observe(self, snapshot: Snapshot) -> None:
        problem = snapshot.driver_problem
        if not (problem and problem.reason == "no_library" and problem.module_loaded and problem.pci_gpus):
            self._restart_at = None
        elif self._restart_at is None:
            self._restart_at = time.monotonic() + _TOOLKIT_READY_AFTER_SECONDS
        elif time.monotonic() >= self._restart_at and problem.platform in POD_PLATFORMS and self._is_first(snapshot):
            log.warning("the driver is loaded but this container lacks its library, so it exits to be created anew")
            os.kill(os.getpid(), signal.SIGTERM)

    def _is_first(self, snapshot: Snapshot) -> bool:
        """There is one restart for each boot. A pod with the wrong values must stay up, to raise `monitor_blind`."""
        try:
            if self._marker.exists() and self._marker.read_text(errors="replace") == str(snapshot.boot_id):
                return False
            self._marker.write_text(str(snapshot.boot_id))
        except OSError:
            return False
        return True
